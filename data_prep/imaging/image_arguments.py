"""The `image` argument of the Python API: one image in any representation, or several."""

import io
import os
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from etils import epath
from PIL import Image

from data_prep.datasets.dataset import Record
from data_prep.errors import UserError, require
from data_prep.imaging.images import check_image
from data_prep.imaging.transforms import LazyImage
from data_prep.storage import files

SingleImage: TypeAlias = np.ndarray | Image.Image | bytes | bytearray | memoryview | BinaryIO | epath.PathLike
ImageArgument: TypeAlias = SingleImage | Iterable[SingleImage]

_BYTES_TYPES = (bytes, bytearray, memoryview)
_MAX_CHANNEL_COUNT = 4


def map_image_argument(function: Callable[[Iterable[LazyImage]], Iterable[Any]], argument: Any) -> Any:
    """Calls `function`, which yields one result per image, on the images of `argument`.

    Returns the only result for a single image, and a list for an iterable. For a batch array
    [N, H, W, channels], results that are arrays are stacked.
    """
    is_array = hasattr(argument, "__array__")  # Also true for the arrays of JAX and PyTorch.
    if is_array:
        argument = np.asarray(argument)
        # An array of paths is one-dimensional.
        is_single_image = argument.ndim != 4 and argument.dtype.kind not in "OU"
    else:
        is_single_image = isinstance(argument, (str, io.IOBase, *_BYTES_TYPES)) or not isinstance(
            argument, Iterable
        )
    if is_single_image:
        (result,) = function([_open_image(argument, "image")])
        return result
    results = list(function(_open_image(item, f"image[{index}]") for index, item in enumerate(argument)))
    if is_array and argument.ndim == 4 and results and isinstance(results[0], np.ndarray):
        return np.stack(results)
    return results


def _open_image(image: Any, name: str) -> LazyImage:
    """`name` identifies the argument in error messages."""
    if isinstance(image, str | os.PathLike):
        path = str(files.resolve_path(image))
        return LazyImage(Record(path, files.Blob(path)))
    if isinstance(image, io.RawIOBase | io.BufferedIOBase):
        image = image.read()
    if isinstance(image, _BYTES_TYPES):
        return LazyImage(Record(name, files.Blob(name, data=bytes(image))))
    if isinstance(image, Image.Image):
        return LazyImage(check_image(image))
    if not hasattr(image, "__array__"):
        raise UserError(
            f"{name} has the type {type(image).__name__}; pass a path, bytes, a PIL image or a uint8 array"
        )
    return LazyImage(_convert_to_rgb(np.asarray(image), name))


def _convert_to_rgb(array: np.ndarray, name: str) -> np.ndarray:
    """Converts grey or RGB, with or without alpha, to [H, W, 3]. Transparent pixels become white."""
    channel_count = array.shape[2] if array.ndim == 3 else 1
    require(
        array.dtype == np.uint8
        and array.ndim in (2, 3)
        and channel_count <= _MAX_CHANNEL_COUNT
        and array.size > 0,
        f"{name} is {array.dtype} {list(array.shape)}; pass RGB as uint8 [H, W, 3], grey as [H, W], RGBA as "
        "[H, W, 4], or a batch as [N, H, W, channels]",
    )
    if channel_count == 3:
        return array
    return check_image(Image.fromarray(array.reshape(array.shape[:2]) if channel_count == 1 else array))
