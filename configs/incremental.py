"""Liu et al. 2024: `incremental:TASK[,BACKBONE]`, for 15-5, 10-10, 15-1, 10-1, 10-2, 10-5 or coco-voc.

    webseg learn --config incremental:15-5 --data VOC2012@train_aug --source flickr --val VOC2012@val \\
        --workdir W --config.new.source=data

resnet101, the default, has the paper's settings. Its published all-class mIoU, overlapped, which is
not reproduced yet:

    new classes from     15-5   10-10   15-1   10-1
    data (as above)      73.3   65.7    65.1   52.0
    web                  71.7   65.3    67.4   54.4

Deviations: timm's ImageNet weights with plain ReLUs, not the in-place-ABN ones; ResNet-101 for coco-voc too,
not WideResNet-38; SmolVLM, not OpenFlamingo; bf16; the depth-weighted caption descriptor; replay tags from
the teacher on each crop; a whole-image mean in the head at test time. docs/incremental.md has each
choice that the paper leaves open.

dinov2 runs the same steps on frozen features, and resnet18 is a small fine-tuned run; both finish on a CPU.
Any other backbone gets the paper's settings.
"""

from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from data_prep.language.settings import CaptionSettings
from data_prep.language.similarity import CaptionFilterSettings
from webseg_jax.config import build_base_config, to_config_dict
from webseg_jax.objectives.wilson import WilsonSettings
from webseg_jax.settings import (
    BackboneSettings,
    HeadSettings,
    InferenceSettings,
    InputSettings,
    TrainSettings,
)
from webseg_jax.stages.discriminator import DiscriminatorSettings
from webseg_jax.stages.replay import ReplaySettings
from webseg_jax.stages.seeds import SeedSettings


def get_config(arguments: str = "15-5") -> ConfigDict:
    task, _, backbone = (part.strip() for part in arguments.partition(","))
    task = task.lower().replace("-to-", "-")
    if backbone == "dinov2":
        config = build_dinov2_config()
    elif backbone == "resnet18":
        config = build_resnet18_config()
    else:
        config = build_paper_config(task, backbone or "resnet101")
    config.task = task
    return config


def build_shared_config(backbone: BackboneSettings, inference: InferenceSettings) -> ConfigDict:
    """Returns the sections that are the same for every backbone."""
    config = build_base_config("incremental", backbone, inference)
    config.ground_truth_masks = "first"
    config.disjoint = False
    config.new = {
        "source": "auto",  # A second --data if there is one, and otherwise a --source if there is one.
        "discriminator": True,
        "caption_tags": True,
        "old_tags": False,
        "seeds": False,
    }
    config.seeds = to_config_dict(SeedSettings())
    config.captioner = to_config_dict(CaptionSettings())
    config.caption_filter = to_config_dict(CaptionFilterSettings())
    return config


def build_incremental_section(
    input_settings: InputSettings, train: TrainSettings, *, localizer: tuple[int, int], alpha: float = 0.5
) -> dict[str, Any]:
    """Returns the section of the steps after step 0. `localizer` is (width, kernel size)."""
    return {
        "input": to_config_dict(input_settings),
        "train": to_config_dict(replace(train, objective="wilson")),
        "localizer": localizer,
        "loss": to_config_dict(WilsonSettings(alpha=alpha)),
    }


def build_discriminator_section(
    train: TrainSettings, selection: DiscriminatorSettings, *, frozen: bool
) -> dict[str, Any]:
    """Both domains are recompressed and downscaled alike, so that JPEG artefacts do not identify them."""
    return {
        "backbone": {
            "name": "efficientnet-amplitude",
            "weights": "",
            "frozen": frozen,
            "norm": "frozen" if frozen else "sync",
        },
        "head": to_config_dict(HeadSettings("pooled")),
        "input": to_config_dict(
            InputSettings(size=256, views=((False, 1.0, 75), (True, 1.0, 75)), letterbox=True)
        ),
        "train": to_config_dict(replace(train, objective="classification", batch_size=32)),
        "selection": to_config_dict(selection),
    }


def build_paper_config(task: str, backbone_name: str) -> ConfigDict:
    is_coco = task == "coco-voc"
    epochs = 30.0 if is_coco else 40.0
    config = build_shared_config(
        BackboneSettings(backbone_name, frozen=False, stride=16, norm="sync"),
        InferenceSettings(size=512, keep_aspect=True),
    )
    config.eval_protocol = "wilson"
    config.crawl.per_class = 4000
    config.replay = to_config_dict(ReplaySettings())
    input_settings = InputSettings(size=448 if is_coco else 512, area=(0.5, 2.0))
    sgd = TrainSettings(steps=1, batch_size=24, optimizer="nesterov", weight_decay=1e-4, decay_all=True)
    config.first = {
        "head": to_config_dict(HeadSettings("deeplab3")),
        "input": to_config_dict(replace(input_settings, mask_scale=16)),
        "train": to_config_dict(replace(sgd, objective="sigmoid", epochs=30.0, learning_rate=0.01)),
    }
    later_train = replace(sgd, epochs=epochs, prelude=5 / epochs, learning_rate=1e-3, head_rate=10.0)
    config.later = build_incremental_section(
        input_settings, later_train, localizer=(256, 3), alpha=0.9 if is_coco else 0.5
    )
    config.discriminator = build_discriminator_section(
        TrainSettings(steps=3000, learning_rate=3e-4), DiscriminatorSettings(), frozen=False
    )
    return config


def build_cpu_config(backbone: BackboneSettings, inference: InferenceSettings) -> ConfigDict:
    config = build_shared_config(backbone, inference)
    config.replay = to_config_dict(ReplaySettings(candidates_per_image=4))
    train = TrainSettings(steps=300, optimizer="sgd", learning_rate=1e-3, weight_decay=1.5)
    config.discriminator = build_discriminator_section(
        train, DiscriminatorSettings(min_keep_fraction=0.7), frozen=True
    )
    return config


def build_dinov2_config() -> ConfigDict:
    config = build_cpu_config(BackboneSettings(), InferenceSettings(size=448))
    input_settings = InputSettings(size=336)
    adam = TrainSettings(steps=400)
    config.first = {
        "head": to_config_dict(HeadSettings("light")),
        "input": to_config_dict(replace(input_settings, mask_scale=2)),
        "train": to_config_dict(replace(adam, objective="sigmoid")),
    }
    config.later = build_incremental_section(
        input_settings, replace(adam, steps=200, prelude=0.25), localizer=(128, 1)
    )
    config.new.seeds = True
    config.replay.memory = 200
    return config


def build_resnet18_config() -> ConfigDict:
    config = build_cpu_config(
        BackboneSettings("resnet18", frozen=False, stride=16), InferenceSettings(size=288, keep_aspect=True)
    )
    input_settings = InputSettings(size=224, area=(0.4, 1.5))
    adam = TrainSettings(batch_size=12, learning_rate=1e-4, head_rate=20.0, warmup=0.05)
    config.first = {
        "head": to_config_dict(HeadSettings("deeplab3", width=128)),
        "input": to_config_dict(replace(input_settings, mask_scale=4)),
        "train": to_config_dict(replace(adam, objective="sigmoid", steps=300)),
    }
    later_train = replace(adam, steps=300, prelude=0.4, learning_rate=5e-5, head_rate=40.0)
    config.later = build_incremental_section(input_settings, later_train, localizer=(128, 3))
    return config
