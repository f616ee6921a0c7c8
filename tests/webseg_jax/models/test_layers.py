import jax
import jax.numpy as jnp
import numpy as np
import pytest

from webseg_jax.models.layers import TrainingContext, dropout


def test_dropout_preserves_mean_with_independent_masks_per_example_and_site():
    training = TrainingContext(jax.random.split(jax.random.key(0), 2), example_weights=jnp.ones(2))
    x = np.ones((2, 101, 99), np.float32)
    first, second = np.asarray(jax.jit(lambda: [dropout(x, 0.3, training, site) for site in (0, 1)])())
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (first == 0).mean() == pytest.approx(0.3, abs=0.02)
    for other in (first[1], second[0]):
        assert (first[0] == other).mean() == pytest.approx(0.3**2 + 0.7**2, abs=0.02)
    assert dropout(x, 0.3, None) is x
