"""`webseg predict` beside a plain PyTorch script for the same model, each as a whole process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

from etils import epath

from benchmarks import workload
from benchmarks.timing import BenchmarkOptions, Measurement, time_call


def time_module(*arguments: epath.PathLike) -> tuple[str, float]:
    """Runs `python -m ARGUMENTS`, and returns its standard output and its duration in seconds."""
    command = [sys.executable, "-m", *map(str, arguments)]
    return time_call(lambda: subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)


def benchmark_predict(options: BenchmarkOptions) -> Iterator[Measurement]:
    image_count = options.images or 200
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = epath.Path(temporary_directory)
        workload.write_workload(directory, image_count)
        model = directory / "model"
        images = directory / "images"
        # One image of each shape fills the compilation cache.
        warmup_images = sorted(images.glob("*.jpg"))[: len(workload.IMAGE_SHAPES)]
        time_module("webseg_jax", "predict", model, *warmup_images, "--out", directory / "warmup")
        _, seconds = time_module("webseg_jax", "predict", model, images, "--out", directory / "webseg")
        yield "ours", f"{image_count} images", image_count / seconds
        _, seconds = time_module("benchmarks.plain_predict", directory, directory / "pytorch")
        yield "usual", "float32", image_count / seconds
