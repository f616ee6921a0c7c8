import jax
import numpy as np
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from tests.support.pamr_reference import compute_pamr_reference
from webseg_jax.ops import pamr


@given(st.integers(0, 10**6).map(np.random.default_rng))
def test_refine_masks_matches_numpy(rng):
    image = rng.uniform(0, 255, (5, 14, 3))
    masks = scipy.special.softmax(3 * rng.normal(size=(5, 14, 3)), -1)
    (actual,) = np.asarray(jax.jit(pamr.refine_masks)(image[None], masks[None]))
    np.testing.assert_allclose(actual, compute_pamr_reference(image, masks), atol=1e-4)


def test_resize_align_corners_preserves_linear_ramp():
    ramp = np.add.outer(np.arange(10) * 20, np.arange(7))[None, ..., None].repeat(3, -1).astype(np.uint8)
    actual = np.asarray(jax.jit(pamr.resize_align_corners, static_argnums=1)(ramp, (3, 5)))
    np.testing.assert_allclose(actual[0, ..., 0], np.add.outer([0, 90, 180], np.linspace(0, 6, 5)), atol=1e-3)
