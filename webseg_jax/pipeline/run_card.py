"""Describes a run in its model's card: data sources, licences and scores. No path or URL is included."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from data_prep import __version__
from data_prep.crawl import licences
from data_prep.crawl.sources.base import SearchHit
from data_prep.crawl.sources.directory import DirectorySource, read_crawl_hits
from data_prep.datasets.dataset import Record
from data_prep.errors import UserError, wrap_parse_errors
from data_prep.storage.model_card import escape_markdown, format_table, render_card
from webseg_jax.models import backbones, image_text
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.segmenter import Segmenter

_NOT_RECORDED = "not recorded"
_REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
# The licence that the hub's page of each default repository states.
_LICENCES_BY_REPOSITORY = {
    "facebook/dinov2-small": "Apache-2.0",
    "facebook/dinov2-base": "Apache-2.0",
    "facebook/dinov2-with-registers-small": "Apache-2.0",
    "facebook/dinov2-with-registers-base": "Apache-2.0",
    "timm/resnet18.a1_in1k": "Apache-2.0",
    "timm/resnet50.a1_in1k": "Apache-2.0",
    "timm/resnet101.a1_in1k": "Apache-2.0",
    "timm/efficientnet_b0.ra_in1k": "Apache-2.0",
    "timm/vgg16.tv_in1k": "BSD-3-Clause",
    image_text.DEFAULT_WEIGHTS: "MIT",
}
_PUBLIC_DOMAIN_NAMES = {"cc0": "CC0", "pdm": "Public Domain Mark"}


def attach_card(model: Segmenter, config: ConfigDict, inputs: RunInputs, runner: PipelineRunner) -> Segmenter:
    """Returns `model` with the card of the run that `runner` has finished. Its digest does not change."""
    backbone_weights = "" if inputs.base_model else _get_backbone_weights(model, runner)
    weight_rows = [(f"Backbone ({model.backbone.name})", *_describe_weights(backbone_weights))]
    if inputs.has_prior:
        prior_weights = config.prior.weights or image_text.DEFAULT_WEIGHTS
        weight_rows.append(("Image-text prior, used in training only", *_describe_weights(prior_weights)))
    sections = [
        *_describe_scores(runner),
        "## Training data",
        f"webseg {__version__} ran the recipe {escape_markdown(config.recipe)} on these images.",
        format_table(("Source", "Licence", "Images"), _count_training_images(inputs, runner)),
    ]
    if inputs.base_model:
        sections.append(
            f"It extends the model with the digest {escape_markdown(inputs.base_model.digest)}, which has "
            f"the mask values up to {len(inputs.base_model.classes) - 1}. The data, weights and licences in "
            "the card of that model apply to this one too."
        )
    sections += ["## Pretrained weights", format_table(("Use", "Weights", "Licence"), weight_rows)]
    base_repository = backbone_weights if _is_repository(backbone_weights) else ""
    return dataclasses.replace(model, card=render_card(model.classes, sections, base_repository))


def _get_backbone_weights(model: Segmenter, runner: PipelineRunner) -> str:
    """Returns the `backbone.weights` that the model's training started from, or "" if it is unknown."""
    plans = (runner.pipeline.stages[name].training_plan for name in reversed(runner.records))
    for plan in filter(None, plans):
        if plan.backbone.name == model.backbone.name and not plan.extends_model:
            return plan.backbone.weights or backbones.build_backbone(plan.backbone).default_weights
    return ""


def _is_repository(weights: str) -> bool:
    return bool(_REPOSITORY_PATTERN.fullmatch(weights)) and not os.path.exists(weights)


def _describe_weights(weights: str) -> tuple[str, str]:
    """Returns the name and the licence of a `weights` setting."""
    if _is_repository(weights):
        return weights, _LICENCES_BY_REPOSITORY.get(weights, "see its repository")
    if weights == "random":
        return "random initialization", "none"
    return "a local file" if weights else "those of the extended model", _NOT_RECORDED


def _describe_scores(runner: PipelineRunner) -> Iterator[str]:
    yield "## Scores"
    scores: dict[str, Any] = next((r.score for r in reversed(runner.records.values()) if r.score), {})
    if not scores:
        yield "The model was not scored, because the run had no validation data."
        return
    protocol = scores["protocol"]
    settings = ", ".join(f"{key}={protocol[key]}" for key in ("size", "scales", "flip", "tile", "crf"))
    conditions = f"on {scores['images']} validation images ({protocol['scored']}; {settings})."
    if "miou" in scores:
        yield f"The mean IoU is {scores['miou']:.1f}% {conditions}"
        yield format_table(
            ("Class", "IoU (%)"), ((name, f"{iou:.1f}") for name, iou in scores["iou"].items())
        )
    else:
        yield f"The mean F1 score of class presence is {scores['f1']:.1f}% {conditions}"
        rows = (
            (
                name,
                *("undefined" if row[key] is None else f"{row[key]:.1f}" for key in ("precision", "recall")),
            )
            for name, row in scores["presence"].items()
        )
        yield format_table(("Class", "Precision (%)", "Recall (%)"), rows)


def _count_training_images(inputs: RunInputs, runner: PipelineRunner) -> list[tuple[str, str, int]]:
    """Returns (source, licence, image count) for the distinct images that any stage has trained on."""
    local_datasets = [
        *zip(inputs.data_specs, inputs.datasets, strict=True),
        *((source.root, source.build_dataset(inputs.queries)) for source in inputs.directory_sources),
    ]
    mask_paths = (record.image.path for dataset in inputs.mask_datasets for record in dataset.records)
    source_by_path = dict.fromkeys(mask_paths, "Local data with masks")
    for spec, dataset in local_datasets:
        source = f"Local data: {os.path.basename(os.path.abspath(spec))}"
        source_by_path |= dict.fromkeys((record.image.path for record in dataset.records), source)
    read_hits = functools.cache(_read_hits)

    def describe_record(record: Record) -> tuple[str, str]:
        class_directory, base_name = os.path.split(record.image.path)
        hit = read_hits(os.path.dirname(class_directory)).get(base_name)
        licence = _format_licence(hit.licence if hit else "")
        if hit and hit.source != DirectorySource.name:
            return f"Web search: {hit.source}", licence
        return source_by_path.get(record.image.path, "Other local images"), licence

    records_by_digest = {
        record.digest: record
        for name in runner.records
        for stream in runner.pipeline.stages[name].training_streams
        for record in runner.get_value(stream).records
    }
    counts = collections.Counter(map(describe_record, records_by_digest.values()))
    return sorted((*key, count) for key, count in counts.items())


def _read_hits(directory: str) -> dict[str, SearchHit]:
    """`directory` may lie outside the inputs, so an unreadable manifest there must not fail the run."""
    try:
        with wrap_parse_errors("not the manifest of a crawl"):
            return read_crawl_hits(epath.Path(directory))
    except (UserError, OSError):
        return {}


def _format_licence(code: str) -> str:
    if code in licences.CODES:
        return _PUBLIC_DOMAIN_NAMES.get(code, f"CC {code.upper()}")
    return code or _NOT_RECORDED
