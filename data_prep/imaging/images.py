"""Decoding, resizing and encoding of images. A decoded image is upright sRGB, uint8 [H, W, 3]."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any, cast

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from data_prep.errors import UserError
from data_prep.imaging import colour_profiles, signatures
from data_prep.storage import object_store
from data_prep.storage.files import Blob

Shape = tuple[int, int]  # (height, width)

MAX_PIXELS = 250_000_000
SUFFIXES = tuple(
    f".{suffix}" for suffix in "jpg jpeg jpe jfif png webp avif gif bmp tif tiff ppm pgm heic heif".split()
)
TIFF_SUFFIXES = (".tif", ".tiff")
_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"]
with contextlib.suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")

_JPEG_START_OF_SCAN = 0xDA
_JPEG_METADATA_MARKERS = (0xE1, 0xE2)  # APP1 holds EXIF and XMP; APP2 holds the ICC profile.
_JFIF_HEADER_BYTES = 20  # The start-of-image marker and the APP0 segment.
_TIFF_AUXILIARY_PAGE_FLAGS = 0b101  # NewSubfileType: a reduced-resolution copy, or a transparency mask.
# Maps an EXIF orientation to the `cv2.flip` code that follows the transposition of orientations 5 to 8.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}

# Pillow's default limit is below the size of the largest phone images.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Callers process one image per thread, so OpenCV's own threads would only compete with them.
cv2.setNumThreads(1)


@contextlib.contextmanager
def open_image(blob: Blob) -> Iterator[Image.Image]:
    """Opens page `blob.page_index` without decoding it. A decoding error becomes a UserError."""
    # Reading a whole stack for each of its pages would take quadratic time.
    is_local_page = blob.page_index and blob.data is None and not object_store.is_remote(blob.path)
    data = b"" if is_local_page else blob.read()
    try:
        with Image.open(blob.path if is_local_page else io.BytesIO(data), formats=_FORMATS) as image:
            if blob.page_index:
                image.seek(blob.page_index)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise UserError(f"{blob.path} holds floating-point values; save it with 8 or 16 bits")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UserError(f"{blob.path} is over the limit of 250 megapixels; scale it down") from error
    except UnidentifiedImageError as error:
        if b"hei" in data[8:32] and "HEIF" not in _FORMATS:  # The brands `heic`, `heix` and `heim`.
            raise UserError(
                f'{blob.path} is HEIC; in the webseg source directory, run: pip install ".[heic]"'
            ) from error
        raise UserError(
            f"{blob.path} is not an image that webseg reads; save it as JPEG, PNG, WebP or AVIF"
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, TypeError) as error:
        raise UserError(f"{blob.path} is damaged ({error}); replace or remove it") from error


def list_page_indices(blob: Blob) -> list[int]:
    """Returns the indices of the full-resolution pages of a TIFF, or `[0]` for another format."""
    with open_image(blob) as image:
        if image.format != "TIFF":
            return [0]
        return [
            index
            for index, page in enumerate(ImageSequence.Iterator(image))
            if not cast(Any, page).tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_PAGE_FLAGS
        ] or [0]


def read_image(blob: Blob, at_least: Shape | None = None) -> np.ndarray:
    """Returns upright sRGB, uint8 [H, W, 3]. Transparent pixels become white.

    With `at_least`, a JPEG is decoded at the smallest of 1/8, 1/4, 1/2 and full scale that covers it.
    """
    return read_image_and_shape(blob, at_least)[0]


def read_image_and_shape(blob: Blob, at_least: Shape | None = None) -> tuple[np.ndarray, Shape]:
    """Returns the result of `read_image`, and the upright shape of the image at full scale."""
    if not blob.page_index:
        data = blob.read()
        if _is_jpeg_without_metadata(data) and (result := _decode_jpeg(data, at_least)):
            return result
        blob = Blob(blob.path, data=data)
    with open_image(blob) as image:
        if _has_16_bit_colour(image):
            _restore_low_bytes(image, blob)
        shape = get_upright_shape(image)
        return decode_image(image, at_least), shape


def read_image_shape(blob: Blob) -> Shape:
    """Returns the upright shape without decoding the pixels of a JPEG."""
    with open_image(blob) as image:
        return get_upright_shape(image)


def _is_jpeg_without_metadata(data: bytes) -> bool:
    """Returns whether `data` is a JPEG with no orientation or profile. It is faster than Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return False
    offset = 2
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        marker = data[offset + 1]
        if marker == _JPEG_START_OF_SCAN or marker in _JPEG_METADATA_MARKERS:
            return marker == _JPEG_START_OF_SCAN
        offset += 2 + (data[offset + 2] << 8 | data[offset + 3])
    return False


def select_jpeg_divisor(shape: Shape, at_least: Shape) -> int:
    """Returns the largest of 1, 2, 4 and 8 by which `shape` can be divided and still cover `at_least`."""
    max_divisor = max(min(shape[0] // at_least[0], shape[1] // at_least[1]), 1)
    return 1 << min(max_divisor.bit_length() - 1, 3)


def _decode_jpeg(data: bytes, at_least: Shape | None) -> tuple[np.ndarray, Shape] | None:
    """Returns the stored pixels and shape, or None for a CMYK, oversized or irregular file.

    The pixels equal Pillow's, but the GIL is released and no 4-byte-per-pixel buffer is allocated.
    """
    try:
        height, width, colour_space, _ = simplejpeg.decode_jpeg_header(data)
        if colour_space not in ("YCbCr", "Gray") or height * width > MAX_PIXELS:
            return None
        divisor = select_jpeg_divisor((height, width), at_least) if at_least else 1
        pixels = simplejpeg.decode_jpeg(
            data, min_height=-(-height // divisor), min_width=-(-width // divisor)
        )
    except (ValueError, KeyError):
        return None
    return pixels, (height, width)


def decode_image(image: Image.Image, at_least: Shape | None = None) -> np.ndarray:
    """Decodes an image from `open_image` like `read_image`, but does not rescale 16-bit colour."""
    if image.format in ("JPEG", "MPO"):
        orientation = get_exif_orientation(image)
        stored_shape = (at_least[1], at_least[0]) if at_least and orientation > 4 else at_least
        if result := _decode_jpeg(cast(Any, image).fp.getvalue(), stored_shape):
            pixels = colour_profiles.convert_to_srgb(result[0], image.info.get("icc_profile"))
            return apply_orientation(pixels, orientation)
        if stored_shape:
            image.draft(None, (stored_shape[1], stored_shape[0]))
    return _convert_to_array(image)


def _convert_to_array(image: Image.Image) -> np.ndarray:
    """Converts a Pillow image of any mode to upright sRGB, without modifying it."""
    image.load()  # Pillow applies and removes the orientation of a TIFF here.
    orientation = get_exif_orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):
        image = Image.fromarray(_reduce_bit_depth(np.asarray(image).clip(0, 65535)))
    if (
        image.mode == "CMYK"
        and profile
        and (transform := colour_profiles.get_srgb_transform(profile, "CMYK"))
    ):
        image = transform.apply(image)
        profile = None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return apply_orientation(colour_profiles.convert_to_srgb(pixels, profile), orientation)


def _reduce_bit_depth(samples: np.ndarray) -> np.ndarray:
    """Converts 16-bit samples to uint8, from the least of 8, 10, 12, 14 or 16 bits that holds them."""
    bit_count = max(int(samples.max()).bit_length(), 8)
    return (samples >> (bit_count + bit_count % 2 - 8)).astype(np.uint8)


def _has_16_bit_colour(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "TIFF"):
        return False
    if image.format == "TIFF":
        return 16 in cast(Any, image).tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return any(";16" in str(tile.args) for tile in cast(Any, image).tile)


def _restore_low_bytes(image: Image.Image, blob: Blob) -> None:
    """Rescales `image` if it uses at most 14 bits. Pillow keeps only the high byte of a colour sample."""
    if np.asarray(image)[..., :3].max() >= 64:
        return
    data = np.frombuffer(blob.read(), np.uint8)
    _, pages = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, range=(blob.page_index, blob.page_index + 1))
    if pages:
        colours = Image.fromarray(_reduce_bit_depth(pages[0][..., 2::-1]))
        if image.mode == "RGBA":
            colours.putalpha(image.getchannel("A"))
        image.paste(colours)


def get_exif_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation: 1 is upright, and 5 to 8 swap height and width."""
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return value if value in range(1, 9) else 1


def apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Returns the stored pixels or mask `array` [H, W, ...] upright, for an EXIF `orientation`."""
    is_transposed = orientation > 4
    if is_transposed:
        array = cv2.transpose(array)
    if orientation in _FLIP_CODES:
        array = cv2.flip(array, _FLIP_CODES[orientation], dst=array if is_transposed else None)
    return array


def is_upright_opaque_8_bit(image: Image.Image) -> bool:
    """Returns whether the stored pixels need no rotation, compositing or change of mode."""
    return image.mode in ("RGB", "L") and not image.has_transparency_data and get_exif_orientation(image) == 1


def get_upright_shape(image: Image.Image) -> Shape:
    """Returns (height, width) after EXIF rotation. Pillow already reports the upright size of a TIFF."""
    if image.format != "TIFF" and get_exif_orientation(image) > 4:
        return image.width, image.height
    return image.height, image.width


def check_image(image: np.ndarray | Image.Image) -> np.ndarray:
    """Returns an image argument as uint8 [H, W, 3]. A Pillow image is converted as `read_image` does."""
    image = _convert_to_array(image) if isinstance(image, Image.Image) else np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise UserError(f"the image is {image.dtype} {list(image.shape)}; pass RGB as uint8 [H, W, 3]")
    return image


def resize_image(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Resizes to `shape`: by area averaging if either side shrinks, and else bilinearly."""
    is_downscaled = shape[0] < image.shape[0] or shape[1] < image.shape[1]
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if is_downscaled else cv2.INTER_LINEAR)


def resample_region(
    array: np.ndarray,
    corner: Sequence[float],
    step: Sequence[float],
    shape: Shape,
    method: int,
    **border: Any,
) -> np.ndarray:
    """Samples `array` at the centres of a grid of `shape` cells, with the OpenCV interpolation `method`.

    The grid starts at `corner` (y, x), and each cell measures `step` (y, x) source pixels.
    """
    top, left = np.add(corner, np.subtract(step, 1) / 2)
    to_source = np.array([[step[1], 0, left], [0, step[0], top]])
    return cv2.warpAffine(array, to_source, shape[::-1], flags=method | cv2.WARP_INVERSE_MAP, **border)


def limit_longer_side(shape: tuple[int, ...], max_size: int) -> Shape:
    """Returns (height, width) of `shape`, scaled down if the longer side exceeds `max_size`."""
    scale = min(max_size / max(shape[:2]), 1)
    return max(round(shape[0] * scale), 1), max(round(shape[1] * scale), 1)


def encode_jpeg(image: np.ndarray, quality: int = 90) -> bytes:
    """Encodes uint8 [H, W, 3] with 4:2:0 chroma subsampling and webseg's signature."""
    # OpenCV gives the same pixels as Pillow, and releases the GIL. simplejpeg uses a less accurate DCT.
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    data = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    return data[:_JFIF_HEADER_BYTES] + signatures.JPEG_COMMENT_SEGMENT + data[_JFIF_HEADER_BYTES:]


def has_webseg_signature(blob: Blob) -> bool:
    """Returns whether webseg wrote this file and, for a PNG, whether its pixels are unchanged."""
    try:
        with open_image(blob) as image:
            if image.format == "PNG":
                return image.info.get("comment") == signatures.compute_png_signature(image.tobytes())
            return image.info.get("comment") == signatures.SIGNATURE.encode()
    except UserError:
        return False
