import types

import numpy as np

from webseg_jax.stages.feature_mapping import FeatureBatch
from webseg_jax.stages.self_training import SelfTrainingSettings, compute_refined_maps


def test_compute_refined_maps_scales_only_tagged_classes():
    # Three positions with orthogonal features, so that the affinity is the identity. Class 1 is tagged.
    probabilities = np.float32([[0.98, 0.01, 0.01], [0.6, 0.2, 0.2], [0.2, 0.01, 0.79]])
    network = types.SimpleNamespace(
        num_classes=3, apply=lambda *_: {"logits": np.log(probabilities)[None, None]}
    )
    inputs = {
        "features": {"map": np.eye(3, dtype=np.float32)[None, None]},
        "tag_indices": np.int32([[0, 1]]),
        "has_incomplete_tags": np.array([False]),
    }
    batch = FeatureBatch({"head": {}, "mean": 0, "inverse_std": 1}, inputs, temperature=0.01, dtype="float32")
    maps = compute_refined_maps(network, SelfTrainingSettings(trim_edges=False), batch)[0, 0]
    among_tags = np.array([1 / 99, 1 / 4, 1 / 21])
    np.testing.assert_allclose(maps[:, 1], (among_tags - 1 / 99) / (1 / 4 - 1 / 99), atol=1e-5)
    np.testing.assert_allclose(maps[:, 2], probabilities[:, 2], atol=1e-5)
