import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_prep.crawl.errors import PermanentDownloadError
from data_prep.crawl.image_processing import process_downloaded_image
from data_prep.crawl.settings import CrawlSettings
from data_prep.imaging import images, perceptual_hash
from data_prep.storage.files import Blob
from tests.support.fake_downloads import encode_image, make_test_image


def decode_bytes(data):
    return images.read_image(Blob("", data=data))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_process_downloaded_image_applies_orientation_without_artefacts(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(make_test_image(0, (100, 160)), exif=exif, quality=60)
    processed = process_downloaded_image(data, CrawlSettings())
    expected = decode_bytes(data)
    actual = decode_bytes(processed.data)
    assert processed.shape == actual.shape[:2] == expected.shape[:2]
    assert (processed.data == data) == (orientation == 1)
    assert np.sqrt(np.mean((expected - actual.astype(float)) ** 2)) < 1
    with images.open_image(Blob("", data=processed.data)) as image:
        assert images.get_exif_orientation(image) == 1
    downscaled = process_downloaded_image(data, CrawlSettings(side=80))
    assert downscaled.shape == tuple(size // 2 for size in expected.shape[:2])


def test_process_downloaded_image_converts_colour_modes_to_rgb():
    rgb = make_test_image(0)
    for data, expected in [
        (encode_image(Image.fromarray(rgb).convert("CMYK"), quality=100), rgb),
        (encode_image(np.dstack([rgb, 0 * rgb[..., 0]]), "PNG"), 255),
        (encode_image(rgb[..., 0].astype(np.uint16) * 257, "PNG"), rgb[..., :1]),
    ]:
        with images.open_image(Blob("", data=process_downloaded_image(data, CrawlSettings()).data)) as image:
            assert image.mode == "RGB"
            assert np.abs(np.asarray(image, int) - expected).mean() < 2


@given(st.integers(0, 1500), st.binary(max_size=4))
def test_process_downloaded_image_decodes_or_rejects_corrupt_data(offset, replacement):
    data = encode_image(make_test_image(0))
    with contextlib.suppress(PermanentDownloadError):
        processed = process_downloaded_image(
            data[:offset] + replacement + data[offset + 2 :], CrawlSettings()
        )
        assert decode_bytes(processed.data).shape[:2] == processed.shape


@given(st.integers(0, 10**6))
def test_perceptual_hash_matches_only_near_duplicates(seed):
    compute_hash = perceptual_hash.compute_perceptual_hash
    index = perceptual_hash.NearDuplicateIndex(
        (compute_hash(make_test_image(seed + offset, (150, 200))), offset) for offset in range(70)
    )
    near_duplicate = decode_bytes(encode_image(make_test_image(seed + 66, (75, 100))[:, ::-1], quality=60))
    assert index.find_duplicate(compute_hash(near_duplicate)) == 66
    assert index.find_duplicate(compute_hash(make_test_image(seed + 70))) is None
