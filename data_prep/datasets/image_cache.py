"""An in-memory cache of decoded images, as decoding is most of a loader's work for an accelerator."""

import numpy as np

from data_prep.datasets.dataset import Record
from data_prep.imaging import images
from data_prep.storage.files import Blob


class ImageCache:
    """Like `MaskCache`, it stops growing when it is full, and evicts nothing."""

    def __init__(self, max_bytes: int) -> None:
        self._remaining_bytes = max_bytes
        self._entries: dict[tuple[Blob, int], np.ndarray] = {}

    def read_image(self, record: Record, at_least: images.Shape) -> np.ndarray:
        """Returns `images.read_image`, read-only. It may be called from several threads."""
        key = record.image, images.select_jpeg_divisor(record.shape, at_least)
        if (pixels := self._entries.get(key)) is None:
            pixels = images.read_image(record.image, at_least)
            pixels.flags.writeable = False
            if pixels.nbytes <= self._remaining_bytes:
                self._entries[key] = pixels
                self._remaining_bytes -= pixels.nbytes
        return pixels
