"""`learn` and `extend`: run a config's recipe in a work directory."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from data_prep.arguments import as_list
from data_prep.errors import require
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.storage import files, hub, object_store
from webseg_jax import paths
from webseg_jax.config import load_config, parse_settings
from webseg_jax.engine import device_function, devices
from webseg_jax.engine.input_provider import InputProvider, release_features
from webseg_jax.evaluation.near_duplicates import load_training_hashes
from webseg_jax.pipeline import report, run_card, run_records
from webseg_jax.pipeline.disk_estimate import estimate_disk_usage
from webseg_jax.pipeline.model_archive import ExistingModel
from webseg_jax.pipeline.review_index import save_review_index
from webseg_jax.pipeline.review_listing import build_review_index
from webseg_jax.pipeline.run_inputs import RunInputs, load_run_inputs
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.pipeline.workdir import claim_workdir, lock_workdir
from webseg_jax.recipes.table import build_pipeline, resolve_recipe
from webseg_jax.segmenter import Segmenter, load
from webseg_jax.settings import EngineSettings

_PRECOMPILATION_IMAGE_COUNT = 1000  # Enough to select the full batch size.


def learn(
    classes: str | Iterable[str] = (),
    *,
    workdir: epath.PathLike,
    data: epath.PathLike | Iterable[epath.PathLike] = (),
    masks: epath.PathLike | Iterable[epath.PathLike] = (),
    sources: str | Iterable[str] = (),
    val: epath.PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    exclude: epath.PathLike | Iterable[epath.PathLike] = (),
    config: epath.PathLike | ConfigDict = "fast",
    until: str | None = None,
    redo: str | Iterable[str] = (),
    dry_run: bool = False,
    model: Segmenter | None = None,
    shared_workdir: epath.Path | None = None,
) -> dict[str, Any]:
    """Trains a model into `workdir`/model, and returns the contents of results.json.

    The arguments are the flags of `webseg learn`; `class_map` maps classes of `val` to model classes. A dry
    run writes nothing, and returns the `stages`, with whether each is `reused`, and the `disk` bytes.
    `extend` passes the base `model`, and `sweep` a `shared_workdir` for the stages and the crawl.
    """
    devices.initialize_runtime()
    config = config if isinstance(config, ConfigDict) else load_config(config)
    workdir = files.resolve_path(workdir)
    engine = parse_settings(EngineSettings, config.engine)
    if process_group.get_process_group().process_count > 1 and not engine.cache_dir:
        engine = dataclasses.replace(
            engine, cache_dir=str((shared_workdir or workdir) / paths.FEATURES_DIRECTORY)
        )
    recipe = resolve_recipe(config.recipe)
    require(model is None or recipe.can_extend, f"{config.recipe} cannot extend a model; use fast")
    inputs = load_run_inputs(
        config,
        as_list(classes),
        data_specs=as_list(data),
        mask_specs=as_list(masks),
        source_specs=as_list(sources),
        validation_spec=val,
        class_map=class_map,
        exclusion_specs=as_list(exclude),
        base_model=model,
        accepts_unlabelled=recipe.accepts_unlabelled,
        accepts_masks=recipe.accepts_masks,
        workdir=workdir,
    )
    pipeline = build_pipeline(config, inputs)
    redo = as_list(redo)
    for name in filter(None, [*redo, until]):
        pipeline.check_stage_name(name)
    runner = PipelineRunner(
        pipeline,
        shared_workdir or workdir,
        engine,
        dry_run=dry_run,
        redo=redo,
        is_workdir_shared=shared_workdir is not None,
    )
    if not dry_run:
        claim_workdir(workdir)
    for line in inputs.summary_lines:
        logger.info(line)
    if dry_run:
        runner.run(until)
        pending_stages = [
            pipeline.stages[name] for name, record in runner.records.items() if not record.reused
        ]
        return {
            "stages": [{"name": name, "reused": record.reused} for name, record in runner.records.items()],
            "disk": estimate_disk_usage(pending_stages, inputs, engine),
        }
    with lock_workdir(workdir), contextlib.ExitStack() as stack:
        if shared_workdir is None:  # The points of a sweep share their features, which `sweep` releases.
            stack.callback(release_features)
        writer = _RunWriter(workdir, config, inputs, runner, engine)
        process_group.run_on_main_process(writer.write_initial_files)
        if until is None and not object_store.list_directory(
            (shared_workdir or workdir) / paths.STAGES_DIRECTORY
        ):
            _precompile_encoder(runner, engine)
        final_model = runner.get_value(pipeline.model) if runner.run(until) else None
        return process_group.run_on_main_process(lambda: writer.write_final_files(final_model))


def extend(
    model: Segmenter | epath.PathLike,
    classes: str | Iterable[str],
    *,
    workdir: epath.PathLike,
    allow_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Like `learn`, but appends `classes` to those of `model`, a loaded model or its path."""
    classes = as_list(classes)
    require(bool(classes), "there is nothing to add; name a new class")
    model_path = model.workdir if isinstance(model, Segmenter) else model
    if model_path is not None and not str(model_path).startswith(hub.PREFIX):
        real_workdir = os.path.realpath(files.resolve_path(workdir))
        require(
            os.path.realpath(files.resolve_path(model_path))
            not in (real_workdir, os.path.join(real_workdir, paths.MODEL_DIRECTORY)),
            f"{workdir} holds the model to extend; set --workdir to a new directory",
        )
    return learn(classes, workdir=workdir, model=load(model, allow_code), **options)


def _precompile_encoder(runner: PipelineRunner, engine: EngineSettings) -> None:
    """On an accelerator, loads and compiles the first frozen backbone while the images are validated."""
    plan = next(filter(None, (stage.training_plan for stage in runner.pipeline.stages.values())), None)
    if plan and plan.backbone.frozen and not plan.extends_model and devices.uses_accelerator_pipeline():
        weights = runner.get_value(runner.pipeline.load_backbone(plan.backbone))
        shape = (plan.config.input.size, plan.config.input.size)
        device_function.precompile(
            lambda: InputProvider(weights, engine).precompile_encoder(shape, _PRECOMPILATION_IMAGE_COUNT)
        )


class _RunWriter:
    """Writes the top-level files of a work directory. Only the main process calls its methods."""

    def __init__(
        self,
        workdir: epath.Path,
        config: ConfigDict,
        inputs: RunInputs,
        runner: PipelineRunner,
        engine: EngineSettings,
    ) -> None:
        self._workdir = workdir
        self._config = config
        self._inputs = inputs
        self._base_model = inputs.base_model
        self._runner = runner
        self._engine = engine
        self._classes = run_records.get_model_classes(runner.pipeline, inputs.classes)
        self._existing_model: ExistingModel | None = None
        self._archive_path: str | None = None

    def write_initial_files(self) -> None:
        self._existing_model = ExistingModel.from_workdir(self._workdir)
        if self._existing_model and not self._existing_model.has_classes(self._classes):
            self._archive_existing_model()  # It would contradict the results.json of this run.
        run_records.write_initial_records(self._workdir, self._config, self._build_results(finished=False))

    def write_final_files(self, model: Segmenter | None) -> dict[str, Any]:
        """Writes the model, unless the run stopped early, and then the report and the results."""
        if model is not None:
            if self._existing_model and self._existing_model.digest != model.digest:
                self._archive_existing_model()
            hashes = load_training_hashes(self._base_model) if self._base_model else {}
            hashes |= self._runner.collect_training_hashes()
            model = run_card.attach_card(model, self._config, self._inputs, self._runner)
            model.save(self._workdir / paths.MODEL_DIRECTORY)
            files.write_json(
                self._workdir / paths.TRAINING_HASHES_FILE, {"model": model.digest, "looks": hashes}
            )
            save_review_index(self._workdir, build_review_index(self._runner, model, self._engine))
        results = self._build_results(finished=model is not None)
        report.write_report(self._workdir, list(self._runner.records.values()), results)
        files.write_json(self._workdir / paths.RESULTS_FILE, results)
        return results

    def _archive_existing_model(self) -> None:
        assert self._existing_model is not None
        self._archive_path = self._existing_model.move_to_archive()
        self._existing_model = None

    def _build_results(self, *, finished: bool) -> dict[str, Any]:
        results = run_records.build_results(
            self._runner, self._config.recipe, self._classes, finished=finished
        )
        return results | ({"earlier_model": self._archive_path} if self._archive_path else {})
