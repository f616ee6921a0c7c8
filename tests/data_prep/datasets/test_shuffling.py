import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.shuffling import compute_permutation


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_compute_permutation_contains_each_index_once(length, seed):
    np.testing.assert_array_equal(np.sort(compute_permutation(length, seed)), np.arange(length))


@pytest.mark.parametrize("length", [2**16, 2**16 + 1])
def test_compute_permutation_contains_each_index_once_at_block_size_limit(length):
    np.testing.assert_array_equal(np.sort(compute_permutation(length, 3)), np.arange(length))
