import functools

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import UserError
from data_prep.imaging.masks import VOID
from tests import tiny
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.settings import BackboneSettings, HeadSettings
from webseg_jax.stages import cues

random_generators = st.integers(0, 999).map(np.random.default_rng)


@given(random_generators)
def test_find_cues_matches_reference(rng):
    activation_maps = rng.normal(size=(6, 7, 4))
    activation_maps[..., 3] -= 9
    saliency = rng.random((6, 7), np.float32)
    # Class 2 is not tagged, and class 3 has only negative activations.
    tags = np.bool_([1, 1, 0, 1])
    padded = np.pad(saliency, 1, "symmetric")
    median = np.array([[np.median(padded[y : y + 3, x : x + 3]) for x in range(7)] for y in range(6)])
    expected = np.zeros((6, 7, 4), bool)
    expected[..., 0] = median < sorted(median.flat)[4]
    expected[..., 1] = activation_maps[..., 1] > 0.2 * activation_maps[..., 1].max()
    np.testing.assert_array_equal(
        cues.find_cues(activation_maps, saliency, tags, cues.CueSettings()), expected
    )


@given(random_generators)
def test_encode_cues_as_mask_stores_every_class_of_a_position(rng):
    has_cue = rng.random((4, 5, 9)) < 0.2
    mask = cues.encode_cues_as_mask(has_cue)
    for y, x in np.ndindex(4, 5):
        cell = mask[3 * y : 3 * y + 3, 3 * x : 3 * x + 3]
        assert set(cell.flat) == (set(np.flatnonzero(has_cue[y, x])) or {VOID})


def test_compute_gradient_saliency_matches_chain_rule():
    weights = pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone", dtype="float32"))
    network = SegmentationNetwork(weights.settings, HeadSettings("lightcam", width=8), 3)
    variables = jax.device_get(merge_variables(weights.variables, initialize_head(network, 48, 0)))
    inputs = {"image": tiny.make_random_image(0, (1, 48, 48, 3))}
    features = jax.device_get(
        jax.jit(functools.partial(network.apply, method="get_features"))(variables, inputs)
    )
    hidden_kernel = variables["params"]["head"]["hidden"]["kernel"]
    classifier_kernel = variables["params"]["head"]["classifier"]["kernel"]
    is_active = features["map"] @ hidden_kernel > 0
    gradient = (is_active * classifier_kernel[:, 1:].sum(1)) @ hidden_kernel.T
    expected = np.abs(gradient).max(-1) * scipy.special.softmax(features["saliency"])
    actual = jax.jit(functools.partial(cues.compute_gradient_saliency, network))(variables, inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_cue_settings_error_names_the_invalid_key():
    with pytest.raises(UserError, match=r"cues\.background_quantile .* got 1\.5"):
        cues.CueSettings(background_quantile=1.5)
