import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from data_prep.errors import UserError
from data_prep.imaging import images
from data_prep.storage.files import Blob
from tests.support.dataset_files import make_blob, make_exif, make_noise

SIZES = st.integers(1, 24)
# The stored pixels of an upright image under each EXIF orientation.
STORED_PIXELS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
ORIENTATIONS = st.sampled_from(list(STORED_PIXELS))


@given(SIZES, SIZES, ORIENTATIONS, st.sampled_from(["PNG", "TIFF", "WEBP"]))
def test_read_image_applies_exif_orientation(height, width, orientation, image_format):
    expected = make_noise(0, (height, width, 3))
    stored = np.ascontiguousarray(STORED_PIXELS[orientation](expected))
    blob = make_blob(stored, image_format, exif=make_exif(orientation), lossless=True)
    np.testing.assert_array_equal(images.read_image(blob), expected)
    assert images.read_image_shape(blob) == (height, width)


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.sampled_from([None, 1, 3, 6, 7]),
    st.sampled_from(["RGB", "L"]),
    st.data(),
)
def test_read_image_matches_pillow_for_jpeg(height, width, orientation, mode, data):
    options = {"exif": make_exif(orientation)} if orientation else {}
    blob = make_blob(Image.fromarray(make_noise(0, (height, width, 3))).convert(mode), "JPEG", **options)
    at_least = data.draw(st.none() | st.tuples(SIZES, SIZES))
    expected = Image.open(io.BytesIO(blob.data))
    if at_least:
        expected.draft(None, at_least if orientation in (6, 7) else at_least[::-1])
    pixels, shape = images.read_image_and_shape(blob, at_least)
    np.testing.assert_array_equal(pixels, ImageOps.exif_transpose(expected).convert("RGB"))
    assert shape == ((width, height) if orientation in (6, 7) else (height, width))


@pytest.mark.parametrize("quality", [30, 75, 90, 98])
def test_encode_jpeg_matches_pillow(quality):
    blob = Blob("x.jpg", data=images.encode_jpeg(make_noise(0, (37, 51, 3)), quality))
    expected = make_blob(make_noise(0, (37, 51, 3)), "JPEG", quality=quality)
    np.testing.assert_array_equal(images.read_image(blob), images.read_image(expected))
    assert images.has_webseg_signature(blob)
    assert not images.has_webseg_signature(expected)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", "AVIF"), ("RGB", "WEBP"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF"), ("RGB", "BMP")],
)
def test_read_image_preserves_colours(mode, image_format):
    pixels = images.read_image(
        make_blob(Image.new("RGB", (32, 24), (204, 51, 102)).convert(mode), image_format)
    )
    np.testing.assert_allclose(pixels, np.broadcast_to([204, 51, 102], (24, 32, 3)), atol=4)


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_read_image_scales_16_bit_samples_by_their_depth(bit_count, suffix, channel_count):
    expected = make_noise(1, (5, 7, channel_count))
    data = cv2.imencode(suffix, expected[..., ::-1].astype(np.uint16) << (bit_count - 8))[1].tobytes()
    np.testing.assert_array_equal(
        images.read_image(Blob("x", data=data)), np.broadcast_to(expected, (5, 7, 3))
    )


def test_read_image_composites_transparency_on_white():
    pixels = np.uint8([[[0, 0, 0, 0], [10, 20, 30, 255]]])
    assert images.read_image(make_blob(pixels)).tolist() == [[[255, 255, 255], [10, 20, 30]]]


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "AVIF"]), st.data())
def test_read_image_returns_pixels_or_user_error_for_corrupt_file(image_format, data):
    content = bytearray(make_blob(make_noise(2), image_format).data)
    content[data.draw(st.integers(0, len(content) - 1))] ^= 0xFF
    try:
        image = images.read_image(
            Blob("bad", data=bytes(content[: data.draw(st.integers(0, 2 * len(content)))]))
        )
    except UserError as error:
        assert str(error).startswith("bad ")
    else:
        assert (image.dtype, image.shape[2]) == (np.uint8, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_image_rejects_too_many_pixels_from_header():
    jpeg = make_blob(make_noise(), "JPEG").data.replace(
        struct.pack(">HH", 24, 32), struct.pack(">HH", 17000, 17000), 1
    )
    for data in (b"P5 17000 17000 255 ", jpeg):
        with pytest.raises(UserError, match="250 megapixels"):
            images.read_image(Blob("large", data=data))


def test_read_image_decodes_real_files(real_data_directory):
    paths = (path for path in real_data_directory.glob("formats/*/*") if path.suffix in images.SUFFIXES)
    pixels_by_name = {path.name: images.read_image(Blob(str(path))) for path in paths}
    assert len(pixels_by_name) > 15
    assert {(pixels.dtype.name, pixels.shape[2]) for pixels in pixels_by_name.values()} == {("uint8", 3)}
    for name in ("Portrait_3.jpg", "Portrait_6.jpg", "Portrait_7.jpg"):
        assert np.abs(pixels_by_name[name].astype(int) - pixels_by_name["Portrait_1.jpg"]).mean() < 5


def test_read_image_decodes_heic_or_names_its_extra(monkeypatch):
    expected = np.kron(
        np.uint8([[[250, 0, 0], [0, 0, 250], [0, 250, 0]]] * 2), np.ones((32, 32, 1), np.uint8)
    )
    blob = make_blob(
        np.ascontiguousarray(np.rot90(expected)), "HEIF", exif=make_exif(6).tobytes(), quality=95
    )
    assert np.abs(images.read_image(blob).astype(int) - expected).mean() < 5
    monkeypatch.setattr(images, "_FORMATS", ["JPEG"])
    with pytest.raises(UserError, match=r"is HEIC.*\[heic\]"):
        images.read_image(blob)


def test_check_image_rotates_pillow_image_without_modifying_it():
    blob = make_blob(make_noise(), "JPEG", exif=make_exif(6))
    image = Image.open(io.BytesIO(blob.data))
    np.testing.assert_array_equal(images.check_image(image), images.read_image(blob))
    assert (image.size, images.get_exif_orientation(image)) == ((32, 24), 6)
