import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.dataset import Record
from data_prep.datasets.image_cache import ImageCache
from data_prep.errors import UserError
from data_prep.imaging import images
from data_prep.storage.files import Blob
from tests.tiny import make_random_image, save_image

shapes = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(shapes, st.lists(shapes, min_size=2, max_size=6))
def test_read_image_does_not_depend_on_earlier_reads(shape, requested_shapes):
    blob = Blob("image.jpg", data=images.encode_jpeg(make_random_image(0, (*shape, 3))))
    record = Record("image", blob, height=shape[0], width=shape[1])
    cache = ImageCache(max_bytes=10**6)
    for at_least in requested_shapes:
        expected = images.read_image(blob, at_least)
        np.testing.assert_array_equal(cache.read_image(record, at_least), expected, strict=True)


def test_read_image_caches_only_until_max_bytes(tmp_path):
    pixels = make_random_image(0, (8, 8, 3))
    paths = [save_image(tmp_path / f"{index}.png", pixels) for index in range(2)]
    records = [Record(path.name, Blob(str(path)), height=8, width=8) for path in paths]
    cache = ImageCache(max_bytes=2 * pixels.nbytes - 1)
    for record, path in zip(records, paths, strict=True):
        cache.read_image(record, (8, 8))
        path.unlink()
    np.testing.assert_array_equal(cache.read_image(records[0], (8, 8)), pixels)
    with pytest.raises(UserError, match="cannot read"):
        cache.read_image(records[1], (8, 8))
