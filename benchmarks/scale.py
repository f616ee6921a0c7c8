"""Measures how the time of each stage and the peak memory grow with the number of images.

Usage: python -m benchmarks.scale 2000 20000 [-- FLAGS_OF_LEARN]

It runs `fast` on small synthetic web images with a tiny random backbone, so that the linear cost of the
network does not dominate.
"""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from etils import epath
from tabulate import tabulate

from data_prep.storage import files
from tests import tiny
from tests.support import fake_downloads

_CLASS_COUNT = 20


def measure_learn(image_count: int, extra_flags: list[str]) -> dict[str, Any]:
    """Returns the seconds of each stage, the total seconds, and the peak resident memory."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = epath.Path(temporary_directory)
        for index in range(image_count):
            data = fake_downloads.encode_image(fake_downloads.make_test_image(index, (48, 64)))
            files.write_bytes(root / "web" / f"class{index % _CLASS_COUNT}" / f"{index}.jpg", data)
        command = [sys.executable, "-m", "webseg_jax", "learn", "--source", f"folder:{root}/web"]
        command += ["--workdir", f"{root}/run", f"--config.engine.cache_dir={root}/features"]
        command += tiny.make_flags(
            train__epochs=1.0, train__batch_size=16, inference__crf=False, filter__keep=1.0
        )
        start_time = time.perf_counter()
        process = subprocess.Popen(command + extra_flags, stdout=subprocess.DEVNULL)
        _, wait_status, usage = os.wait4(process.pid, 0)
        total_seconds = time.perf_counter() - start_time
        assert wait_status == 0
        stages = files.read_json(root / "run/results.json")["stages"]
    stage_seconds = {stage["name"]: stage["seconds"] for stage in stages}
    return {
        "images": image_count,
        **stage_seconds,
        "total s": total_seconds,
        "peak MB": usage.ru_maxrss / 1024,
    }


if __name__ == "__main__":
    image_counts, _, flags = " ".join(sys.argv[1:]).partition("-- ")
    rows = [measure_learn(int(image_count), flags.split()) for image_count in image_counts.split()]
    print(tabulate(rows, headers="keys", floatfmt=".1f"))
