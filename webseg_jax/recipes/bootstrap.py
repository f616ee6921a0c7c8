"""Shen et al. 2018, "Bootstrapping the Performance of Webly Supervised Semantic Segmentation", Figure 4."""

from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from data_prep.errors import UserError
from data_prep.grabcut import GrabCutSettings
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline, StageOutput, select_output
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes.common import train_and_evaluate, train_model, with_inference_section
from webseg_jax.recipes.ingestion import apply_restorations, load_training_datasets
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.cues import CueSettings, make_cues
from webseg_jax.stages.domain_transfer import (
    MaskFilterSettings,
    filter_by_masks,
    fuse_masks,
    refine_with_grabcut,
)
from webseg_jax.stages.pseudo_labels import predict_pseudo_masks


def add_bootstrap_stages(pipeline: Pipeline, config: ConfigDict, inputs: RunInputs) -> StageOutput[Segmenter]:
    target, web = load_training_datasets(pipeline, inputs)
    if target is None:
        raise UserError(
            "bootstrap starts from tagged images; add --data, or use --config fast for web images alone"
        )

    # The target domain filters the web images.
    initial_sec = _train_sec(pipeline, config, "initial", target)
    if web is None or not config.use.web:
        return initial_sec
    target_labeller = with_inference_section(initial_sec, config.pseudo_mask_inference.sec)
    if config.use.filter:
        masks = pipeline.add_stage("filter-masks", predict_pseudo_masks, web, target_labeller, tagged=False)
        settings = parse_settings(MaskFilterSettings, config.filter)
        web = apply_restorations(
            pipeline.add_stage("filter", filter_by_masks, masks, settings=settings), inputs
        )

    # The web domain learns object extents from its simple images. If none remain, Initial-SEC replaces it.
    with pipeline.only_if(web):
        web_labeller, web_training_set = _train_web_domain(pipeline, config, web)
    web_labeller = select_output(web, web_labeller, target_labeller)
    web_training_set = select_output(web, web_training_set, web)

    # Both domains label the target images, and the fused masks train the final network.
    target_masks = pipeline.add_stage(
        "target-masks", predict_pseudo_masks, target, target_labeller, tagged=True
    )
    web_masks = pipeline.add_stage(
        "transferred-masks", predict_pseudo_masks, target, web_labeller, tagged=True
    )
    fused = pipeline.add_stage(
        "fusion", fuse_masks, target_masks, web_masks, web_training_set, epsilon=config.epsilon
    )
    return train_and_evaluate(pipeline, "final-fcn", fused, config, config.final)


def _train_sec(
    pipeline: Pipeline, config: ConfigDict, domain: str, dataset: StageOutput[Dataset]
) -> StageOutput[Segmenter]:
    """Adds two classifiers, their localization cues, and the SEC network of `domain`."""
    sections = getattr(config, domain)
    foreground = train_model(pipeline, f"{domain}-foreground", dataset, config, sections.foreground)
    background = train_model(pipeline, f"{domain}-background", dataset, config, sections.background)
    cue_settings = parse_settings(CueSettings, sections.cues)
    cues = pipeline.add_stage(
        f"{domain}-cues", make_cues, dataset, foreground, background, settings=cue_settings
    )
    return train_and_evaluate(pipeline, f"{domain}-sec", cues, config, sections.sec)


def _train_web_domain(
    pipeline: Pipeline, config: ConfigDict, web: StageOutput[Dataset]
) -> tuple[StageOutput[Segmenter], StageOutput[Dataset]]:
    """Returns the web domain's last model, with its pseudo-mask inference settings, and its last dataset."""
    inference = config.pseudo_mask_inference
    web_sec = _train_sec(pipeline, config, "web", web)
    sec_labeller = with_inference_section(web_sec, inference.sec)
    if not config.use.web_fcn:
        return sec_labeller, web
    teacher = with_inference_section(web_sec, inference.web_sec)
    masks = pipeline.add_stage("web-masks", predict_pseudo_masks, web, teacher, tagged=False)
    if config.use.grabcut:
        masks = pipeline.add_stage(
            "grabcut", refine_with_grabcut, masks, settings=parse_settings(GrabCutSettings, config.grabcut)
        )
    with pipeline.only_if(masks):
        web_fcn = train_and_evaluate(pipeline, "web-fcn", masks, config, config.web.fcn)
    return select_output(masks, with_inference_section(web_fcn, inference.fcn), sec_labeller), masks
