"""The base of the layouts that annotation tools and trainers import: annotations with image copies."""

import os

import cv2
import numpy as np
from etils import epath

from data_prep.exporters.png import PngLayout
from data_prep.imaging import images
from data_prep.imaging.transforms import LazyImage
from data_prep.storage.files import Blob
from data_prep.storage.ownership import OutputKind, claim_output_directory

_SUFFIXES = (".jpg", ".jpeg", ".png")
_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
_JPEG_QUALITY = 95


class ImageDatasetLayout(PngLayout):
    """Writes no mask files, because an importer would prefer them to annotations that were corrected."""

    image_directory: str  # Relative to `root`.

    def __init__(self, root: epath.Path, model_classes: tuple[str, ...], dataset_spec: str) -> None:
        super().__init__(root, model_classes, dataset_spec)
        self.mask_directories = []
        self.overlay_directory = root / "overlays"
        self.dataset_directories = [root / self.image_directory]

    def prepare_directory(self) -> None:
        claim_output_directory(self.root, OutputKind.PREDICTIONS)

    def list_dataset_paths(self, name: str) -> list[epath.Path]:
        # Other tools identify an image by its stem, so all suffixes conflict.
        return [self.root / self.image_directory / f"{name}{suffix}" for suffix in _SUFFIXES]

    def encode_dataset_files(self, image: LazyImage, mask: np.ndarray, name: str) -> dict[epath.Path, bytes]:
        suffix, data = _encode_portable_image(image)
        return {self.root / self.image_directory / f"{name}{suffix}": data}


def _encode_portable_image(image: LazyImage) -> tuple[str, bytes]:
    """Returns the suffix and the content of an upright JPEG or PNG. Such a file is returned unchanged.

    Any other image is encoded again, because tools differ in their formats and in applying EXIF rotation.
    """
    blob = image.record.image
    data = blob.read()
    with images.open_image(Blob(blob.path, data=data)) as file:
        file_format = file.format
        is_portable = file_format in ("JPEG", "PNG") and images.is_upright_opaque_8_bit(file)
    if file_format in _LOSSY_FORMATS:
        suffix = ".jpeg" if os.path.splitext(blob.path)[1].lower() == ".jpeg" else ".jpg"
        return suffix, data if is_portable else images.encode_jpeg(image.pixels, _JPEG_QUALITY)
    if is_portable:
        return ".png", data
    return ".png", cv2.imencode(".png", cv2.cvtColor(image.pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
