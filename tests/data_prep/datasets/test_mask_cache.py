import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.mask_cache import MaskCache
from data_prep.errors import UserError
from data_prep.imaging.masks import encode_mask
from data_prep.storage.files import Blob
from tests.tiny import make_random_image, save_image


@given(st.integers(0, 99), st.tuples(st.integers(1, 20), st.integers(1, 20)), st.sampled_from([1, 2, 255]))
def test_read_mask_returns_the_same_mask_on_miss_and_hit(seed, shape, class_count):
    mask = make_random_image(seed, shape) % class_count
    blob = Blob("mask.png", data=encode_mask(mask))
    cache = MaskCache(max_bytes=10**6)
    for _ in range(2):
        np.testing.assert_array_equal(cache.read_mask(blob), mask, strict=True)


def test_read_mask_caches_only_until_max_bytes(tmp_path):
    mask = make_random_image(0, (8, 8))
    paths = [save_image(tmp_path / f"{index}.png", mask) for index in range(2)]
    cache = MaskCache(max_bytes=1)
    for path in paths:
        cache.read_mask(Blob(str(path)))
        path.unlink()
    np.testing.assert_array_equal(cache.read_mask(Blob(str(paths[0]))), mask)
    with pytest.raises(UserError, match="cannot read"):
        cache.read_mask(Blob(str(paths[1])))
