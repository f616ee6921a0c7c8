import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from webseg_jax.stages import class_detection


@settings(max_examples=6, derandomize=True, deadline=None)
@given(area_fraction=st.floats(0, 1))
def test_compute_map_peaks_returns_largest_value_with_enough_area(area_fraction):
    maps = np.random.default_rng(0).random((2, 3, 4, 2), np.float32)
    peaks = np.asarray(class_detection.compute_map_peaks(maps, area_fraction))
    assert ((maps >= peaks[:, None, None]).sum((1, 2)) == max(math.ceil(12 * area_fraction), 1)).all()


def test_summarize_prior_recognizes_only_classes_that_agree_with_tags():
    is_first_half = np.arange(8) < 4
    # Background; found where tagged; never found; found everywhere; without tags.
    tags = np.c_[np.ones(8, bool), is_first_half, is_first_half, is_first_half, np.zeros(8, bool)]
    peaks = np.c_[np.ones(8), is_first_half, np.zeros(8), np.ones(8), is_first_half]
    saliency = np.tile(np.arange(8.0)[:, None], 5)
    evidence = class_detection.summarize_prior(np.stack([peaks, saliency], 1), tags, np.ones(8, bool))
    assert evidence.is_recognized.tolist() == [False, True, False, False, True]
    assert evidence.saliency[1] == 1.5


def test_compute_tag_log_odds_ignores_activation_of_recognized_class_without_negatives():
    tags = np.bool_([[1, 1], [1, 1], [0, 0], [0, 0], [0, 0]])
    activation_peaks = np.float32([[5, 5], [5, 5], [1, 1], [1, 1], [5, 5]])  # The last image is a look-alike.
    evidence = class_detection.PriorEvidence(np.where(tags, 0.9, 0.1), np.array([True, False]), np.zeros(2))
    statistics = np.stack([activation_peaks, np.zeros((5, 2))], 1)
    log_odds = class_detection.compute_tag_log_odds(evidence, statistics, tags, tags, scarcity=1.0)
    np.testing.assert_allclose(log_odds[:, 0], np.log([9, 9, 1 / 9, 1 / 9, 1 / 9]))
    assert (log_odds[:, 1] > 0).tolist() == [True, True, False, False, True]


def test_compute_map_overlaps_averages_each_map_over_peak_of_tagged_class():
    maps = np.float32([[1, 1, 0.9, 0], [1, 0.9, 0.7, 0.2], [1, 0.1, 1, 1]])[None, None].repeat(2, 0)
    overlaps = class_detection.compute_map_overlaps(maps, np.bool_([[1, 1, 0, 0], [1, 0, 0, 0]]))
    np.testing.assert_allclose(overlaps, [[1, 0.95, 0.8, 0.1], [0, 0, 0, 0]], atol=1e-6)


def compute_equal_evidence_log_odds(tags, given_tags, overlap):
    """All images have the same peaks, so only frequency and overlap distinguish the classes."""
    class_count = tags.shape[1]
    evidence = class_detection.PriorEvidence(np.full(tags.shape, 0.5), np.ones(class_count, bool), None)
    statistics = np.stack([np.zeros(tags.shape), np.full(tags.shape, overlap)], 1)
    return class_detection.compute_tag_log_odds(evidence, statistics, tags, given_tags, scarcity=0.0)


def test_compute_tag_log_odds_favours_only_class_that_accompanies_other_classes():
    given_tags = np.eye(9, dtype=bool)[1:].repeat(5, 0)
    tags = given_tags.copy()
    tags[::2, 1] = True
    balanced = compute_equal_evidence_log_odds(given_tags, given_tags, overlap=0)
    gains = compute_equal_evidence_log_odds(tags, given_tags, overlap=0) - balanced
    assert (gains[:, 1] > 2).all()
    assert not gains[:, 2:].any()
    # The map of any other class that covers the tagged object is taken for that object.
    overlapping = compute_equal_evidence_log_odds(tags, given_tags, overlap=0.9)
    assert np.isfinite(overlapping[-1]).tolist() == [index == 1 for index in range(9)]
