"""Lists the images that a run trained on or rejected, for any recipe."""

import dataclasses

from data_prep.datasets.dataset import Dataset, Record
from data_prep.storage import files
from webseg_jax.pipeline import review_decisions
from webseg_jax.pipeline.review_index import ReviewImage, ReviewIndex
from webseg_jax.pipeline.run_records import ACCEPTED_MASKS_STAGE, PREVIEW_STAGE, VALIDATION_STAGE
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings


def build_review_index(runner: PipelineRunner, model: Segmenter, engine: EngineSettings) -> ReviewIndex:
    """The last stage that trained on an image, or that rejected it, determines its entry.

    An image that a filter rejected stays rejected if the recipe trains on it with other labels, unless it is
    also one of the user's own images.
    """
    images: dict[str, ReviewImage] = {}
    masked_digests: set[str] = set()
    own_digests: set[str] = set()
    filtered_digests: set[str] = set()
    feature_size = 0

    def add_image(record: Record, is_restorable: bool = False) -> None:
        image_id = record.digest or files.hash_json(record.image.path, record.name)
        if record.rejection_reason == review_decisions.DROP_REASONS[review_decisions.DROPPED]:
            record = record.replace(rejection_reason="")  # The decision marks it, and can be undone.
        is_restorable |= record.rejection_reason in review_decisions.DROP_REASONS.values()
        record = record.replace(mask=None, mask_digest="", perceptual_hash="", caption=None)
        images[image_id] = ReviewImage(record, is_restorable, image_id in masked_digests)

    for name, stage_record in runner.records.items():
        stage = runner.pipeline.stages[name]
        for stream in stage.training_streams:
            for record in runner.get_value(stream).records:
                if record.digest in own_digests or record.digest not in filtered_digests:
                    add_image(record)
        if plan := stage.training_plan:
            feature_size = plan.config.input.size if plan.backbone.frozen else 0
        dataset = stage_record.result
        if not isinstance(dataset, Dataset) or name in (VALIDATION_STAGE, PREVIEW_STAGE):
            continue
        if stage.validates_training_images:
            own_digests.update(record.digest for record in dataset.records if not record.is_web_image)
        if stage.is_restorable:
            filtered_digests.update(record.digest for record in dataset.rejected_records)
            filtered_digests.difference_update(record.digest for record in dataset.records)
        if stage.validates_training_images and not name.startswith(ACCEPTED_MASKS_STAGE):
            masked_digests.update(record.digest for record in dataset.records if record.mask)
        for record in dataset.rejected_records:
            add_image(record, stage.is_restorable)
    return ReviewIndex(model.digest, model.classes, feature_size, dataclasses.asdict(engine), images)
