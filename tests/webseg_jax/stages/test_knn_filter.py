import numpy as np
import pytest

from webseg_jax.stages import knn_filter


@pytest.mark.parametrize("class_count", [1, 2, 5])
def test_get_rejection_reasons_rejects_exactly_the_wrong_results(class_count):
    rng = np.random.default_rng(0)
    query_indices = np.repeat(np.arange(class_count), 50)
    is_wrong = np.arange(len(query_indices)) % 5 == 0
    content_indices = np.where(is_wrong, rng.integers(10, 200, len(query_indices)), query_indices)
    vectors = np.eye(256)[content_indices] + rng.normal(0, 0.03, (len(query_indices), 256))
    queries = np.eye(class_count, dtype=bool)[query_indices]
    reasons = knn_filter.get_rejection_reasons(
        vectors, queries, np.full(queries.shape, np.nan), knn_filter.KnnFilterSettings()
    )
    assert list(map(bool, reasons)) == is_wrong.tolist()


def test_get_rejection_reasons_keeps_minority_that_prior_or_neighbours_confirm():
    rng = np.random.default_rng(0)
    queries = np.repeat(np.eye(2, dtype=bool), 50, 0)
    content_indices = np.repeat([0, 1], 50)
    content_indices[:2] = 1  # Both resemble the other class, but only image 1 is wrong.
    vectors = np.eye(64)[content_indices] + rng.normal(0, 0.03, (100, 64))
    peaks = 0.9 * queries
    peaks[[1, 2], 0] = 0.02  # The prior misses image 2, which is typical.
    reasons = knn_filter.get_rejection_reasons(vectors, queries, peaks, knn_filter.KnnFilterSettings())
    assert {index: reason for index, reason in enumerate(reasons) if reason} == {
        1: "the image-text model gives its class at most 2%"
    }
