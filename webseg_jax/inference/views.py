"""The scales, flips and aspect ratios at which the network sees an image at inference."""

import functools
import math

from data_prep.imaging.transforms import View
from webseg_jax.settings import InferenceSettings

# With `keep_aspect`, an image is resized to the nearest of five aspect ratios, so that few shapes compile.
ASPECT_STEP = math.log(4 / 3)
MAX_ASPECT_INDEX = 2


def get_aspect_index(shape: tuple[int, int]) -> int:
    """Returns log(width / height) in units of `ASPECT_STEP`, rounded and clipped."""
    aspect_index = round(math.log(shape[1] / shape[0]) / ASPECT_STEP)
    return min(max(aspect_index, -MAX_ASPECT_INDEX), MAX_ASPECT_INDEX)


@functools.lru_cache(maxsize=64)
def build_views(settings: InferenceSettings, size_divisor: int, aspect_index: int) -> list[View]:
    """Returns a view for each scale and flip. Heights and widths are multiples of `size_divisor`."""
    stretch = math.exp(settings.keep_aspect * aspect_index * ASPECT_STEP / 2)

    def round_size(size: float) -> int:
        return round(size / size_divisor) * size_divisor

    sizes = [settings.size * scale for scale in settings.scales]
    shapes = [(round_size(size / stretch), round_size(size * stretch)) for size in sizes]
    return [View(shape, flip) for shape in shapes for flip in ((False, True) if settings.flip else (False,))]
