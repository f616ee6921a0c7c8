import numpy as np
import pytest

import webseg_jax

IMAGE = np.zeros((12, 16, 3), np.uint8)


@pytest.mark.parametrize(
    ("probs", "message"),
    [
        (np.ones((3, 12, 16)), r"probs has shape \[3, 12, 16\]"),
        (np.ones((12, 16, 0)), r"probs has shape \[12, 16, 0\]"),
        (-np.ones((12, 16, 3)), "probs has negative or non-finite values"),
        (np.full((12, 16, 3), np.nan), "probs has negative or non-finite values"),
        (np.full((12, 16, 3), np.inf), "probs has negative or non-finite values"),
    ],
)
def test_dense_crf_rejects_invalid_probabilities(probs, message):
    with pytest.raises(webseg_jax.UserError, match=message):
        webseg_jax.dense_crf(IMAGE, probs)


def test_dense_crf_returns_ones_for_single_class():
    np.testing.assert_array_equal(
        webseg_jax.dense_crf(IMAGE, np.full((12, 16, 1), 0.3)), np.ones((12, 16, 1))
    )
