"""The protocols of incremental learning: the classes and the images of each step."""

import dataclasses
import itertools
import re

from ml_collections import ConfigDict

from data_prep.datasets.class_names import match_classes
from data_prep.datasets.dataset import Dataset
from data_prep.errors import UserError, require, require_choice
from data_prep.importers import voc
from webseg_jax.pipeline.graph import Pipeline, StageOutput
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes import ingestion

COCO_TO_VOC = "coco-voc"


def split_classes_into_tasks(task: str, classes: tuple[str, ...]) -> list[list[str]]:
    """Returns the foreground classes of each step.

    `a-b` has the first a classes, and then b per step. `coco-voc` has VOC's classes in the second step.
    `joint`, the upper bound, has all classes in one step.
    """
    names = list(classes[1:])
    if task == "joint":
        return [names]
    if task == COCO_TO_VOC:
        voc_classes = list(itertools.compress(classes, match_classes(classes, voc.CLASSES)))
        tasks = [[name for name in names if name not in voc_classes], voc_classes]
    elif match := re.fullmatch(r"([1-9]\d*)-([1-9]\d*)", task):
        first_count, step_count = map(int, match.groups())
        starts = range(first_count, len(names), step_count)
        tasks = [names[:first_count], *(names[start : start + step_count] for start in starts)]
    else:
        raise UserError(f"unknown task {task!r}; give one like 15-5 or 10-1, {COCO_TO_VOC} or joint")
    require(
        len(tasks) > 1 and all(tasks), f"{task} does not fit the {len(names)} classes given; change the task"
    )
    return tasks


@dataclasses.dataclass(frozen=True)
class IncrementalProtocol:
    tasks: list[list[str]]
    disjoint: bool  # Whether a step excludes the images that show a class of a later step.
    from_web: bool  # Whether the images of the new classes come from the sources.
    uses_discriminator: bool  # If so, web images of step 0's classes are needed too.

    @classmethod
    def from_config(cls, config: ConfigDict, inputs: RunInputs) -> "IncrementalProtocol":
        source = config.new.source
        require_choice("new.source", source, ("auto", "data", "web"))
        has_tagged_data = len(inputs.datasets) > (0 if inputs.base_model else 1)
        from_web = source == "web" or (source == "auto" and not has_tagged_data and bool(inputs.source_specs))
        require(
            bool(inputs.source_specs if from_web else inputs.datasets),
            f"new.source is {source}; add --source or --data",
        )
        if inputs.base_model:
            tasks = [list(inputs.base_model.classes[1:]), list(inputs.queries)]
        else:
            tasks = split_classes_into_tasks(config.task, inputs.classes)
        return cls(
            tasks,
            disjoint=config.disjoint or config.task == COCO_TO_VOC,
            from_web=from_web,
            uses_discriminator=config.new.discriminator and not inputs.base_model,
        )

    def load_datasets(
        self, pipeline: Pipeline, inputs: RunInputs
    ) -> tuple[StageOutput[Dataset] | None, StageOutput[Dataset]]:
        """Returns the dataset with masks for step 0, or None for `extend`, and that of the later steps.

        The later steps use the web, or the other --data arguments, or else the tags of the first --data.
        """
        indices = range(len(inputs.datasets))
        masked_count = 0 if inputs.base_model else 1
        masked_dataset = ingestion.load_target_dataset(
            pipeline, "data", inputs, indices[:masked_count], keep_masks=True
        )
        new_classes = list(itertools.chain(*self.tasks[1:]))
        tagged_dataset: StageOutput[Dataset] | None
        if self.from_web:
            searched_classes = [*(self.tasks[0] if self.uses_discriminator else ()), *new_classes]
            tagged_dataset = ingestion.load_web_dataset(
                pipeline, "web", inputs, inputs.get_queries(searched_classes)
            )
        elif indices[masked_count:]:
            tagged_dataset = ingestion.load_target_dataset(
                pipeline, "new-class-data", inputs, indices[masked_count:], keep_masks=False
            )
        else:
            tagged_dataset = masked_dataset
        assert tagged_dataset is not None
        pipeline.add_check(ingestion.check_class_coverage, tagged_dataset, new_classes)
        if masked_dataset is not None:
            first_images = masked_dataset.map(self.select_step_images, 0)
            pipeline.add_check(ingestion.check_class_coverage, first_images, self.tasks[0])
        return masked_dataset, tagged_dataset

    def select_step_images(self, dataset: Dataset, step: int) -> Dataset:
        later_classes = list(itertools.chain(*self.tasks[step + 1 :])) if self.disjoint else []
        return dataset.filter_by_tags(self.tasks[step], without=later_classes)
