import numpy as np

from webseg_jax.stages.calibration import compute_logit_offsets


def test_compute_logit_offsets_raises_only_rare_foreground_classes():
    offsets = compute_logit_offsets(np.array([1.0, 11, 4, 1, 0]), balance=0.5)
    np.testing.assert_allclose(offsets, [0, 0, 0, np.log(2), 2], atol=1e-6)
