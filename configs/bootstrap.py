"""Shen et al. 2018.

    webseg learn --config bootstrap:resnet50 --data VOC2012@train_aug --source folder:WEB \\
        --val VOC2012@val --workdir W

vgg16 and resnet50 have the paper's settings, for 58.8 and 63.0 mIoU on VOC 2012 val; those results
are not reproduced yet. dinov2 runs the same stages on frozen features, and resnet18 is a small
fine-tuned run; both finish on a CPU. docs/bootstrap.md has their scores, and every deviation.
"""

from dataclasses import replace
from typing import Any

from ml_collections import ConfigDict

from data_prep.errors import require_choice
from data_prep.grabcut import GrabCutSettings
from webseg_jax.config import build_base_config, to_config_dict
from webseg_jax.objectives.sec import SecSettings
from webseg_jax.objectives.segmentation import SegmentationSettings
from webseg_jax.settings import (
    BackboneSettings,
    HeadSettings,
    InferenceSettings,
    InputSettings,
    TrainSettings,
)
from webseg_jax.stages.cues import CUE_CELL_SIZE, CueSettings
from webseg_jax.stages.domain_transfer import MaskFilterSettings

SEC_CRF = {"crf": True, "crf_smooth": (3.0, 3.0), "crf_bilateral": (10.0, 80.0, 13.0)}
LOSS_SETTINGS = {"sec": SecSettings(), "segmentation": SegmentationSettings(tag_weight=0.25)}
# Sufficient for labels on a grid of 48 x 48 or less.
LOW_RESOLUTION_GRABCUT = GrabCutSettings(runs=3, iterations=2, side=240)
# For a crawl of hundreds of images per class, not thousands.
SMALL_CRAWL_FILTER = MaskFilterSettings(min_area_fraction=0.1)


def get_config(backbone: str = "resnet50") -> ConfigDict:
    require_choice("backbone of bootstrap", backbone, ("vgg16", "resnet50", "resnet18", "dinov2"))
    if backbone == "dinov2":
        return build_dinov2_config()
    if backbone == "resnet18":
        return build_resnet18_config()
    return build_paper_config(backbone)


def build_shared_config(
    backbone: BackboneSettings,
    *,
    sec_size: int,
    fcn_inference: InferenceSettings,
    inference: InferenceSettings,
) -> ConfigDict:
    """Returns every section except those of the networks."""
    config = build_base_config("bootstrap", backbone, inference)
    config.use = {"web": True, "filter": True, "web_fcn": True, "grabcut": True}
    config.filter = to_config_dict(MaskFilterSettings())
    config.grabcut = to_config_dict(GrabCutSettings())
    config.pseudo_mask_inference = {
        "sec": to_config_dict(InferenceSettings(size=sec_size)),
        "web_sec": to_config_dict(InferenceSettings(size=sec_size, **SEC_CRF)),
        "fcn": to_config_dict(fcn_inference),
    }
    config.epsilon = 100
    return config


def build_network_section(
    head: HeadSettings, input_settings: InputSettings, train: TrainSettings, **backbone_overrides: Any
) -> ConfigDict:
    """Returns the section of one network. `backbone_overrides` apply to the config's backbone."""
    if train.objective == "sec":
        input_settings = replace(input_settings, mask_scale=CUE_CELL_SIZE)
    loss_settings = LOSS_SETTINGS.get(train.objective)
    return ConfigDict(
        {
            "backbone": backbone_overrides,
            "head": to_config_dict(head),
            "input": to_config_dict(input_settings),
            "train": to_config_dict(train),
            "loss": to_config_dict(loss_settings) if loss_settings else {},
        }
    )


def build_paper_config(backbone_name: str) -> ConfigDict:
    multi_scale = InferenceSettings(size=432, keep_aspect=True, scales=(0.7, 1.0, 1.3))
    config = build_shared_config(
        BackboneSettings(backbone_name, frozen=False),
        sec_size=320,
        fcn_inference=multi_scale,
        inference=replace(multi_scale, crf=True),
    )
    resized_input = InputSettings(size=320)
    cropped_input = InputSettings(size=320, zoom=(0.7, 1.3))
    sgd = TrainSettings(optimizer="sgd", head_rate=10.0, bias_rate=2.0, weight_decay=5e-4)
    cue_train = replace(
        sgd, objective="classification", steps=8000, batch_size=15, learning_rate=1e-3, decay_every=2000
    )
    fcn_train = replace(sgd, batch_size=16, learning_rate=1.6e-3, decay_every=7000)
    large_fov_head = HeadSettings("largefov", width=512, dropout=0.5)
    if backbone_name == "vgg16":
        sec_head = HeadSettings("linear")
        final_head = HeadSettings("hidden", width=512, dropout=0.5)
        sec_backbone = {"fc_rates": (12,), "mean_pool": True}
        fcn_backbone = {"fc_rates": (4,)}
        final_backbone = {"fc_rates": (6, 12, 18, 24)}
    else:
        sec_head = final_head = large_fov_head
        sec_backbone = fcn_backbone = final_backbone = {}
    for domain, cue_batch_size, sec_learning_rate in ("initial", 15, 1e-3), ("web", 30, 1e-4):
        classifier_train = replace(cue_train, batch_size=cue_batch_size)
        sec_train = replace(cue_train, objective="sec", learning_rate=sec_learning_rate)
        config[domain] = {
            "foreground": build_network_section(
                HeadSettings("cam", width=1024, dropout=0.5), resized_input, classifier_train, dilate=False
            ),
            "background": build_network_section(
                HeadSettings("flat", width=1024, dropout=0.5), resized_input, classifier_train, stride=32
            ),
            "cues": to_config_dict(CueSettings()),
            "sec": build_network_section(sec_head, resized_input, sec_train, **sec_backbone),
        }
    config.web.sec.loss.expand = backbone_name != "vgg16"
    config.web.fcn = build_network_section(
        large_fov_head, cropped_input, replace(fcn_train, steps=19_000), **fcn_backbone
    )
    config.final = build_network_section(
        replace(final_head, global_width=1024),
        cropped_input,
        replace(fcn_train, steps=13_300),
        scene=True,
        **final_backbone,
    )
    return config


def build_dinov2_config() -> ConfigDict:
    config = build_shared_config(
        BackboneSettings(),
        sec_size=336,
        fcn_inference=InferenceSettings(size=336),
        inference=InferenceSettings(size=448, crf=True),
    )
    config.filter = to_config_dict(SMALL_CRAWL_FILTER)
    config.grabcut = to_config_dict(LOW_RESOLUTION_GRABCUT)
    input_settings = InputSettings(size=336)
    head = HeadSettings("light")
    adam = TrainSettings(steps=300, epochs=3.0)
    classifier_train = replace(adam, objective="classification")
    for domain, foreground_threshold in ("initial", 0.5), ("web", 0.65):
        config[domain] = {
            "foreground": build_network_section(HeadSettings("lightcam"), input_settings, classifier_train),
            "background": build_network_section(HeadSettings("lightcam"), input_settings, classifier_train),
            "cues": to_config_dict(
                CueSettings(foreground_threshold=foreground_threshold, background_quantile=0.3)
            ),
            "sec": build_network_section(head, input_settings, replace(adam, objective="sec")),
        }
    fcn_input = replace(input_settings, mask_scale=2)
    config.web.fcn = build_network_section(head, fcn_input, adam)
    config.final = build_network_section(replace(head, global_width=256), fcn_input, adam)
    return config


def build_resnet18_config() -> ConfigDict:
    inference = InferenceSettings(size=288, keep_aspect=True)
    config = build_shared_config(
        BackboneSettings("resnet18", frozen=False, stride=16),
        sec_size=224,
        fcn_inference=inference,
        inference=inference,
    )
    config.filter = to_config_dict(replace(SMALL_CRAWL_FILTER, per_class=30))
    config.grabcut = to_config_dict(LOW_RESOLUTION_GRABCUT)
    # This short Web-FCN under-segments, so it determines only extents of at least a sixth of an image.
    config.epsilon = 30_000
    resized_input = InputSettings(size=224)
    cropped_input = InputSettings(size=192, mask_scale=2, zoom=(0.7, 1.2), jitter=0.2)
    adam = TrainSettings(batch_size=12, learning_rate=1e-4, head_rate=20.0, warmup=0.1)
    head = HeadSettings("light", width=256, smoothing=0.0)
    classifier_head = HeadSettings("lightcam", width=512)
    for domain, steps in ("initial", 180), ("web", 70):
        classifier_train = replace(adam, objective="classification", steps=steps)
        config[domain] = {
            "foreground": build_network_section(
                classifier_head, resized_input, classifier_train, dilate=False
            ),
            "background": build_network_section(
                classifier_head, resized_input, replace(classifier_train, steps=steps // 2), stride=32
            ),
            "cues": to_config_dict(CueSettings(foreground_threshold=0.4, background_quantile=0.3)),
            "sec": build_network_section(head, resized_input, replace(adam, objective="sec", steps=steps)),
        }
    config.web.fcn = build_network_section(head, cropped_input, replace(adam, steps=160))
    config.final = build_network_section(
        replace(head, global_width=256), cropped_input, replace(adam, steps=360), scene=True
    )
    return config
