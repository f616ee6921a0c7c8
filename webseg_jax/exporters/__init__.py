"""Serializers of a model's prediction function. `EXPORTERS` lists them by file suffix."""

from collections.abc import Callable
from typing import NamedTuple

from data_prep.errors import UserError
from webseg_jax.exporters.onnx import serialize_onnx
from webseg_jax.exporters.stablehlo import serialize_stablehlo
from webseg_jax.segmenter import Segmenter


class Exporter(NamedTuple):
    serialize: Callable[[Segmenter], bytes]
    usage: str  # How to run the file. `webseg export` prints it.


EXPORTERS = {
    ".onnx": Exporter(
        serialize_onnx, "its input is `image`, uint8 [N, H, W, 3]; its outputs are `mask` and `probabilities`"
    ),
    ".jax": Exporter(serialize_stablehlo, "jax.export.deserialize(data).call(image) returns a mask"),
}
_DEFAULT_SUFFIX = ".jax"

# A file with one of these suffixes would be opened by a runtime that cannot read it.
_UNSUPPORTED_FORMATS = {
    "Core ML": (".mlmodel", ".mlpackage"),
    "GGUF": (".gguf",),
    "ORT": (".ort",),
    "PyTorch": (".pt", ".pth", ".pt2", ".pte", ".torchscript", ".ckpt"),
    "safetensors": (".safetensors",),
    "TensorFlow": (".pb", ".h5", ".keras"),
    "TensorFlow Lite": (".tflite",),
    "TensorRT": (".engine", ".plan", ".trt"),
}


def select_exporter(suffix: str) -> Exporter:
    """Returns the exporter for a file suffix. A suffix that names no model format selects the default."""
    suffix = suffix.lower()
    for format_name, suffixes in _UNSUPPORTED_FORMATS.items():
        if suffix in suffixes:
            raise UserError(
                f"{suffix} is the suffix of {format_name} models, which webseg does not write; "
                f"set --out to a file name that ends in {' or '.join(EXPORTERS)}"
            )
    return EXPORTERS.get(suffix, EXPORTERS[_DEFAULT_SUFFIX])
