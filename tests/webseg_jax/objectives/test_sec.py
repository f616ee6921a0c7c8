import functools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from tests.support.crf_oracle import compute_dense_crf_reference
from tests.support.fake_network import FakeNetwork
from webseg_jax.objectives.sec import SecSettings, sec_objective
from webseg_jax.settings import CrfSettings
from webseg_jax.stages.cues import encode_cues_as_mask


def compute_mean_or_zero(values):
    return np.mean(values) if len(values) else 0.0


def compute_reference_losses(logits, guide, cues, tags, crf_on_logits):
    """Returns Eq. 1 of Shen 2018 for one image."""
    height, width, num_classes = logits.shape
    p = (scipy.special.softmax(logits, -1).reshape(-1, num_classes) + 1e-4) / (1 + num_classes * 1e-4)

    def rank_pool(class_index, decay):
        weights = (decay ** (1681 / len(p))) ** np.arange(len(p))
        return np.average(sorted(p[:, class_index], reverse=True), weights=weights)

    foreground = range(1, num_classes)
    expand = (
        compute_mean_or_zero([-np.log(rank_pool(c, 0.996)) for c in foreground if tags[c]])
        + compute_mean_or_zero([-np.log(1 - p[:, c].max()) for c in foreground if not tags[c]])
        - np.log(rank_pool(0, 0.999))
    )
    unary = logits if crf_on_logits else scipy.special.softmax(logits, -1)
    cell_size = 480 / width
    crf_settings = CrfSettings(3, 3 / cell_size, 10, 80 / cell_size, 13)
    q = np.maximum(compute_dense_crf_reference(guide, unary, crf_settings).reshape(p.shape), 1e-4)
    return {
        "seed": compute_mean_or_zero(-np.log(p[cues.reshape(p.shape)])),
        "expand": expand,
        "constrain": scipy.special.rel_entr(q / q.sum(1, keepdims=True), p).sum() / (height * width),
    }


@functools.partial(jax.jit, static_argnums=3)
def compute_gradient_and_losses(logits, guide, batch, crf_on_logits):
    def compute_losses(logits):
        variables = {"params": {"logits": logits, "guide": guide}}
        result = sec_objective(
            FakeNetwork(), variables, batch, None, settings=SecSettings(crf_on_logits=crf_on_logits)
        )
        losses = {name: total for name, (total, _) in result.losses.items()}
        return sum(losses.values()).sum(), losses

    return jax.grad(compute_losses, has_aux=True)(logits)


@given(st.integers(0, 999).map(np.random.default_rng), st.booleans())
def test_sec_objective_matches_numpy_including_empty_terms(rng, crf_on_logits):
    logits = 2 * rng.normal(size=(4, 5, 6, 4))
    guide = rng.integers(100, 140, size=(4, 5, 6, 3))
    # Image 1 has no tag, image 2 has no absent class, and image 3 has no cue.
    tags = np.bool_([[1, 1, 0, 1], [1, 0, 0, 0], [1, 1, 1, 1], [1, 0, 1, 0]])
    cues = rng.random(logits.shape) < 0.2
    cues[3] = False
    batch = {"mask": np.stack(list(map(encode_cues_as_mask, cues))), "tags": tags, "weight": np.ones(4)}
    gradient, losses = jax.device_get(
        compute_gradient_and_losses(np.float32(logits), np.float32(guide), batch, crf_on_logits)
    )
    for index in range(4):
        expected = compute_reference_losses(
            logits[index], guide[index], cues[index], tags[index], crf_on_logits
        )
        assert {name: values[index] for name, values in losses.items()} == pytest.approx(expected, rel=1e-3)
    assert np.isfinite(gradient).all()
