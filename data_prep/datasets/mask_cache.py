"""An in-memory cache of decoded masks, so that training decodes each mask file once."""

import numpy as np

from data_prep.imaging import masks
from data_prep.storage.files import Blob

_ENTRY_OVERHEAD_BYTES = 500  # The Python objects of one entry.


class MaskCache:
    """Stores masks run-length encoded: about 10 kB for a VOC mask, which expands ten times faster than a PNG.

    Masks are read in shuffled order, so eviction would not raise the hit rate. A full cache stops growing.
    """

    def __init__(self, max_bytes: int) -> None:
        self._remaining_bytes = max_bytes
        self._entries: dict[Blob, tuple[np.ndarray, np.ndarray, tuple[int, ...]]] = {}

    def read_mask(self, blob: Blob) -> np.ndarray:
        """Returns `masks.read_mask(blob)`. It may be called from several threads."""
        if entry := self._entries.get(blob):
            values, run_lengths, shape = entry
            return values.repeat(run_lengths).reshape(shape)
        mask = masks.read_mask(blob)
        if self._remaining_bytes > 0:
            pixels = mask.ravel()
            boundaries = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1, [pixels.size]])
            values = pixels[boundaries[:-1]]
            run_lengths = (boundaries[1:] - boundaries[:-1]).astype(np.int32)
            self._entries[blob] = values, run_lengths, mask.shape
            self._remaining_bytes -= values.nbytes + run_lengths.nbytes + _ENTRY_OVERHEAD_BYTES
        return mask
