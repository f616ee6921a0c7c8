"""Randomly augmented training images for a fine-tuned backbone."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from data_prep.datasets.dataset import Record
from data_prep.datasets.image_cache import ImageCache
from data_prep.datasets.sampling import Example, Seed
from data_prep.imaging import transforms
from data_prep.imaging.transforms import RandomCrop, SourceWindow, View

_WINDOW_ALIGNMENT = 32  # Datasets with similar image sizes then share a compiled step.
_INTERPOLATION_MARGIN = 4  # Source pixels that a window needs beyond the crop itself.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The distribution of the random transforms. The fields are those of `InputSettings`."""

    views: Sequence[View]
    zoom: tuple[float, ...] = ()
    area: tuple[float, ...] = ()
    flip: bool = False
    jitter: float = 0.0

    @property
    def size(self) -> int:
        return self.views[0].shape[0]

    def sample_transforms(
        self, seed: Seed, image_shape: tuple[int, int]
    ) -> tuple[View | RandomCrop, np.ndarray | None]:
        """Returns a geometric transform, and a colour matrix [3, 4] unless `jitter` is 0."""
        rng = np.random.default_rng(seed)
        view = self.views[int(rng.integers(len(self.views)))]
        flip = self.flip and rng.random() < 0.5
        transform: View | RandomCrop
        if self.area:
            transform = RandomCrop.sample_resized_box(rng, image_shape, self.size, self.area, flip)
        elif self.zoom:
            zoom = rng.uniform(self.zoom[0], self.zoom[1])
            transform = RandomCrop.sample_square(rng, image_shape, self.size, zoom, flip)
        else:
            transform = dataclasses.replace(view, flip=flip)
        return transform, transforms.sample_colour_matrix(rng, self.jitter) if self.jitter else None


class AugmentedImageReader:
    """Decodes and augments on the host. The input is `image`, uint8 [size, size, 3]."""

    def __init__(self, records: Sequence[Record], augmentation: Augmentation, cache_bytes: int = 0) -> None:
        self._records = records
        self._image_cache = ImageCache(cache_bytes)
        self._augmentation = augmentation

    def create_template(self) -> Example:
        return {"image": np.zeros((self._augmentation.size, self._augmentation.size, 3), np.uint8)}

    def read_inputs(
        self, record_indices: Sequence[int], seeds: Sequence[Seed]
    ) -> tuple[list[Example], Sequence[View | RandomCrop]]:
        records = [self._records[index] for index in record_indices]
        geometric_transforms, colour_matrices = zip(
            *map(self._augmentation.sample_transforms, seeds, [record.shape for record in records]),
            strict=True,
        )
        decoded_images = (
            self._image_cache.read_image(record, transform.shape)
            for record, transform in zip(records, geometric_transforms, strict=True)
        )
        inputs = list(map(self._build_input, decoded_images, geometric_transforms, colour_matrices))
        return inputs, geometric_transforms

    def _build_input(
        self, pixels: np.ndarray, transform: View | RandomCrop, colour_matrix: np.ndarray | None
    ) -> Example:
        image = transform.transform_image(pixels)
        if colour_matrix is not None:
            image = transforms.apply_colour_matrix(image, colour_matrix)
        return {"image": image}


class SourceWindowReader(AugmentedImageReader):
    """Only decodes. The input is `window`: a `SourceWindow` and a colour matrix, which the device applies.

    All windows are padded to one shape, so the step compiles once. It covers the largest image, up to twice
    the output size, which reduced-size JPEG decoding reaches. The host resamples an image that exceeds it.
    """

    def __init__(self, records: Sequence[Record], augmentation: Augmentation, cache_bytes: int = 0) -> None:
        super().__init__(records, augmentation, cache_bytes)
        size = augmentation.size
        lengths = np.max([record.shape for record in records], 0).clip(size, 2 * size + _INTERPOLATION_MARGIN)
        self._height, self._width = (lengths + -lengths % _WINDOW_ALIGNMENT).tolist()

    def create_template(self) -> Example:
        window = {
            "pixels": np.zeros((self._height, self._width, 3), np.uint8),
            "shape": np.zeros(2, np.int32),
            "sample_positions": np.zeros((2, self._augmentation.size), np.float32),
            "filter_widths": np.zeros(2, np.float32),
        }
        if self._augmentation.jitter:
            window["colour_matrix"] = np.zeros((3, 4), np.float32)
        return {"window": window}

    def _build_input(
        self, pixels: np.ndarray, transform: View | RandomCrop, colour_matrix: np.ndarray | None
    ) -> Example:
        window = transform.get_source_window(pixels)
        if window is None or window.pixels.shape[0] > self._height or window.pixels.shape[1] > self._width:
            window = SourceWindow.from_transformed_image(transform.transform_image(pixels))
        fields = vars(window) | {"shape": window.pixels.shape[:2]}
        return {"window": fields if colour_matrix is None else fields | {"colour_matrix": colour_matrix}}
