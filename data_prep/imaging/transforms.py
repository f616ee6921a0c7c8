"""Transforms of an image and its mask into network inputs: fixed views, random crops and colour jitter."""

import dataclasses

import cv2
import numpy as np

from data_prep.datasets.dataset import Dataset, Record
from data_prep.imaging import images
from data_prep.imaging.masks import VOID, resize_mask
from data_prep.storage.files import Blob

MEAN_COLOUR = (124, 116, 104)  # ImageNet's mean RGB value, used for padding.
_MAX_RETAINED_PIXELS = 4_000_000
_MAX_BILINEAR_REDUCTION = 2  # Beyond this factor, bilinear interpolation skips source pixels.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class LazyImage:
    """A record or an array. A record's image is decoded on the first access to its pixels."""

    def __init__(self, source: Record | np.ndarray) -> None:
        self._pixels = None if isinstance(source, Record) else images.check_image(source)
        self.record = source if isinstance(source, Record) else Record("array", Blob(""))
        self._shape = (
            self.record.shape if self._pixels is None else (len(self._pixels), self._pixels.shape[1])
        )

    @property
    def pixels(self) -> np.ndarray:
        """RGB, uint8 [H, W, 3]."""
        if self._pixels is None:
            self._pixels = images.read_image(self.record.image)
            self._shape = self._pixels.shape[0], self._pixels.shape[1]
        return self._pixels

    @property
    def shape(self) -> tuple[int, int]:
        """(height, width). If the record has no size, it is read from the file's header."""
        if not all(self._shape):
            self._shape = images.read_image_shape(self.record.image)
        return self._shape

    def read_ground_truth(self, dataset: Dataset) -> np.ndarray:
        """Returns the record's mask, validated against the classes of `dataset` and the image size."""
        return dataset.read_mask(self.record.replace(height=self.shape[0], width=self.shape[1]))

    def release_pixels(self) -> None:
        """Frees the pixels of a large image file. They are decoded again on the next access."""
        if self.record.image.path and self._pixels is not None and np.prod(self.shape) > _MAX_RETAINED_PIXELS:
            self._pixels = None


class CentreCroppedImage(LazyImage):
    """The largest centred square of an image, resized to `size` x `size`."""

    def __init__(self, record: Record, size: int) -> None:
        self._original = LazyImage(record)
        super().__init__(images.resize_image(self._crop_square(self._original.pixels), (size, size)))
        self.record = self.record.replace(tags=record.tags)

    def read_ground_truth(self, dataset: Dataset) -> np.ndarray:
        return resize_mask(self._crop_square(self._original.read_ground_truth(dataset)), self.shape)

    @staticmethod
    def _crop_square(array: np.ndarray) -> np.ndarray:
        size = min(array.shape[:2])
        top, left = ((length - size) // 2 for length in array.shape[:2])
        return array[top : top + size, left : left + size]


@dataclasses.dataclass(frozen=True)
class SourceWindow:
    """A geometric transform that has not been applied yet: source pixels, and where to sample them.

    Along each axis, output pixel i is the mean of `pixels` over an interval of length `filter_widths[axis]`
    centred at `sample_positions[axis, i]`, where source pixel j covers [j, j + 1]. A width of 1 is bilinear
    interpolation. Coordinates outside `pixels` have the value MEAN_COLOUR.
    """

    pixels: np.ndarray  # uint8 [h, w, 3]
    sample_positions: np.ndarray  # [2, size]: the y and the x coordinates.
    filter_widths: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def from_transformed_image(cls, image: np.ndarray) -> "SourceWindow":
        """Returns the window that reproduces the square `image` unchanged."""
        return cls(image, np.tile(np.arange(0.5, len(image)), (2, 1)))


@dataclasses.dataclass(frozen=True)
class View:
    """The central 1 / `zoom` of an image, resized to `shape`, optionally JPEG-compressed and flipped."""

    shape: tuple[int, int]
    flip: bool = False
    zoom: float = 1.0
    jpeg_quality: int = 0  # 0 disables the compression.

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        resized = images.resize_image(self._crop_centre(pixels), self.shape)
        return self._apply_flip(recompress_jpeg(resized, self.jpeg_quality))

    def transform_mask(self, mask: np.ndarray, size: int) -> np.ndarray:
        return self._apply_flip(resize_mask(self._crop_centre(mask), (size, size)))

    def get_source_window(self, pixels: np.ndarray) -> SourceWindow | None:
        """Returns `transform_image` of a square view as a window, or None if it is not only a resampling."""
        if self.jpeg_quality:
            return None
        pixels = self._crop_centre(pixels)
        lengths = np.array(pixels.shape[:2])[:, None]
        steps = lengths / self.shape[0]
        # Clipping replicates the edge pixels when the image is enlarged.
        positions = (np.arange(0.5, self.shape[0]) * steps).clip(0.5, lengths - 0.5)
        if self.flip:
            positions[1] = positions[1, ::-1]
        return SourceWindow(pixels, positions, (max(steps[0, 0], 1), max(steps[1, 0], 1)))

    def _apply_flip(self, array: np.ndarray) -> np.ndarray:
        return cv2.flip(array, 1) if self.flip else array

    def _crop_centre(self, array: np.ndarray) -> np.ndarray:
        top, left = (int(length * (1 - 1 / self.zoom) / 2) for length in array.shape[:2])
        return array[top : array.shape[0] - top, left : array.shape[1] - left]


@dataclasses.dataclass(frozen=True)
class LetterboxView(View):
    """A whole image at its own aspect ratio, in the top left of a padded square. Masks are not supported.

    The image is JPEG-compressed at 1.5 times the output size, so that all images have the same artifacts.
    """

    letterbox: bool = True  # Distinguishes its feature cache key from that of a `View`.

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        size = self.shape[0]
        compressed = recompress_jpeg(
            images.resize_image(pixels, images.limit_longer_side(pixels.shape, size * 3 // 2)),
            self.jpeg_quality,
        )
        height, width = images.limit_longer_side(tuple(length * size for length in pixels.shape), size)
        padded = np.full((*self.shape, 3), MEAN_COLOUR, np.uint8)
        padded[:height, :width] = images.resize_image(compressed, (height, width))
        return self._apply_flip(padded)

    def get_source_window(self, pixels: np.ndarray) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class RandomCrop:
    """A rectangle of an image, resized to `size` x `size`. Padding is MEAN_COLOUR, and VOID in the mask."""

    size: int
    corner: tuple[float, float]  # (top, left), as fractions of the image's height and width.
    extent: tuple[float, float]  # (height, width), as fractions too. They may exceed 1.
    flip: bool

    @classmethod
    def sample_square(
        cls, rng: np.random.Generator, shape: tuple[int, int], size: int, zoom: float, flip: bool
    ) -> "RandomCrop":
        """Samples a square. At `zoom` 1 it is 320 / 500 of the image's longer side, as in DeepLab on VOC."""
        length = max(shape) * 0.64 / zoom
        extent = length / shape[0], length / shape[1]
        top, left = (rng.uniform(0, max(1 - fraction, 0)) for fraction in extent)
        return cls(size, (top, left), extent, flip)

    @classmethod
    def sample_resized_box(
        cls, rng: np.random.Generator, shape: tuple[int, int], size: int, area: tuple[float, ...], flip: bool
    ) -> "RandomCrop":
        """Samples WILSON's crop: a box with an area fraction in `area` and an aspect ratio in [3/4, 4/3].

        If none of ten samples fits inside the image, the result is the largest centred box of such a ratio.
        """
        for _ in range(10):
            pixel_count = rng.uniform(area[0], area[1]) * shape[0] * shape[1]
            ratio = (4 / 3) ** rng.uniform(-1, 1)
            extent = (pixel_count / ratio) ** 0.5 / shape[0], (pixel_count * ratio) ** 0.5 / shape[1]
            if max(extent) <= 1:
                return cls(size, (rng.uniform(0, 1 - extent[0]), rng.uniform(0, 1 - extent[1])), extent, flip)
        extent = min(4 / 3 * shape[1] / shape[0], 1), min(4 / 3 * shape[0] / shape[1], 1)
        return cls(size, ((1 - extent[0]) / 2, (1 - extent[1]) / 2), extent, flip)

    @property
    def shape(self) -> tuple[int, int]:
        """The (height, width) of the whole image at the scale of the output."""
        return max(round(self.size / self.extent[0]), 1), max(round(self.size / self.extent[1]), 1)

    def transform_image(self, pixels: np.ndarray) -> np.ndarray:
        if self._needs_antialiasing(pixels):
            pixels = images.resize_image(pixels, self.shape)
        corner, steps = self._compute_grid(pixels.shape, self.size)
        return images.resample_region(
            pixels, corner, steps, (self.size, self.size), cv2.INTER_LINEAR, borderValue=MEAN_COLOUR
        )

    def transform_mask(self, mask: np.ndarray, size: int) -> np.ndarray:
        rows, columns = self._compute_sample_positions(mask.shape, size).astype(np.intp)
        sampled = mask.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
        sampled[rows >= mask.shape[0]] = VOID
        sampled[:, columns >= mask.shape[1]] = VOID
        return sampled

    def get_source_window(self, pixels: np.ndarray) -> SourceWindow | None:
        """Returns `transform_image` as a window, or None if bilinear interpolation alone would alias."""
        if self._needs_antialiasing(pixels):
            return None
        positions = self._compute_sample_positions(pixels.shape, self.size)
        slices = []
        for axis_positions in positions:
            first, last = sorted((axis_positions.item(0), axis_positions.item(-1)))
            start = max(int(first - 0.5), 0)
            slices.append(slice(start, int(last + 1.5)))
            axis_positions -= start
        return SourceWindow(pixels[tuple(slices)], positions)

    def _needs_antialiasing(self, pixels: np.ndarray) -> bool:
        return pixels.shape[0] > _MAX_BILINEAR_REDUCTION * self.shape[0]

    def _compute_grid(
        self, source_shape: tuple[int, ...], size: int
    ) -> tuple[tuple[float, float], tuple[float, float]]:
        """Returns the (y, x) source coordinates of the output's origin, and the signed steps per pixel."""
        height, width = source_shape[:2]
        top, left = self.corner[0] * height, self.corner[1] * width
        step_y, step_x = self.extent[0] * height / size, self.extent[1] * width / size
        if self.flip:
            return (top, left + step_x * size), (step_y, -step_x)
        return (top, left), (step_y, step_x)

    def _compute_sample_positions(self, source_shape: tuple[int, ...], size: int) -> np.ndarray:
        """Returns [2, size]: the source y and x coordinates of the centres of the output pixels."""
        corner, steps = np.array(self._compute_grid(source_shape, size))[..., None]
        return corner + steps * np.arange(0.5, size)


def recompress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Returns `image` after JPEG encoding at `quality` and decoding. Quality 0 returns it unchanged."""
    return images.read_image(Blob("view", data=images.encode_jpeg(image, quality))) if quality else image


def sample_colour_matrix(rng: np.random.Generator, strength: float) -> np.ndarray:
    """Returns an affine RGB transform [3, 4] that changes brightness, contrast and saturation.

    The three factors are uniform in [1 - `strength`, 1 + `strength`].
    """
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3).tolist()
    grey_row = [contrast * (1 - saturation) * weight for weight in _LUMA_WEIGHTS] + [128 * (1 - contrast)]
    matrix = np.array([grey_row] * 3)
    matrix.flat[::5] += contrast * saturation  # The diagonal.
    return brightness * matrix


def apply_colour_matrix(image: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies the affine transform `matrix` [3, 4] to uint8 [H, W, 3], with rounding and saturation."""
    return cv2.transform(image, matrix)
