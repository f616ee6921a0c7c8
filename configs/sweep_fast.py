"""Six settings of the default recipe's head.

    webseg sweep --config sweep_fast --data TAGGED --val VOC@val --workdir W

The CRF is off, as it would take longer than the training.
"""

from ml_collections import ConfigDict

from webseg_jax.config import SweepAxes, load_config


def get_config() -> ConfigDict:
    return load_config("fast", {"inference.crf": False})


def get_sweep() -> SweepAxes:
    return {"train.learning_rate": [1e-3, 3e-3, 1e-2], "head.width": [64, 256], "seed": [0]}
