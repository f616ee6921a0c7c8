import jax
import numpy as np
import pytest
import scipy.special

from tests.tiny import relative_error
from webseg_jax.ops.attention import attention, fused_attention
from webseg_jax.ops.platform import KernelChoices, override_target_platform, use_kernel_choices

INPUTS = np.random.default_rng(0).normal(size=(3, 2, 21, 2, 8))


def compute_expected_attention(query, key, value, mask=True):
    logits = np.where(mask, np.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1]), -np.inf)
    return np.einsum("bhqk,bkhd->bqhd", scipy.special.softmax(logits, axis=-1), value)


@pytest.mark.parametrize(
    ("target", "dtype", "tolerance"),
    [
        (("cpu",), "float32", 1e-3),
        (("cpu",), "bfloat16", 2e-2),
        (("tpu",), "bfloat16", 2e-2),
        (("cuda", (7, 5)), "float16", 3e-3),
        (("cuda", (9, 0)), "float32", 1e-3),
    ],
)
def test_attention_matches_numpy(target, dtype, tolerance):
    with override_target_platform(*target):
        actual = jax.jit(attention)(*INPUTS.astype(dtype))
    assert actual.dtype == dtype
    assert relative_error(actual, compute_expected_attention(*INPUTS)) < tolerance


def test_attention_ignores_later_tokens_when_causal():
    actual = jax.jit(attention, static_argnums=3)(*INPUTS.astype(np.float32), True)
    assert relative_error(actual, compute_expected_attention(*INPUTS, mask=np.tri(21, dtype=bool))) < 1e-3


@pytest.mark.parametrize(
    ("capability", "dtype", "choice", "expected"),
    [
        ((8, 0), "bfloat16", "auto", ["cudnn"]),
        ((9, 0), "bfloat16", "xla", []),
        ((9, 0), "float32", "cudnn", []),
        ((7, 5), "float16", "cudnn", []),
    ],
)
def test_attention_uses_cudnn_only_where_supported(monkeypatch, capability, dtype, choice, expected):
    implementations = []

    def record_implementation(query, key, value, implementation):
        implementations.append(implementation)
        return value

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_implementation)
    with override_target_platform("cuda", capability), use_kernel_choices(KernelChoices(attention=choice)):
        jax.eval_shape(lambda *inputs: attention(*inputs), *INPUTS.astype(dtype))
    assert implementations == expected


def test_fused_attention_gradient_ignores_padding(monkeypatch):
    """XLA's implementation replaces cuDNN's, which needs a GPU."""
    original_function = jax.nn.dot_product_attention

    def compute_with_xla(*inputs, implementation, **options):
        return original_function(*inputs, **options)

    def compute_gradient(function):
        return jax.jit(jax.grad(lambda inputs: (function(*inputs) ** 2).sum()))(INPUTS.astype(np.float32))

    monkeypatch.setattr(jax.nn, "dot_product_attention", compute_with_xla)
    assert relative_error(compute_gradient(fused_attention), compute_gradient(original_function)) < 1e-3
