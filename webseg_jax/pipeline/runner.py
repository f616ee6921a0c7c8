"""Executes a stage graph. Each stage has a directory named by its fingerprint, and is skipped if complete."""

import contextlib
import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar, overload

from etils import epath

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list, require
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from webseg_jax.paths import STAGES_DIRECTORY
from webseg_jax.pipeline import stage_store
from webseg_jax.pipeline.graph import FunctionCall, Pipeline, Selection, Stage, StageInput, StageOutput, Step
from webseg_jax.pipeline.stage_fingerprint import StageFingerprint
from webseg_jax.pipeline.stage_store import StageResult
from webseg_jax.pipeline.workdir import lock_on_main_process
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings
from webseg_jax.stages.context import StageContext

T = TypeVar("T")


@dataclasses.dataclass
class StageRecord:
    """The outcome of one stage. In a dry run, a stage that would run has only its name."""

    name: str
    directory: epath.Path | None = None
    result: Any = None
    seconds: float = 0.0
    reused: bool = False
    identical_stage: str | None = None  # An earlier stage of this run with the same fingerprint.
    score: dict[str, Any] | None = None


class _ValueUnavailableError(UserError):
    """A node depends on a stage that has not run. Outside a dry run, it is the recipe's error."""


class PipelineRunner:
    def __init__(
        self,
        pipeline: Pipeline,
        workdir: epath.Path,
        engine: EngineSettings,
        *,
        dry_run: bool = False,
        redo: Collection[str] = (),
        is_workdir_shared: bool = False,
    ) -> None:
        """With `is_workdir_shared`, concurrent runs may use the same stages, so each stage is locked."""
        self.pipeline = pipeline
        self.records: dict[str, StageRecord] = {}
        self.extra_results: dict[str, dict[str, Any]] = {}
        self._stages_root = workdir / STAGES_DIRECTORY
        self._engine = engine
        self._dry_run = dry_run
        self._redo = redo
        self._is_workdir_shared = is_workdir_shared
        self._values: dict[StageOutput[Any], Any] = {} if dry_run else {pipeline.workdir: workdir}
        self._stages_by_digest: dict[str, Stage[Any]] = {}
        # A stored dataset has the image paths of the run that wrote it. These records have the current ones.
        self._records_by_digest: dict[str, Record] = {}

    def run(self, until: str | None = None) -> bool:
        """Runs the steps, stopping after the stage `until`. Returns whether that included every step."""
        steps = self.pipeline.list_steps(until)
        for step in steps:
            try:
                self._run_step(step)
            except _ValueUnavailableError:
                if not self._dry_run:
                    raise
                if isinstance(step.output, Stage):
                    self.records[step.output.name] = StageRecord(step.output.name)
        return len(steps) == len(self.pipeline.steps)

    @overload
    def get_value(self, node: StageOutput[T]) -> T: ...

    @overload
    def get_value(self, node: StageInput[T]) -> T: ...

    def get_value(self, node: Any) -> Any:
        """Returns the value of a node, computing it if it is uncached. A plain value is its own value."""
        if not isinstance(node, StageOutput):
            return node
        if node not in self._values:
            if isinstance(node, FunctionCall):
                args, kwargs = self._get_arguments(node)
                self._values[node] = node.function(*args, **kwargs)
            elif isinstance(node, Selection):
                self._values[node] = self.get_value(
                    node.if_true if self.get_value(node.condition) else node.if_false
                )
            else:
                raise _ValueUnavailableError(
                    f"the recipe reads the skipped stage {getattr(node, 'name', '')!r}; use select_output"
                )
        return self._values[node]

    def collect_training_hashes(self) -> dict[str, str]:
        """Maps the perceptual hash of each image that a stage has trained on to the image's name."""
        return {
            record.perceptual_hash: record.name
            for name in self.records
            for stream in self.pipeline.stages[name].training_streams
            for record in self.get_value(stream).records
        }

    def _get_arguments(self, node: FunctionCall[Any] | Stage[Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [self.get_value(value) for value in node.args]
        return args, {key: self.get_value(value) for key, value in node.kwargs.items()}

    def _run_step(self, step: Step) -> None:
        if not all(map(self.get_value, step.conditions)):
            return
        if isinstance(step.output, Stage) and step.result_key is None:
            self._run_stage(step.output)
        value = self.get_value(step.output)
        if step.result_key:
            self.extra_results.setdefault(step.result_key, {}).update(value)

    def _run_stage(self, stage: Stage[Any]) -> None:
        args, kwargs = self._get_arguments(stage)
        self._register_image_paths(args)
        fingerprint = StageFingerprint.from_call(stage.function, args, kwargs)
        require(
            len(set(process_group.get_process_group().all_gather(fingerprint.digest))) == 1,
            f"the hosts disagree on the stage {stage.name}; give all the same command, code and data",
        )
        identical_stage = self._stages_by_digest.get(fingerprint.digest)
        if identical_stage is not None and stage.name not in self._redo:
            directory = self.records[identical_stage.name].directory
            value = self._values[identical_stage]
            record = StageRecord(
                stage.name, directory, value, reused=True, identical_stage=identical_stage.name
            )
            status = f"identical to {identical_stage.name}"
        else:
            record = self._load_or_execute_stage(stage, args, kwargs, fingerprint)
            status = "already done" if record.reused else f"{record.seconds:.1f} s"
        self.records[stage.name] = record
        self._values[stage] = record.result
        self._stages_by_digest.setdefault(fingerprint.digest, stage)
        if not self._dry_run:
            logger.info(f"{stage.name}: {status}")
        if stage.reported_output is not None:
            record.result = self.get_value(stage.reported_output)
        if stage.scored_name:
            self.records.get(stage.scored_name, record).score = record.result

    def _register_image_paths(self, args: Sequence[Any]) -> None:
        for value in args:
            if isinstance(value, Dataset):
                for record in value.records:
                    if record.digest:
                        self._records_by_digest.setdefault(record.digest, record)

    def _load_or_execute_stage(
        self, stage: Stage[Any], args: Sequence[Any], kwargs: Mapping[str, Any], fingerprint: StageFingerprint
    ) -> StageRecord:
        directory = self._stages_root / f"{stage.name}-{fingerprint.digest}"
        if stage.name not in self._redo and (record := self._load_stage(stage.name, fingerprint)):
            return record
        if self._dry_run:
            raise _ValueUnavailableError(stage.name)
        with contextlib.ExitStack() as stack:
            if self._is_workdir_shared:
                stack.enter_context(lock_on_main_process(directory, wait=True))
                # The run that held the lock may have completed the stage.
                if stage.name not in self._redo and (record := self._load_stage(stage.name, fingerprint)):
                    return record
            process_group.run_on_main_process(
                lambda: self._prepare_directory(stage.name, directory, fingerprint)
            )
            start_time = time.perf_counter()
            value = stage.function(StageContext(stage.name, directory, self._engine), *args, **kwargs)
            result = StageResult(value, round(time.perf_counter() - start_time, 2))
            process_group.run_on_main_process(
                lambda: stage_store.save_stage_result(directory, result, fingerprint.components)
            )
        if not isinstance(value, Segmenter):
            # Read back, so that later stages get the same value in this run and in a rerun. A model is
            # stored without conversion, and its weights are large.
            result = stage_store.load_stage_result(directory, self._records_by_digest)
        return StageRecord(stage.name, directory, result.value, result.seconds)

    def _load_stage(self, name: str, fingerprint: StageFingerprint) -> StageRecord | None:
        """Returns the stored result with this fingerprint, under any stage name, unless it is damaged."""
        result: StageResult | None = None

        def find_intact_directory() -> str | None:
            nonlocal result
            matches = stage_store.list_stage_directories(self._stages_root)
            for match in sorted(matches, key=lambda match: match["name"] != name):
                directory = self._stages_root / match.string
                if match["digest"] == fingerprint.digest and stage_store.is_stage_complete(directory):
                    try:
                        result = stage_store.load_stage_result(
                            directory, self._records_by_digest, verify=True
                        )
                        return match.string
                    except UserError as error:
                        cause = str(error).partition("; ")[0]
                        logger.warning(f"{name}: the stored result is damaged and is recomputed: {cause}")
            return None

        if (directory_name := process_group.run_on_main_process(find_intact_directory)) is None:
            return None
        directory = self._stages_root / directory_name
        result = result or stage_store.load_stage_result(directory, self._records_by_digest)
        return StageRecord(name, directory, result.value, result.seconds, reused=True)

    def _prepare_directory(self, name: str, directory: epath.Path, fingerprint: StageFingerprint) -> None:
        """Clears a redone or damaged stage. An interrupted one keeps its files, from which it resumes."""
        if name in self._redo or stage_store.is_stage_complete(directory):
            stage_store.clear_stage_directory(directory)
            return
        earlier_components = (
            stage_store.read_stage_components(self._stages_root / match.string)
            for match in stage_store.list_stage_directories(self._stages_root)
            if match["name"] == name
        )
        if changes := min(
            map(fingerprint.list_changes, filter(None, earlier_components)), key=len, default=None
        ):
            logger.info(f"{name}: rerunning because of a change in {format_list(changes, 3)}")
