import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_prep.exporters import provenance
from data_prep.imaging import images, masks

SOURCE = provenance.ImageSource(path_digest="a" * 32, content_digest="0" * 32)
PIXELS = np.random.default_rng(0).integers(256, size=(6, 7, 3), dtype=np.uint8)
ENCODED_FILES = {"png": masks.encode_mask(PIXELS[..., 0]), "jpeg": images.encode_jpeg(PIXELS)}


@pytest.mark.parametrize("file_format", ENCODED_FILES)
def test_embed_source_round_trips_and_preserves_pixels(file_format):
    original = ENCODED_FILES[file_format]
    data = provenance.embed_source(original, SOURCE)
    assert provenance.read_verified_source(data) == SOURCE
    assert provenance.read_verified_source(original) is None
    Image.open(io.BytesIO(data)).verify()
    assert Image.open(io.BytesIO(data)).tobytes() == Image.open(io.BytesIO(original)).tobytes()


@given(st.sampled_from(list(ENCODED_FILES)), st.integers(0, 10**4))
def test_read_verified_source_detects_changed_byte(file_format, offset):
    data = bytearray(provenance.embed_source(ENCODED_FILES[file_format], SOURCE))
    data[offset % len(data)] ^= 0x80
    assert provenance.read_verified_source(bytes(data)) is None
