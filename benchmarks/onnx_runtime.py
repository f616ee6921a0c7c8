"""Compares an exported ONNX file with `predict --no-crf`: the fraction of equal pixels, and the speed.

    python -m benchmarks.onnx_runtime MODEL FILE.onnx DATA [--python ENVIRONMENT/bin/python]

ONNX Runtime runs in the interpreter `--python`, which needs no other package.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np
from tabulate import tabulate

import webseg_jax
from data_prep.imaging.images import resize_image
from data_prep.imaging.transforms import LazyImage
from data_prep.importers import import_dataset

_SHAPES = [(375, 500), (320, 240), (720, 1280)]
_PEER_SCRIPT = """
import sys, time
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
images = np.load(sys.argv[2])
session.run(["mask"], {"image": images[:1]})
start_times = np.array([time.perf_counter(), time.process_time()])
masks = [session.run(["mask"], {"image": image[None]})[0][0] for image in images]
np.savez(sys.argv[3], masks=masks, seconds=[time.perf_counter(), time.process_time()] - start_times)
"""


def run_onnx_runtime(python: str, onnx_path: str, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the masks of `images` [N, H, W, 3], and the wall and CPU seconds after a warm-up."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = (pathlib.Path(directory, name) for name in ("images.npy", "masks.npz"))
        np.save(input_path, images)
        subprocess.run([python, "-I", "-c", _PEER_SCRIPT, onnx_path, input_path, output_path], check=True)
        with np.load(output_path) as outputs:
            return outputs["masks"], outputs["seconds"]


def run_webseg(model: "webseg_jax.Segmenter", images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `run_onnx_runtime`. Every image is in the warm-up, as its classes select the program."""
    for _ in range(2):
        start_times = np.array([time.perf_counter(), time.process_time()])
        masks = [model.predict(image) for image in images]
    return np.stack(masks), np.array([time.perf_counter(), time.process_time()]) - start_times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model or work directory")
    parser.add_argument("onnx_path", metavar="FILE", help="its export")
    parser.add_argument("data", help="a dataset")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has onnxruntime")
    parser.add_argument("--images", type=int, default=3, help="images per size (default: %(default)s)")
    arguments = parser.parse_args()
    model = webseg_jax.load(arguments.model).with_inference(crf=False)
    records = import_dataset(arguments.data).sample_evenly(arguments.images * len(_SHAPES)).records
    rows = []
    for index, shape in enumerate(_SHAPES):
        images = np.stack(
            [resize_image(LazyImage(record).pixels, shape) for record in records[index :: len(_SHAPES)]]
        )
        expected_masks, webseg_seconds = run_webseg(model, images)
        masks, onnx_seconds = run_onnx_runtime(arguments.python, arguments.onnx_path, images)
        agreement = 100 * (masks == expected_masks).mean((1, 2)).min()
        seconds = np.concatenate([onnx_seconds, webseg_seconds]) / len(images)
        rows.append([f"{shape[1]} x {shape[0]}", len(np.unique(masks)), agreement, *seconds])
    time_headers = [f"{name} {clock} s" for name in ("ONNX", "webseg") for clock in ("wall", "CPU")]
    print(tabulate(rows, ["size", "classes", "lowest agreement %", *time_headers], floatfmt=".3f"))


if __name__ == "__main__":
    main()
