import numpy as np
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

from webseg_jax.evaluation import metrics


@given(st.integers(0, 999).map(np.random.default_rng))
def test_compute_confusion_matrix_matches_scikit_learn(rng):
    ground_truth = rng.choice(np.uint8([0, 1, 2, 253, 255]), (9, 7))
    prediction = rng.choice(np.uint8([0, 1, 2, 253]), (9, 7))
    expected = sklearn.metrics.confusion_matrix(ground_truth.ravel(), prediction.ravel(), labels=range(254))
    np.testing.assert_array_equal(metrics.compute_confusion_matrix(ground_truth, prediction, 254), expected)


def test_compute_confusion_matrix_counts_every_chunk(monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK_PIXELS", 2)
    actual = metrics.compute_confusion_matrix(np.uint8([[0, 0, 1, 1, 1]]), np.uint8([[0, 1, 1, 1, 0]]), 2)
    assert actual.tolist() == [[1, 1], [1, 2]]


def test_compute_iou_returns_nan_for_absent_class():
    actual = metrics.compute_iou(np.array([[3, 1, 0], [2, 4, 0], [0, 0, 0]]))
    np.testing.assert_allclose(actual, [3 / 6, 4 / 7, np.nan])
