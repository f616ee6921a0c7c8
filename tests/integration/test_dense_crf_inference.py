"""The full-size CRF. Each combination of settings, bucket and class count compiles for a few seconds."""

import dataclasses
import logging

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import webseg_jax
from data_prep.execution.parallel import thread_map
from tests.support.crf_inputs import SEC_SETTINGS, compute_total_variation, make_crf_input
from tests.support.crf_oracle import compute_dense_crf_reference
from webseg_jax.inference import dense_crf as dense_crf_module
from webseg_jax.ops import crf
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.settings import CrfSettings

SHAPE = (40, 56)
BUCKET_SHAPE = (48, 64)


def refine_logits(image, logits, crf_settings):
    return webseg_jax.dense_crf(image, softmax(logits, -1), **dataclasses.asdict(crf_settings))


def run_padded_batch(inputs, platform, padding_seed):
    """Returns the marginals of each (image, logits) in `inputs`, from one batch with random padding."""
    rng = np.random.default_rng(padding_seed)
    images = rng.integers(0, 256, (len(inputs), *BUCKET_SHAPE, 3), np.uint8)
    log_odds = rng.normal(0, 5, (len(inputs), 4, *BUCKET_SHAPE)).astype(np.float32)
    shapes = np.int32([image.shape[:2] for image, _ in inputs])
    for index, ((image, logits), (height, width)) in enumerate(zip(inputs, shapes, strict=True)):
        images[index, :height, :width] = image
        log_odds[index, :, :height, :width] = np.moveaxis(logits[..., 1:] - logits[..., :1], -1, 0)
    with override_target_platform(platform):
        refined = jax.jit(crf.run_mean_field, static_argnums=3)(images, log_odds, shapes, SEC_SETTINGS)
    marginals = softmax(np.insert(np.moveaxis(np.asarray(refined), 1, -1), 0, 0, axis=-1), -1)
    return [padded[:height, :width] for padded, (height, width) in zip(marginals, shapes, strict=True)]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_run_mean_field_approximates_reference(platform):
    inputs = [make_crf_input(1, SHAPE), make_crf_input(2, (31, 64))]
    for (image, logits), actual in zip(
        inputs, run_padded_batch(inputs, platform, padding_seed=0), strict=True
    ):
        expected = compute_dense_crf_reference(image, logits, SEC_SETTINGS)
        assert (
            compute_total_variation(actual, expected)
            < 0.02
            < compute_total_variation(softmax(logits, -1), expected)
        )


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_run_mean_field_is_independent_of_batch_and_padding(platform):
    crf_input = make_crf_input(1, SHAPE)
    first, _ = run_padded_batch([crf_input, make_crf_input(2, (31, 64))], platform, padding_seed=0)
    _, second = run_padded_batch([make_crf_input(3, BUCKET_SHAPE), crf_input], platform, padding_seed=1)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("crf_settings", "class_count", "max_distance"),
    [
        (SEC_SETTINGS, 5, 0.02),
        (CrfSettings(weight=0), 21, 0.002),
        # Messages of this size overflow exp unless each iteration subtracts its own maximum.
        (CrfSettings(smooth_weight=200, weight=0, iterations=1), 5, 0.01),
    ],
)
def test_dense_crf_approximates_reference(crf_settings, class_count, max_distance):
    image, logits = make_crf_input(1, SHAPE, class_count)
    logits[0, :class_count] = 5 * np.eye(class_count)  # Every class is likely somewhere, so none is pruned.
    actual = refine_logits(image, logits, crf_settings)
    assert (
        compute_total_variation(actual, compute_dense_crf_reference(image, logits, crf_settings))
        < max_distance
    )
    assert actual.dtype == np.float32
    assert actual.flags.writeable


def test_dense_crf_approximates_reference_when_vertices_exceed_capacity():
    """Uniform noise has more than two vertices per pixel at sigma_rgb=3."""
    _, logits = make_crf_input(1, BUCKET_SHAPE)
    image = np.random.default_rng(0).integers(0, 256, (*BUCKET_SHAPE, 3), np.uint8)
    crf_settings = CrfSettings(iterations=1)
    expected = compute_dense_crf_reference(image, logits, crf_settings)
    assert compute_total_variation(refine_logits(image, logits, crf_settings), expected) < 0.01


def test_dense_crf_gives_zero_probability_to_pruned_classes():
    image, logits = make_crf_input(1, SHAPE)
    class_indices = [7, 2, 11, 4, 20]
    all_logits = np.full((*SHAPE, 21), -30, np.float32)
    all_logits[..., class_indices] = logits
    actual = refine_logits(image, all_logits, SEC_SETTINGS)
    np.testing.assert_allclose(
        actual[..., class_indices], refine_logits(image, logits, SEC_SETTINGS), atol=2e-3
    )
    assert not np.delete(actual, class_indices, -1).any()


@settings(max_examples=8)
@given(st.lists(st.floats(-2, 2), min_size=5, max_size=5))
def test_dense_crf_includes_self_term_for_single_pixel(values):
    logits = np.float32(values)
    actual = refine_logits(np.uint8([[[9, 120, 200]]]), logits[None, None], CrfSettings(iterations=1))
    np.testing.assert_allclose(actual[0, 0], softmax(logits + 7 * softmax(logits)), atol=1e-5)


def test_dense_crf_downscales_image_above_size_limit(monkeypatch):
    image, logits = make_crf_input(2, (150, 230))
    expected = refine_logits(image, logits, CrfSettings()).argmax(-1)
    monkeypatch.setattr(dense_crf_module, "_MAX_ELEMENT_COUNT", 100_000)
    actual = refine_logits(image, logits, CrfSettings())
    assert (actual.argmax(-1) == expected).mean() > (logits.argmax(-1) == expected).mean() + 0.01
    np.testing.assert_allclose(actual.sum(-1), 1, rtol=1e-5)


def test_dense_crf_compiles_once_per_bucket(caplog):
    refine_logits(*make_crf_input(0, SHAPE), SEC_SETTINGS)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for shape in [(33, 47), (64, 41), BUCKET_SHAPE]:
            assert refine_logits(*make_crf_input(0, shape), SEC_SETTINGS).shape == (*shape, 5)
    assert not [record for record in caplog.records if record.getMessage().startswith("Compiling")]


def test_dense_crf_is_thread_safe():
    inputs = [make_crf_input(seed, SHAPE) for seed in range(4)]
    expected = [refine_logits(*crf_input, SEC_SETTINGS) for crf_input in inputs]
    actual = list(thread_map(lambda crf_input: refine_logits(*crf_input, SEC_SETTINGS), inputs, 4))
    np.testing.assert_array_equal(actual, expected)
