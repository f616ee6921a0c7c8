import jax
import numpy as np
import pytest

from data_prep.imaging import images
from tests import tiny
from webseg_jax.exporters import graph


@pytest.mark.parametrize("shape", [(20, 31), (70, 131), (61, 40), (48, 48), (96, 96), (1, 1)])
def test_resize_image_matches_opencv(shape):
    image = tiny.make_random_image(0, (*shape, 3))
    actual = jax.jit(graph.resize_image, static_argnums=1)(image, (48, 48))
    expected = images.resize_image(image, (48, 48))
    np.testing.assert_allclose(np.int32(actual), expected, atol=1)
    assert (actual == expected).mean() > 0.99
