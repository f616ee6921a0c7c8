"""Properties of mask files that one file does not determine."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from data_prep.errors import UserError, capture_user_error
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images
from data_prep.imaging.mask_decoding import (
    LOSSY_FORMATS,
    Colour,
    MaskEncoding,
    get_used_palette,
    has_foreground_index,
)
from data_prep.imaging.masks import PALETTE, VOID
from data_prep.storage import object_store
from data_prep.storage.files import Blob

_PALETTE_SAMPLE_SIZE = 32
_DECISIVE_FILE_COUNT = 16
_MAX_SAMPLED_SIZE = 512
_MIN_UNIFORM_FRACTION = 0.75
_LOSSY_TOLERANCE = 15  # In 8-bit levels.


def infer_mask_encoding(blobs: Sequence[Blob], num_classes: int, encoding: MaskEncoding) -> MaskEncoding:
    """Completes the `encoding` of a class list from the mask files `blobs`."""
    blobs = [blob for blob in blobs if not blob.path.lower().endswith(".mat")]
    if not blobs or encoding.values:
        return encoding
    if num_classes == 2:
        return dataclasses.replace(encoding, is_255_foreground=_is_255_foreground(blobs))
    if not encoding.colours:
        _check_palette_order(blobs[:: -(-len(blobs) // _PALETTE_SAMPLE_SIZE)], num_classes)
    return encoding


def _is_255_foreground(blobs: Sequence[Blob]) -> bool:
    """Returns False if two masks use both 1 and 255, or if most masks mark the class with 1."""
    index_count = 0  # Masks with an object of value 1.
    mixed_count = 0  # Those of them that also have 255.
    white_count = 0  # Masks with 255 and no object of value 1.
    thread_count = object_store.get_io_thread_count(blobs[0].path)
    for counts in thread_map(lambda blob: capture_user_error(_count_values, blob), blobs, thread_count):
        if counts is None or isinstance(counts, UserError):  # Validation reports an unreadable mask.
            continue
        if has_foreground_index(counts):
            index_count += 1
            mixed_count += bool(counts[VOID])
        else:
            white_count += bool(counts[VOID])
        if mixed_count >= 2 or index_count - white_count >= _DECISIVE_FILE_COUNT:
            return False
    return index_count + mixed_count <= white_count


def _count_values(blob: Blob) -> np.ndarray | None:
    """Returns the histogram [256] of the first channel, or None if the file cannot contain VOID."""
    with images.open_image(blob) as image:
        if image.format in LOSSY_FORMATS or image.mode == "1":
            return None
        if image.mode == "P" and set(get_used_palette(image).items()) == {
            (0, (0, 0, 0)),
            (1, (255, 255, 255)),
        }:
            return None
        return np.array((image.convert("L") if image.mode.startswith("I") else image).histogram()[:256])


def _check_palette_order(blobs: Sequence[Blob], num_classes: int) -> None:
    """Raises a UserError if one unnamed colour has different palette indices in different masks."""
    voc_colours = set(map(tuple, PALETTE[:num_classes].tolist()))
    first_uses: dict[Colour, tuple[int, str]] = {}
    palettes = thread_map(lambda blob: capture_user_error(_read_used_palette, blob), blobs)
    for blob, palette in zip(blobs, palettes, strict=True):
        if isinstance(palette, UserError):
            continue
        colours = list(palette.values())
        has_known_colours = all(colour in voc_colours or len(set(colour)) == 1 for colour in colours)
        if has_known_colours or len(set(colours)) < len(colours):
            continue
        for index, colour in palette.items():
            first_index, first_path = first_uses.setdefault(colour, (index, blob.path))
            if first_index != index and VOID not in (index, first_index):
                raise UserError(
                    f"the colour #{bytes(colour).hex()} has palette index {first_index} in {first_path} and "
                    f"{index} in {blob.path}; add a labelmap.txt with a line `name:R,G,B` for each class"
                )


def _read_used_palette(blob: Blob) -> dict[int, Colour]:
    with images.open_image(blob) as image:
        return get_used_palette(image) if image.mode == "P" else {}


def has_mask_content(blob: Blob) -> bool:
    """Returns whether an image consists of uniform regions, as a mask does and a photograph does not."""
    try:
        with images.open_image(blob) as image:
            is_lossy = image.format in LOSSY_FORMATS
            stride = -(-max(image.size) // _MAX_SAMPLED_SIZE)
            pixels = np.atleast_3d(np.asarray(image))[::stride, ::stride].astype(np.int32)
    except UserError:
        return False
    tolerance = _LOSSY_TOLERANCE if is_lossy else 0
    is_uniform = np.abs(np.diff(pixels, axis=1)).max(-1) <= tolerance
    # A smooth gradient has uniform neighbours too, but many values.
    value_counts = np.unique(pixels.max(-1) // (1 + tolerance), return_counts=True)[1]
    dominant_fraction = np.sort(value_counts)[-3 if is_lossy else -16 :].sum() / value_counts.sum()
    return bool(is_uniform.size and min(is_uniform.mean(), dominant_fraction) >= _MIN_UNIFORM_FRACTION)
