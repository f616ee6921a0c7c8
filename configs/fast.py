"""The default: a light head on frozen DINOv2, from web images, photos with or without tags, and masks.

    webseg learn --source folder:WEB --data TAGGED --workdir W [--config fast:base]

`fast:resnet18`, `fast:base,resnet50` and so on then distil the result into that `supervised` DeepLab.
Scores, times and hardware are in docs/results.md.
"""

from ml_collections import ConfigDict

from data_prep.errors import require_choice
from data_prep.language.settings import CaptionSettings
from data_prep.language.similarity import CaptionFilterSettings
from webseg_jax.config import build_base_config, load_config, to_config_dict
from webseg_jax.settings import (
    BackboneSettings,
    HeadSettings,
    InferenceSettings,
    InputSettings,
    TrainSettings,
)
from webseg_jax.stages.calibration import CalibrationSettings
from webseg_jax.stages.class_detection import TagPredictionSettings
from webseg_jax.stages.knn_filter import KnnFilterSettings
from webseg_jax.stages.replay import ReplaySettings
from webseg_jax.stages.seeds import SeedSettings
from webseg_jax.stages.self_training import SelfTrainingSettings
from webseg_jax.stages.text_prior import PriorSettings

_SIZES = ("small", "base", "large")


def get_config(arguments: str = "small") -> ConfigDict:
    options = [option.strip() for option in arguments.split(",")]
    for option in options:
        require_choice("argument of fast", option, (*_SIZES, "resnet18", "resnet50", "resnet101"))
    size = next((option for option in options if option in _SIZES), "small")
    config = build_base_config(
        "fast", BackboneSettings(f"dinov2-{size}-registers"), InferenceSettings(size=448, crf=True)
    )
    config.prior = to_config_dict(PriorSettings())
    config.filter = to_config_dict(KnnFilterSettings())
    config.seeds = to_config_dict(SeedSettings())
    # Seeds come from the small model, whose patch features are more local than a larger model's.
    config.guide = {"backbone": {"name": "dinov2-small-registers", "weights": ""} if size != "small" else {}}
    config.head = to_config_dict(HeadSettings("light"))
    # Few positions of many images give less noisy batch statistics and gradients than the reverse.
    config.input = to_config_dict(InputSettings(size=336, position_stride=4))
    config.train = to_config_dict(TrainSettings(steps=300, epochs=3.0, batch_size=96, weight_decay=0.5))
    config.self_training = to_config_dict(SelfTrainingSettings())
    config.calibration = to_config_dict(CalibrationSettings())
    # With fewer classes than the threshold, the run adds negative images, regions and synthetic features.
    config.strangers = {"class_count_threshold": 8, "projection_scale": 0.75, "image_count": 120}
    config.guess = to_config_dict(TagPredictionSettings())
    for student in (option for option in options if option.startswith("resnet")):
        deeplab = load_config(f"supervised:{student}")
        config.student = {key: deeplab[key] for key in ("backbone", "head", "input", "train", "inference")}

    # For `webseg extend`: the same stages label the new and replayed images, and the classifier is extended.
    config.replay = to_config_dict(ReplaySettings(memory=240, candidates_per_image=1))
    config.caption_filter = to_config_dict(CaptionFilterSettings(threshold=0.0))
    config.captioner = to_config_dict(CaptionSettings())
    extension_train = TrainSettings(
        objective="graft", steps=300, epochs=3.0, learning_rate=1e-2, weight_decay=0.0
    )
    config.graft = {
        "input": to_config_dict(InputSettings(size=336, position_stride=2)),
        "train": to_config_dict(extension_train),
    }
    return config
