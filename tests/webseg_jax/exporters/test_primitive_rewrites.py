import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from webseg_jax.exporters.primitive_rewrites import rewrite_primitives

# Functions of x [2, 5, 6, 3].
CASES = {
    "attention": lambda x: jnp.einsum("bqhd,bkhd->bqhk", x, x[:, :4]),
    "two contracted axes": lambda x: jnp.einsum("abcd,ecb->dea", x, x[0].T),
    "outer product": lambda x: jnp.tensordot(x[0, 0], x[1, :, 0], 0),
    "max pool": lambda x: nn.max_pool(x - 9, (3, 2), (2, 1), "SAME"),
    "mean pool": lambda x: nn.avg_pool(x, (3, 3), (1, 2), "SAME"),
    "stack": lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], -1),
    "edge padding": lambda x: jnp.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0)), "edge"),
    "branch": lambda x: jax.lax.cond(x.sum() < 1e3, nn.relu, jnp.negative, x),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_rewritten_function_is_equivalent(function):
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 3)).astype(np.float32)
    rewritten = jax.jit(rewrite_primitives(function))
    np.testing.assert_allclose(rewritten(x)[0], jax.jit(function)(x), rtol=1e-5, atol=1e-5)
    jaxpr_text = str(rewritten.trace(x).jaxpr)
    assert not any(name in jaxpr_text for name in ("jit[", "custom_jvp", "reduce_window", "stack["))
