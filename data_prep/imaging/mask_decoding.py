"""Converts the mask files of annotation tools to class indices. docs/data.md states the rules."""

import dataclasses
import io

import cv2
import numpy as np
from PIL import Image

from data_prep.errors import UserError, format_list
from data_prep.imaging import images
from data_prep.imaging.masks import PALETTE, VOID, count_pixels_per_class
from data_prep.storage.files import Blob

Colour = tuple[int, ...]

LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)
_NOISE_LEVEL = 32  # Compression changes a uniform region by less than this many levels.
_MIN_OBJECT_PIXELS = 17  # Fewer pixels of value 1 among many of value 255 are stray values.
_MIN_OBJECT_FRACTION = 0.05
_REGION_WINDOW = np.ones((3, 3), np.uint8)
_ADJACENCY_WINDOW = np.ones((9, 9), np.uint8)


@dataclasses.dataclass(frozen=True)
class MaskEncoding:
    """How the mask files of one dataset represent classes. The default is indices, or VOC's colours."""

    colours: tuple[tuple[Colour, int], ...] = ()  # (RGB colour, class index) pairs.
    values: tuple[tuple[int, int], ...] = ()  # (stored value, class index) pairs.
    is_255_foreground: bool = False  # With one foreground class: 255 is that class, not VOID.


def decode_mask(blob: Blob, num_classes: int, encoding: MaskEncoding) -> np.ndarray:
    """Returns uint8 [H, W] from an image file or an SBD MATLAB file. The caller checks the value range."""
    if blob.path.lower().endswith(".mat"):
        return _read_sbd_mask(blob)
    with images.open_image(blob) as image:
        image.load()
        decoder = _MaskDecoder(blob.path, num_classes, encoding, is_lossy=image.format in LOSSY_FORMATS)
        return images.apply_orientation(decoder.decode_image(image), images.get_exif_orientation(image))


def _read_sbd_mask(blob: Blob) -> np.ndarray:
    import scipy.io  # Deferred: the import takes about 0.2 s.

    try:
        return scipy.io.loadmat(io.BytesIO(blob.read()))["GTcls"]["Segmentation"][0, 0].astype(np.uint8)
    except (scipy.io.matlab.MatReadError, OSError, KeyError, IndexError, ValueError) as error:
        raise UserError(f"{blob.path} is not an SBD class mask; use the files of SBD's cls/") from error


def has_foreground_index(value_counts: np.ndarray) -> bool:
    """Returns whether a two-class mask with the histogram `value_counts` [256] marks an object with 1."""
    min_count = min(_MIN_OBJECT_PIXELS, _MIN_OBJECT_FRACTION * value_counts[1:].sum())
    return bool(value_counts[1] >= min_count and value_counts[1] > value_counts[2:VOID].sum())


def get_used_palette(image: Image.Image) -> dict[int, Colour]:
    """Maps each index that occurs in a palette image to its RGB colour."""
    palette = _get_palette(image)
    return {index: _get_colour(palette, index) for index in np.flatnonzero(image.histogram()).tolist()}


def _get_palette(image: Image.Image) -> list[int]:
    return image.getpalette() or []


def _get_colour(palette: list[int], index: int) -> Colour:
    return tuple(palette[3 * index : 3 * index + 3]) or _BLACK


def _is_grey(colour: Colour) -> bool:
    return len(set(colour)) == 1


@dataclasses.dataclass(frozen=True)
class _MaskDecoder:
    """Decodes one file. Each method returns class indices, uint8 [H, W]."""

    path: str
    num_classes: int
    encoding: MaskEncoding
    is_lossy: bool

    @property
    def is_binary(self) -> bool:
        return self.num_classes == 2

    @property
    def class_colours(self) -> dict[Colour, int]:
        indices = [*range(min(self.num_classes, VOID)), VOID]
        return dict(self.encoding.colours) or {tuple(PALETTE[index].tolist()): index for index in indices}

    def decode_image(self, image: Image.Image) -> np.ndarray:
        if image.mode == "1":
            white_value = VOID if VOID in dict(self.encoding.values) else 1
            return self._decode_values(np.asarray(image, np.uint8) * np.uint8(white_value))
        if image.mode == "P":
            if not self._is_colour_coded(image):
                return self._decode_values(np.asarray(image))
            encoding = dataclasses.replace(self.encoding, is_255_foreground=True)
            return dataclasses.replace(self, encoding=encoding).decode_image(image.convert("RGBA"))
        if image.mode in ("RGBA", "LA", "PA"):
            return self._decode_transparent(np.asarray(image.convert("RGBA")))
        if image.mode == "L" or image.mode.startswith("I"):
            return self._decode_grey(np.asarray(image))
        return self._decode_colours(np.asarray(image.convert("RGB")))

    def _is_colour_coded(self, image: Image.Image) -> bool:
        """Returns whether the colours of a palette image identify the classes, and its indices do not.

        An editor or a quantizer keeps the colours and reorders the palette.
        """
        used_palette = get_used_palette(image)
        used_colours = set(used_palette.values())
        if len(used_colours) < len(used_palette):
            return self.is_binary and image.has_transparency_data
        if self.encoding.colours and used_colours <= self.class_colours.keys():
            return True
        palette = _get_palette(image)
        if self.is_binary and _get_colour(palette, 0) == _BLACK and used_palette.keys() <= {0, 1, VOID}:
            return False
        colours = used_colours | {_get_colour(palette, index) for index in range(self.num_classes)}
        if len(colours) > 1 and colours <= self.class_colours.keys():
            return True
        if self.is_binary:
            has_black = any(colour == _BLACK and index != VOID for index, colour in used_palette.items())
            return has_black or colours <= {_BLACK, _WHITE}
        valid_values = {*(dict(self.encoding.values) or range(self.num_classes)), VOID}
        return len(colours) > 1 and all(_is_grey(colour) and colour[0] in valid_values for colour in colours)

    def _decode_transparent(self, rgba: np.ndarray) -> np.ndarray:
        rgb = rgba[..., :3]
        alpha = rgba[..., 3]
        is_uniform = bool((rgb == rgb[0, 0]).all())
        if alpha.min() == alpha.max():
            return np.zeros_like(alpha) if is_uniform and not alpha.any() else self._decode_colours(rgb)
        is_visible = alpha > alpha.max() // 2
        if self.is_binary and (is_uniform or (alpha.min() == 0 and not _is_black_and_white(rgb[is_visible]))):
            return is_visible.astype(np.uint8)
        if is_uniform and _is_grey(tuple(rgb[0, 0])) and not self.encoding.colours:
            if np.isin(alpha, (0, 255)).all():
                raise UserError(
                    f"mask {self.path} marks one class by its alpha channel, but the class list has "
                    f"{self.num_classes - 1}; paint each class in its own value or colour"
                )
            return self._decode_grey(alpha)
        # An invisible pixel has an arbitrary colour, so it takes that of a visible one until it is cleared.
        mask = self._decode_colours(np.where(is_visible[..., None], rgb, rgb[is_visible][0]))
        return mask * is_visible

    def _decode_colours(self, rgb: np.ndarray) -> np.ndarray:
        class_colours = self.class_colours
        if (mask := _look_up_colours(rgb, class_colours)) is not None:
            return mask
        if (rgb == rgb[..., :1]).all():
            return self._decode_grey(np.ascontiguousarray(rgb[..., 0]))
        if self.is_binary and not self.encoding.colours and (intensity := _get_intensity(rgb)) is not None:
            return self._apply_threshold(intensity)
        return self._snap_to_colours(rgb, class_colours)

    def _decode_grey(self, values: np.ndarray) -> np.ndarray:
        if self.is_binary and values.max() == 65535:
            values = values >> 8
        if values.dtype != np.uint8 and not np.array_equal(values, values.astype(np.uint8)):
            raise UserError(
                f"mask {self.path} has values from {values.min()} to {values.max()}; "
                f"save class indices, with {VOID} for pixels to ignore"
            )
        values = values.astype(np.uint8, copy=False)
        grey_colours = {colour[:1]: index for colour, index in self.encoding.colours if _is_grey(colour)}
        if grey_colours and (self.is_lossy or values.max() >= self.num_classes):
            if len(grey_colours) == len(self.encoding.colours):
                return self._snap_to_colours(values[..., None], grey_colours)
            if (mask := _look_up_colours(values[..., None], grey_colours)) is not None and not self.is_binary:
                return mask
        return self._decode_values(values)

    def _decode_values(self, values: np.ndarray) -> np.ndarray:
        if self.encoding.values:
            colours: dict[Colour, int] = {(value,): index for value, index in self.encoding.values}
            if not self.is_lossy:
                colours.setdefault((VOID,), VOID)
            return self._snap_to_colours(values[..., None], colours)
        if self.is_lossy and values.any() and (not self.is_binary or values.max() < _NOISE_LEVEL):
            raise UserError(f"mask {self.path} stores class indices in a lossy format; export it as PNG")
        if not (self.is_binary and (self.encoding.is_255_foreground or self.is_lossy)):
            return values
        counts = count_pixels_per_class(values)
        if not counts[_NOISE_LEVEL:].any() or (has_foreground_index(counts) and counts[1] > counts[VOID]):
            return values
        return self._apply_threshold(values) if counts[1:VOID].any() else values >> 7

    def _apply_threshold(self, intensity: np.ndarray) -> np.ndarray:
        """Binarizes a mask of 0 and 255 with anti-aliased edges or compression noise."""
        is_intermediate = (intensity >= _NOISE_LEVEL) & (intensity <= 255 - _NOISE_LEVEL)
        self._check_edge_pixels(intensity[..., None], is_intermediate)
        return intensity >> 7

    def _snap_to_colours(self, pixels: np.ndarray, class_colours: dict[Colour, int]) -> np.ndarray:
        """Maps `pixels` [H, W, C] by `class_colours`. A blend gets the most similar adjacent class."""
        if (mask := _look_up_colours(pixels, class_colours)) is not None:
            return mask
        colours = np.array(list(class_colours), float)
        separations = np.abs(colours[:, None] - colours).max(-1)
        min_separation = separations[separations > 0].min(initial=255)
        tolerance = min(_NOISE_LEVEL if self.is_lossy else _NOISE_LEVEL // 4, (min_separation - 1) // 2)
        is_unmatched = np.ones(pixels.shape[:2], bool)
        adjacency = {}  # For each class colour that occurs: the pixels near a region of it.
        for colour, bounds in zip(class_colours, colours, strict=True):
            is_match = cv2.inRange(pixels, bounds - tolerance, bounds + tolerance)
            if is_match.any():
                is_unmatched &= is_match == 0
                adjacency[colour] = cv2.dilate(cv2.erode(is_match, _REGION_WINDOW), _ADJACENCY_WINDOW) > 0
        self._check_edge_pixels(pixels, is_unmatched, allow_edges=tolerance > 0)
        # Where two regions meet, their blend can resemble a third class, which is therefore excluded.
        is_boundary = sum(is_adjacent.view(np.uint8) for is_adjacent in adjacency.values()) >= 2
        mask = np.zeros(pixels.shape[:2], np.uint8)
        min_distance = np.full(mask.shape, np.inf, np.float32)
        for colour, is_adjacent in adjacency.items():
            distance = np.linalg.norm(pixels - np.array(colour, np.float32), axis=-1)
            distance[is_boundary & ~is_adjacent] = np.inf
            mask[distance < min_distance] = class_colours[colour]
            np.minimum(min_distance, distance, out=min_distance)
        return mask

    def _check_edge_pixels(
        self, pixels: np.ndarray, is_unmatched: np.ndarray, allow_edges: bool = True
    ) -> None:
        """Raises a UserError unless the unmatched pixels are edges. A uniform region is an unlisted class."""
        if allow_edges and is_unmatched.mean() < 0.5:
            window_size = 5 if self.is_lossy else 3
            max_range = _NOISE_LEVEL // 4 if self.is_lossy else 0
            is_unmatched = is_unmatched & (_compute_local_range(pixels, window_size) <= max_range)
        if is_unmatched.any():
            colours = np.unique(pixels[is_unmatched][:10_000], axis=0).tolist()
            names = (f"#{bytes(colour).hex()}" if len(colour) == 3 else colour[0] for colour in colours)
            raise UserError(
                f"mask {self.path} has the values {format_list(names)}, which belong to no class; correct "
                "the mask, or add a labelmap.txt with a line `name:R,G,B` for each class"
            )


def _look_up_colours(pixels: np.ndarray, class_colours: dict[Colour, int]) -> np.ndarray | None:
    """Returns the class of each of `pixels` [H, W, C], or None unless each has exactly a class's colour."""
    weights = 256 ** np.arange(pixels.shape[-1], dtype=np.int32)
    class_codes = np.array(list(class_colours), np.int32) @ weights
    order = np.argsort(class_codes)
    codes = pixels @ weights
    positions = order[np.searchsorted(class_codes[order], codes).clip(max=len(order) - 1)]
    if not np.array_equal(class_codes[positions], codes):
        return None
    return np.array(list(class_colours.values()), np.uint8)[positions]


def _compute_local_range(pixels: np.ndarray, window_size: int) -> np.ndarray:
    """Returns [H, W]: the largest difference within a channel in the window around each pixel."""
    window = np.ones((window_size, window_size), np.uint8)
    gradient = cv2.morphologyEx(np.ascontiguousarray(pixels), cv2.MORPH_GRADIENT, window)
    return np.atleast_3d(gradient).max(-1)


def _is_black_and_white(colours: np.ndarray) -> bool:
    """Returns whether `colours` [N, 3] has both black and white, and little else."""
    black_fraction = (colours.max(-1) < _NOISE_LEVEL).mean()
    white_fraction = (colours.min(-1) > 255 - _NOISE_LEVEL).mean()
    return bool(min(black_fraction, white_fraction) > 0.01 and black_fraction + white_fraction > 0.9)


def _get_intensity(rgb: np.ndarray) -> np.ndarray | None:
    """Returns the opacity, from 0 to 255, of one colour painted on black; or None for any other image."""
    brightness = rgb.max(-1)
    is_painted = brightness > max(brightness.max() // 2, _NOISE_LEVEL)
    if not is_painted.any():
        return None
    hues = rgb[is_painted] / brightness[is_painted, None]
    if (np.abs(hues - np.median(hues, axis=0)).max(-1) > 0.4).mean() > 0.02:
        return None
    return (brightness * (255 / np.median(brightness[is_painted]))).clip(0, 255).astype(np.uint8)
