import numpy as np
import pytest

from webseg_jax.stages import pseudo_labels


def test_compute_confidence_ignores_confident_background():
    scores = np.array([[[[0.99, 0.01], [0.4, 0.6], [0.2, 0.8]]], [[[1.0, 0.0]] * 3]])
    assert pseudo_labels.compute_confidence(scores) == pytest.approx([0.7, 0.75])
