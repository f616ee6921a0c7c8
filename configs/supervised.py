"""DeepLab on ground-truth masks.

    webseg learn --config supervised:resnet50 --data VOC@train_aug --val VOC@val --workdir W

resnet50 and resnet101 follow the usual VOC schedule for DeepLabv3, and have not been run to the end.
resnet18 is sized to finish well within 20 minutes on two CPU cores. dinov2 trains a light head on
frozen features. Scores, times and hardware are in docs/results.md.
"""

from ml_collections import ConfigDict

from data_prep.errors import require_choice
from webseg_jax.config import build_base_config, to_config_dict
from webseg_jax.settings import (
    BackboneSettings,
    HeadSettings,
    InferenceSettings,
    InputSettings,
    TrainSettings,
)


def get_config(backbone: str = "resnet50") -> ConfigDict:
    require_choice("backbone of supervised", backbone, ("resnet18", "resnet50", "resnet101", "dinov2"))
    if backbone == "dinov2":
        config = build_base_config("supervised", BackboneSettings(), InferenceSettings(size=448))
        config.head = to_config_dict(HeadSettings("light"))
        config.input = to_config_dict(
            InputSettings(size=336, mask_scale=2, views=((False, 1.0, 0), (True, 1.4, 0)))
        )
        config.train = to_config_dict(TrainSettings(steps=400, epochs=5.0))
    elif backbone == "resnet18":
        backbone_settings = BackboneSettings(backbone, frozen=False, stride=16)
        config = build_base_config(
            "supervised", backbone_settings, InferenceSettings(size=352, keep_aspect=True)
        )
        config.head = to_config_dict(HeadSettings("aspp", width=128, dropout=0.1))
        config.input = to_config_dict(InputSettings(size=256, mask_scale=4, zoom=(0.6, 1.4), jitter=0.3))
        config.train = to_config_dict(
            TrainSettings(steps=500, batch_size=8, learning_rate=2e-4, head_rate=10.0, warmup=0.05)
        )
    else:
        backbone_settings = BackboneSettings(backbone, frozen=False, stride=8)
        config = build_base_config(
            "supervised", backbone_settings, InferenceSettings(size=432, keep_aspect=True)
        )
        config.head = to_config_dict(HeadSettings("aspp", width=256, dropout=0.1))
        config.input = to_config_dict(InputSettings(size=512, mask_scale=8, zoom=(0.32, 1.28), jitter=0.3))
        config.train = to_config_dict(
            TrainSettings(
                steps=20_000, optimizer="sgd", learning_rate=1e-3, head_rate=10.0, weight_decay=5e-4
            )
        )
    config.ground_truth_masks = "all"
    return config
