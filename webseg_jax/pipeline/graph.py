"""The stage graph. A recipe builds it without running anything; `pipeline.runner` executes it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

from etils import epath

from data_prep.datasets.dataset import Dataset
from data_prep.errors import UserError, format_suggestion, require
from webseg_jax.models import backbones, pretrained
from webseg_jax.pipeline.review_decisions import Decisions
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import BackboneSettings, HeadSettings
from webseg_jax.stages import training
from webseg_jax.stages.context import StageContext
from webseg_jax.stages.evaluation import evaluate_stage_model
from webseg_jax.stages.training import TrainingConfig

T = TypeVar("T")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class StageOutput(Generic[T_co]):
    """A node of the graph: a value of type `T_co` that the runner computes later."""

    def map(
        self, function: Callable[Concatenate[T_co, ...], R], *args: Any, **kwargs: Any
    ) -> "StageOutput[R]":
        """Returns the uncached node `function(self, *args, **kwargs)`."""
        return apply_function(function, self, *args, **kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError("a StageOutput has no value yet; use `is None`, Pipeline.only_if or select_output")


# Wherever the graph accepts a node, it also accepts a plain value.
StageInput: TypeAlias = T | StageOutput[T]


class TrainingPlan(NamedTuple):
    """The part of a training stage that is known without data."""

    backbone: BackboneSettings
    config: TrainingConfig
    stream_count: int  # Datasets that each fill an equal part of a batch.
    extends_model: bool  # Whether it adds classes to an earlier model.


@dataclasses.dataclass(frozen=True, eq=False)
class FunctionCall(StageOutput[T]):
    """An uncached node, computed at most once per run, when it is first needed."""

    function: Callable[..., T]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Selection(StageOutput[T]):
    """A conditional node. Only the selected branch is computed."""

    condition: StageOutput[Any]
    if_true: StageInput[T]
    if_false: StageInput[T]


@dataclasses.dataclass(eq=False)
class Stage(StageOutput[T]):
    """A cached node: `function(context, *args, **kwargs)`, stored in a directory named by a fingerprint."""

    name: str
    function: Callable[..., T]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    training_plan: TrainingPlan | None = None
    scored_name: str | None = None  # For an evaluation stage: the name of the model that it scores.
    reported_output: StageOutput[T] | None = None  # Replaces its result in results.json and report.html.
    validates_training_images: bool = False
    is_restorable: bool = False  # Whether `webseg review` can restore the images that it rejects.

    @property
    def training_streams(self) -> tuple[StageInput[Dataset], ...]:
        return self.args[1:] if self.training_plan else ()


class Step(NamedTuple):
    """A node that the runner computes in declaration order, provided that all `conditions` are true."""

    output: StageOutput[Any]
    conditions: tuple[StageOutput[Any], ...]
    result_key: str | None = None


def apply_function(function: Callable[..., R], *args: Any, **kwargs: Any) -> StageOutput[R]:
    """Returns the uncached node `function(*args, **kwargs)`. Each argument is a node or a plain value."""
    return FunctionCall(function, args, kwargs)


def select_output(
    condition: StageOutput[Any], if_true: StageInput[T], if_false: StageInput[T]
) -> StageOutput[T]:
    """Returns the node `if_true if condition else if_false`. An empty dataset is false."""
    return Selection(condition, if_true, if_false)


def get_architecture(model: StageInput[Segmenter]) -> tuple[BackboneSettings, HeadSettings]:
    """Returns the settings of a loaded model, of a training stage's output, or of a `map` of either."""
    if isinstance(model, Segmenter):
        return model.backbone, model.head
    if isinstance(model, FunctionCall):
        return get_architecture(model.args[0])
    if isinstance(model, Stage) and model.training_plan:
        return model.training_plan.backbone, model.training_plan.config.head
    raise UserError("only a loaded model or the output of a training stage can be extended")


class Pipeline:
    """The stages and checks of one run, in execution order."""

    def __init__(self, eval_protocol: str = "whole", decisions: Decisions | None = None) -> None:
        self.eval_protocol = eval_protocol
        self.decisions = decisions or {}  # From `webseg review`. They apply to each validated dataset.
        self.steps: list[Step] = []
        self.stages: dict[str, Stage[Any]] = {}
        self.backbones: dict[BackboneSettings, StageOutput[pretrained.BackboneWeights]] = {}
        # It has no value in a dry run, so a node that writes there, such as a crawl, is then not computed.
        self.workdir: StageOutput[epath.Path] = StageOutput()
        self.validation_dataset: StageOutput[Dataset] | None = None
        self.tasks: Sequence[Sequence[str]] | None = None  # The classes of each incremental step.
        self.model: StageInput[Segmenter] | None = None  # The recipe's result.
        self._conditions: tuple[StageOutput[Any], ...] = ()

    def add_stage(
        self, name: str, function: Callable[Concatenate[StageContext, ...], R], *inputs: Any, **settings: Any
    ) -> Stage[R]:
        """Adds the cached node `function(context, *inputs, **settings)`.

        The function returns a `Dataset`, a `Segmenter` or a JSON value. Its source, `inputs` and
        `settings` determine the fingerprint, so it must not capture variables.
        """
        require(name not in self.stages, f"the recipe has two stages named {name!r}; rename one")
        require(
            name.replace("-", "").replace("_", "").isalnum(),
            f"invalid stage name {name!r}; use letters, digits, '-' and '_'",
        )
        require(
            "<" not in getattr(function, "__qualname__", "<"),
            f"the function of the stage {name!r} must be defined at module level; pass values as settings",
        )
        stage = self.stages[name] = Stage(name, function, inputs, settings)
        self.steps.append(Step(stage, self._conditions))
        return stage

    def add_training_stage(
        self,
        name: str,
        backbone: BackboneSettings,
        streams: Sequence[StageInput[Dataset]],
        config: TrainingConfig,
        *,
        function: Callable[..., Segmenter] = training.train_network,
        base_model: StageInput[Segmenter] | None = None,
        projection_scale: StageInput[float] = 0.0,
        **settings: Any,
    ) -> Stage[Segmenter]:
        """Adds a stage that trains from the pretrained `backbone`, or that extends `base_model`.

        A `projection_scale` other than 0 adds the loss on synthetic negatives. It may depend on the data.
        """
        initial_model = self.load_backbone(backbone) if base_model is None else base_model
        final_config = apply_function(dataclasses.replace, config, projection_scale=projection_scale)
        stage = self.add_stage(name, function, initial_model, *streams, config=final_config, **settings)
        stage.training_plan = TrainingPlan(
            backbone, config, len(streams), extends_model=base_model is not None
        )
        return stage

    def add_evaluation_stage(self, name: str, model: StageInput[Segmenter]) -> None:
        """Adds the stage `eval-NAME`, which scores `model`, if the run has validation data."""
        if self.validation_dataset is not None:
            stage = self.add_stage(
                f"eval-{name}",
                evaluate_stage_model,
                model,
                self.validation_dataset,
                protocol=self.eval_protocol,
            )
            stage.scored_name = name

    def add_check(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Calls `function` on every run, before the next stage. It may log, or raise a `UserError`."""
        self.steps.append(Step(apply_function(function, *args, **kwargs), self._conditions))

    def add_result(self, key: str, output: StageOutput[dict[str, Any]]) -> None:
        """Merges a dict into the entry `key` of results.json."""
        self.steps.append(Step(output, self._conditions, result_key=key))

    def load_backbone(self, settings: BackboneSettings) -> StageOutput[pretrained.BackboneWeights]:
        """Returns the node of a backbone's pretrained weights. All stages share it, so they are read once."""
        if settings not in self.backbones:
            backbones.build_backbone(settings)  # Raises a UserError for invalid settings.
            self.backbones[settings] = apply_function(pretrained.load_backbone_weights, settings)
        return self.backbones[settings]

    @contextlib.contextmanager
    def only_if(self, condition: StageOutput[Any]) -> Iterator[None]:
        """The stages added in this context run only if `condition` is true. Read them by `select_output`."""
        outer_conditions = self._conditions
        self._conditions = (*outer_conditions, condition)
        try:
            yield
        finally:
            self._conditions = outer_conditions

    def check_stage_name(self, name: str) -> None:
        require(
            name in self.stages, f"this run has no stage {name!r}; {format_suggestion(name, self.stages)}"
        )

    def list_steps(self, until: str | None = None) -> list[Step]:
        """Returns all steps, or those up to the stage `until`, with its checks and its evaluation."""
        is_target_reached = False
        for index, step in enumerate(self.steps):
            if isinstance(step.output, Stage):
                if is_target_reached and step.output.scored_name is None:
                    return self.steps[:index]
                is_target_reached |= step.output.name == until
        return self.steps
