import functools

import jax
import numpy as np
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_network import FakeNetwork
from webseg_jax.objectives.classification import classification_objective
from webseg_jax.objectives.segmentation import segmentation_objective


@functools.partial(jax.jit, static_argnums=0)
def compute_tag_loss(objective, tag_logits, tags):
    variables = {"params": {"tags": tag_logits, "logits": np.zeros((2, 3, 3, 4))}}
    batch = {"tags": tags, "mask": np.zeros((2, 3, 3), np.uint8), "weight": np.ones(2)}
    return objective(FakeNetwork(), variables, batch, None).losses["tags"][0]


@given(st.integers(0, 999).map(np.random.default_rng))
def test_multi_label_losses_match_numpy(rng):
    tag_logits = rng.normal(size=(2, 4))
    tags = np.c_[[True, True], rng.random((2, 3)) < 0.5]
    cross_entropy = -np.log(scipy.special.expit(np.where(tags, tag_logits, -tag_logits)))
    np.testing.assert_allclose(
        compute_tag_loss(classification_objective, tag_logits, tags), cross_entropy[:, 1:].mean(1), rtol=1e-5
    )
    np.testing.assert_allclose(
        compute_tag_loss(segmentation_objective, tag_logits, tags), cross_entropy.mean(1) / 4, rtol=1e-5
    )
