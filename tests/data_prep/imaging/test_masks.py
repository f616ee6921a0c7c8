import io

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_prep.imaging import images, masks
from data_prep.storage.files import Blob
from tests.support.dataset_files import make_noise


@given(st.integers(1, 24), st.integers(1, 24))
def test_encode_mask_round_trips(height, width):
    mask = make_noise(3, (width, height)).T
    blob = Blob("mask", data=masks.encode_mask(mask))
    np.testing.assert_array_equal(masks.read_mask(blob), mask)
    np.testing.assert_array_equal(Image.open(io.BytesIO(blob.data)).convert("RGB"), masks.PALETTE[mask])
    assert images.has_webseg_signature(blob)


def test_draw_overlay_does_not_depend_on_strip_size(monkeypatch):
    image = make_noise()
    mask = np.kron(make_noise(1, (6, 8)) % 3, np.ones((4, 4), np.uint8))
    expected = np.where(mask[..., None] > 0, cv2.addWeighted(image, 0.45, masks.PALETTE[mask], 0.8, 0), image)
    expected[cv2.dilate(mask, np.ones((2, 2), np.uint8)) != mask] = 255
    monkeypatch.setattr(masks, "_STRIP_PIXELS", 4 * 32)
    np.testing.assert_array_equal(masks.draw_overlay(image, mask), expected)
