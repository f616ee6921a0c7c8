import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from data_prep.imaging import images
from tests.support.dataset_files import make_blob, make_noise

# Linear RGB to XYZ with the D50 white point.
ADOBE_RGB_TO_XYZ = np.array(
    [[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]]
)
SRGB_TO_XYZ = np.array(
    [[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]]
)
ADOBE_GAMMA_CODE = 563  # In units of 1/256.


def encode_fixed_point(values):
    return np.round(np.multiply(values, 65536)).astype(">i4").tobytes()


def build_profile(colour_space, connection_space, tags):
    """Returns a version 2 ICC input profile."""
    offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    for signature, data in tags.items():
        table += signature + struct.pack(">II", offset, len(data))
        offset += len(data)
    header = (
        struct.pack(">I4xI", offset, 0x02100000)
        + b"scnr"
        + colour_space
        + connection_space
        + bytes(12)
        + b"acsp"
    )
    header = header.ljust(68, b"\0") + encode_fixed_point([0.9642, 1, 0.8249])
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def build_adobe_rgb_profile():
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), ADOBE_RGB_TO_XYZ.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ " + bytes(4) + encode_fixed_point(primary)
        tags[channel + b"TRC"] = b"curv" + struct.pack(">4xIH2x", 1, ADOBE_GAMMA_CODE)
    return build_profile(b"RGB ", b"XYZ ", tags)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_read_image_converts_wide_gamut_profile_to_srgb(image_format):
    colour = np.array([120, 160, 70])
    linear = np.linalg.solve(SRGB_TO_XYZ, ADOBE_RGB_TO_XYZ @ (colour / 255) ** (ADOBE_GAMMA_CODE / 256))
    expected = 255 * (1.055 * linear ** (1 / 2.4) - 0.055)
    blob = make_blob(
        Image.new("RGB", (16, 16), tuple(colour)), image_format, icc_profile=build_adobe_rgb_profile()
    )
    assert np.abs(expected - colour).max() > 15
    np.testing.assert_allclose(images.read_image(blob)[8, 8], expected, atol=3)


def test_read_image_converts_cmyk_by_its_profile():
    # The grid maps no ink to white, cyan alone to grey with L* = 50.2 (sRGB 119), and the rest to black.
    lightness = [255, *[0] * 7, 128, *[0] * 7]
    ramp = bytes(range(256))
    table = b"mft1" + struct.pack(">4xBBBx", 4, 3, 2) + encode_fixed_point(np.eye(3))
    table += 4 * ramp + b"".join(bytes([value, 128, 128]) for value in lightness) + 3 * ramp
    profile = build_profile(b"CMYK", b"Lab ", {b"A2B0": table})
    blob = make_blob(Image.new("CMYK", (16, 16), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    np.testing.assert_allclose(images.read_image(blob)[8, 8], [119] * 3, atol=2)


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"corrupt"],
    ids=["srgb", "corrupt"],
)
def test_read_image_keeps_pixels_with_srgb_or_corrupt_profile(profile):
    np.testing.assert_array_equal(
        images.read_image(make_blob(make_noise(), icc_profile=profile)), make_noise()
    )
