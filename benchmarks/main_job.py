"""One measurement of `learn` or `predict`: python -m benchmarks.main_job CASE WORKLOAD [--small]

`prepare` writes the directory WORKLOAD, which the other cases read. Each result is one line of JSON.
`benchmarks.gpu_check` runs the cases in order.
"""

import argparse
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from benchmarks import workload
from benchmarks.prediction import time_module
from benchmarks.timing import time_call
from data_prep.datasets.validation import add_content_digests, add_image_metadata
from data_prep.imaging.masks import read_mask
from data_prep.imaging.transforms import View
from data_prep.importers import import_dataset
from data_prep.storage import files

Results = Iterator[dict[str, Any]]

_CHECKED_IMAGE_COUNT = 6
_MIN_PIXEL_AGREEMENT = (
    0.95  # Random weights leave many near-ties, which reduced precision breaks differently.
)


class Scale(NamedTuple):
    image_count: int
    training_size: int
    inference_size: int
    min_step_count: int


FULL_SCALE = Scale(
    image_count=1600, training_size=336, inference_size=448, min_step_count=200
)  # The defaults.
SMALL_SCALE = Scale(image_count=20, training_size=56, inference_size=112, min_step_count=10)


def prepare_workload(directory: epath.Path, scale: Scale) -> Results:
    workload.write_workload(directory, scale.image_count, scale.inference_size)
    yield {"images": scale.image_count}


def check_masks(directory: epath.Path, _: Scale) -> Results:
    """Compares the masks that `benchmark_predict` wrote with those of the CPU pipeline."""
    paths = sorted((directory / "images").glob("*.jpg"))[:_CHECKED_IMAGE_COUNT]
    os.environ |= {"JAX_PLATFORMS": "cpu", "WEBSEG_ACCELERATOR_PIPELINE": "0"}
    time_module("webseg_jax", "predict", directory / "model", *paths, "--out", directory / "reference")
    agreements = []
    for path in paths:
        actual = read_mask(files.Blob(f"{directory}/masks-warm/{path.stem}.png"))
        expected = read_mask(files.Blob(f"{directory}/reference/{path.stem}.png"))
        agreements.append((actual == expected).mean())
    yield {"pixel_agreement": np.mean(agreements)}
    if np.mean(agreements) < _MIN_PIXEL_AGREEMENT:
        raise SystemExit(f"the pixel agreement with the CPU is below {_MIN_PIXEL_AGREEMENT}")


def benchmark_learn(directory: epath.Path, scale: Scale) -> Results:
    """Runs `learn` with an empty feature cache, first without and then with compiled programs."""
    config_flags = [
        f"--config.backbone.weights={directory}/dinov2",
        "--config.prior.enabled=false",  # Its weights need a network.
        f"--config.input.size={scale.training_size}",
        f"--config.inference.size={scale.inference_size}",
        f"--config.train.steps={scale.min_step_count}",
    ]
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["WEBSEG_CACHE"] = cache_directory
        for cache_state in ("cold", "warm"):
            workdir = directory / f"run-{cache_state}"
            arguments = ["--data", directory / "images", "--workdir", workdir]
            _, seconds = time_module("webseg_jax", "learn", *arguments, *config_flags)
            stages = {
                stage["name"]: stage["seconds"]
                for stage in files.read_json(workdir / "results.json")["stages"]
            }
            yield {
                "compilation_cache": cache_state,
                "images": scale.image_count,
                "seconds": seconds,
                "stages": stages,
            }
            shutil.rmtree(f"{cache_directory}/features")


def benchmark_predict(directory: epath.Path, scale: Scale) -> Results:
    """Runs `predict` with the CRF, first without and then with compiled programs."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["WEBSEG_CACHE"] = cache_directory
        for cache_state in ("cold", "warm"):
            arguments = [
                directory / "model",
                directory / "images",
                "--out",
                directory / f"masks-{cache_state}",
            ]
            _, seconds = time_module("webseg_jax", "predict", *arguments)
            yield {
                "compilation_cache": cache_state,
                "seconds": seconds,
                "images_per_second": scale.image_count / seconds,
            }


def benchmark_steady_state(directory: epath.Path, scale: Scale) -> Results:
    """Measures JPEG files to stored features, and to mask files, after a warm-up in the same process."""
    import jax

    import webseg_jax
    from webseg_jax.engine import feature_cache, feature_store
    from webseg_jax.engine.input_provider import InputProvider
    from webseg_jax.settings import EngineSettings

    model = webseg_jax.load(directory / "model")
    dataset = add_content_digests(import_dataset(directory / "images"), keep_masks=False)
    records = list(map(add_image_metadata, dataset.records))
    views = [View((scale.training_size, scale.training_size))]

    def compute_features(engine: EngineSettings) -> None:
        resident_features = InputProvider(model.backbone_weights, engine).get_resident_features(
            records, views
        )
        jax.block_until_ready(resident_features and resident_features.arrays)

    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache_directory:
            _, seconds = time_call(lambda: compute_features(EngineSettings(cache_dir=cache_directory)))
            feature_cache.wait_for_writes()
            feature_store.clear_feature_stores()
    yield {
        "work": "features",
        "images_per_second": scale.image_count / seconds,
        "device": jax.devices()[0].device_kind,
    }
    for _ in range(2):
        with tempfile.TemporaryDirectory() as output_directory:
            _, seconds = time_call(lambda: webseg_jax.predict(model, directory / "images", output_directory))
    yield {"work": "predict", "images_per_second": scale.image_count / seconds}


CASES = {
    "prepare": prepare_workload,
    "predict": benchmark_predict,
    "check-masks": check_masks,
    "learn": benchmark_learn,
    "steady-state": benchmark_steady_state,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("workload", type=epath.Path)
    parser.add_argument("--small", dest="scale", action="store_const", const=SMALL_SCALE, default=FULL_SCALE)
    arguments = parser.parse_args()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)  # It would make a cold run warm.
    for result in CASES[arguments.case](arguments.workload, arguments.scale):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
