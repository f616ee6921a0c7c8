import jax
import numpy as np
import pytest

from tests.tiny import assert_trees_close
from webseg_jax.models import transformer
from webseg_jax.models.layers import TrainingContext
from webseg_jax.models.vit import ViT
from webseg_jax.ops.attention import attention

MODULE = ViT(width=8, depth=3, head_width=4, patch_size=2, position_grid_size=3, register_count=1)


def create_inputs(image_size):
    generator = np.random.default_rng(0)
    images = generator.normal(size=(2, image_size, image_size, 3)).astype(np.float32)
    shapes = jax.eval_shape(MODULE.init, jax.random.key(0), images)
    return jax.tree.map(lambda leaf: generator.normal(0, 0.5, leaf.shape).astype(np.float32), shapes), images


def test_vit_traces_encoder_block_once(monkeypatch):
    variables, _ = create_inputs(4)
    calls = []
    monkeypatch.setattr(transformer, "attention", lambda *args: calls.append(args) or attention(*args))
    jax.eval_shape(MODULE.apply, variables, np.zeros((5, 6, 8, 3), np.float32))
    assert len(calls) == 1


@pytest.mark.integration
def test_vit_gradient_is_unchanged_by_remat():
    variables, images = create_inputs(4)

    def compute_gradient(remat):
        training = TrainingContext(jax.random.split(jax.random.key(0), 2), np.ones(2), remat=remat)
        return jax.jit(jax.grad(lambda v: (MODULE.apply(v, images, training)["map"] ** 2).sum()))(variables)

    expected = compute_gradient(remat=False)
    assert np.abs(expected["params"]["block0"]["query"]["kernel"]).max() > 1e-4
    assert_trees_close(compute_gradient(remat=True), expected, atol=1e-4)
