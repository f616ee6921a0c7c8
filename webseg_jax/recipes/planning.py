"""The stages of a config without any data, for `bench` and for cross-compilation."""

from ml_collections import ConfigDict

from data_prep.crawl.sources import get_default_sources
from data_prep.datasets.dataset import Dataset
from data_prep.importers import voc
from webseg_jax.fingerprint import compute_fingerprint
from webseg_jax.pipeline.graph import Pipeline, TrainingPlan
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes.incremental_protocol import COCO_TO_VOC
from webseg_jax.recipes.table import build_pipeline


def build_planning_pipeline(config: ConfigDict) -> Pipeline:
    """Returns the graph of a run on VOC's classes, with --data, --val and the default sources.

    No file is read and no source is opened.
    """
    class_names = list(voc.CLASSES[1:])
    if config.get("task") == COCO_TO_VOC:
        class_names.append("other")  # The first step needs a class that VOC lacks.
    inputs = RunInputs(
        queries={name: (name,) for name in class_names},
        datasets=[Dataset(voc.CLASSES, ())],
        source_specs=get_default_sources(),
        validation_dataset=Dataset(voc.CLASSES, ()),
        ground_truth_masks=config.ground_truth_masks,
    )
    return build_pipeline(config, inputs)


def list_training_plans(config: ConfigDict) -> dict[str, TrainingPlan]:
    """Returns each distinct training plan of a config, by the name of the first stage that has it."""
    plans: dict[str, tuple[str, TrainingPlan]] = {}
    for stage in build_planning_pipeline(config).stages.values():
        if stage.training_plan:
            plans.setdefault(compute_fingerprint(stage.training_plan), (stage.name, stage.training_plan))
    return dict(plans.values())
