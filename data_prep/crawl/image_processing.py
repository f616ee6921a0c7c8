"""Validates a downloaded image, and converts it to the file that is stored."""

import dataclasses

import simplejpeg

from data_prep.crawl.errors import PermanentDownloadError
from data_prep.crawl.settings import CrawlSettings
from data_prep.errors import UserError
from data_prep.imaging import images, perceptual_hash
from data_prep.storage import files

_SUFFIX_BY_STORABLE_FORMAT = {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}


@dataclasses.dataclass(frozen=True)
class ProcessedImage:
    content_digest: str  # Of the downloaded bytes, which may differ from `data`.
    data: bytes
    suffix: str
    shape: tuple[int, int]
    perceptual_hash: str


def process_downloaded_image(data: bytes, settings: CrawlSettings) -> ProcessedImage:
    """Decodes all of `data`, regardless of its declared type. Raises `PermanentDownloadError` if unusable.

    An upright, opaque, 8-bit image within `settings.side` keeps its bytes. Any other is encoded as a JPEG
    without quantization or chroma subsampling, because a segmenter learns compression artefacts as
    background.
    """
    try:
        with images.open_image(files.Blob("", data=data)) as image:
            if image.width * image.height > settings.max_megapixels * 1e6:
                raise PermanentDownloadError("too many pixels")
            if min(image.size) < settings.min_image_size:
                raise PermanentDownloadError("too small")
            original_shape = images.get_upright_shape(image)
            shape = images.limit_longer_side(original_shape, settings.side)
            suffix = _SUFFIX_BY_STORABLE_FORMAT.get(image.format or "", "")
            keeps_bytes = suffix and images.is_upright_opaque_8_bit(image) and shape == original_shape
            min_shape = (perceptual_hash.HASH_IMAGE_SIZE,) * 2 if keeps_bytes else shape
            pixels = images.decode_image(image, min_shape)
    except UserError as error:
        raise PermanentDownloadError("undecodable image") from error
    content_digest = files.hash_bytes(data)
    if not keeps_bytes:
        pixels = pixels if pixels.shape[:2] == shape else images.resize_image(pixels, shape)
        data = simplejpeg.encode_jpeg(pixels, 100, colorsubsampling="444")
        suffix = "jpg"
    return ProcessedImage(
        content_digest, data, suffix, shape, perceptual_hash.compute_perceptual_hash(pixels)
    )
