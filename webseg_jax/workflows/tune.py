"""`bench --tune`: selects and stores the fastest kernel choices for a config's workloads on this device."""

import functools
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from data_prep.execution.progress import logger
from data_prep.storage import files
from webseg_jax.config import load_config
from webseg_jax.engine import benchmark, devices, tuning
from webseg_jax.engine.device_function import DeviceConstants, DeviceFunction
from webseg_jax.engine.input_provider import InputProvider, cast_for_inference, encode_images
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.ops.platform import KernelChoices, get_compiler_options, is_cpu_target, use_kernel_choices
from webseg_jax.pipeline.graph import TrainingPlan
from webseg_jax.recipes.planning import list_training_plans
from webseg_jax.settings import EngineSettings
from webseg_jax.workflows import synthetic_workload
from webseg_jax.workflows.bench import check_seconds

_MAX_STEPS_PER_DISPATCH = 100


def tune(config: str | ConfigDict = "fast", seconds: float = 5.0) -> dict[str, Any]:
    """Times each workload of `config` under each kernel choice, and stores the fastest for training.

    A workload is the training step of one backbone and objective, or a frozen backbone's forward pass.

    Returns:
        A description of the device and software. Its "workloads" each have the stored "choices" that differ
        from the defaults, the file's "path", and one of "rows" for each measurement.
    """
    check_seconds(seconds)
    config = load_config(config) if isinstance(config, str) else config
    plans_by_workload: dict[tuple[Any, str], TrainingPlan] = {}
    for plan in list_training_plans(config).values():
        for workload in [tuning.FEATURES_WORKLOAD] * plan.backbone.frozen + [plan.config.train.objective]:
            plans_by_workload.setdefault((plan.backbone, workload), plan)
    results = []
    with synthetic_workload.open_synthetic_workload(config) as (dataset, engine):
        for (backbone, workload), plan in plans_by_workload.items():
            logger.info(f"tuning {workload} on {backbone.name}")
            alternatives = tuning.list_alternatives()
            if workload == tuning.FEATURES_WORKLOAD:
                weights = synthetic_workload.create_random_backbone(plan)
                build_trial = functools.partial(
                    _build_feature_trial, weights, plan.config.input.size, seconds
                )
            else:
                alternatives += [("steps_per_dispatch", count) for count in _list_dispatch_lengths(plan)]
                build_trial = functools.partial(_build_training_trial, dataset, plan, engine, seconds)
            choices, rows = tuning.search_kernel_choices(build_trial, alternatives, backbone.dtype)
            results.append(
                {
                    "backbone": backbone.name,
                    "workload": workload,
                    "choices": tuning.get_changed_choices(choices),
                    "path": str(tuning.save_tuned_choices(backbone, workload, choices)),
                    "rows": rows,
                }
            )
    return synthetic_workload.describe_environment(config) | {"workloads": results}


def _list_dispatch_lengths(plan: TrainingPlan) -> list[int]:
    if is_cpu_target():  # The steps are unrolled, which only a head's step compiles quickly enough for.
        return [4] if plan.backbone.frozen else []
    return [10, _MAX_STEPS_PER_DISPATCH] if plan.backbone.frozen else [4]


def _hash_program(lowered: jax.stages.Lowered) -> str:
    return files.hash_json(lowered.as_text(), get_compiler_options())


def _build_training_trial(
    dataset: Dataset, plan: TrainingPlan, engine: EngineSettings, seconds: float, choices: KernelChoices
) -> tuning.Trial:
    step, variables, loader = synthetic_workload.build_benchmark_components(dataset, plan, engine, choices)
    last_step = max(engine.steps_per_dispatch, _MAX_STEPS_PER_DISPATCH)
    with loader.open_batch_iterator(0, last_step, step.shard_batch) as batches:
        batch = next(batches)
    run_step = benchmark.StepRunner(step, variables)

    def compute_first_metrics() -> list[np.ndarray]:
        metrics = jax.device_get(run_step(batch))
        return [np.ravel(metrics[name])[0] for name in ("loss", "grad_norm")]

    def measure_throughput() -> float:
        image_count = step.settings.batch_size * loader.steps_per_dispatch
        return image_count / benchmark.measure_median_seconds(lambda: run_step(batch), seconds)

    with use_kernel_choices(choices):
        program_digest = _hash_program(step.build_step_function().lower(run_step.state, batch))
    return tuning.Trial(program_digest, compute_first_metrics, measure_throughput)


def _build_feature_trial(
    weights: BackboneWeights, size: int, seconds: float, choices: KernelChoices
) -> tuning.Trial:
    device = devices.get_inference_devices()[0]
    batch_size = InputProvider(weights).get_batch_size((size, size))
    images = np.random.default_rng(0).integers(256, size=(batch_size, size, size, 3), dtype=np.uint8)
    device_images = jax.device_put(images, device)
    variables = cast_for_inference(weights.variables, weights.settings.dtype)
    encode = functools.partial(encode_images, weights.settings)
    with use_kernel_choices(choices):
        program_digest = _hash_program(jax.jit(encode).lower(variables, images))
        run_encoder = functools.partial(
            DeviceFunction(encode, DeviceConstants(lambda: variables)), device, device_images
        )
    return tuning.Trial(
        program_digest,
        compute_check_values=lambda: [np.asarray(run_encoder()["map"], np.float32)],
        measure_throughput=lambda: batch_size / benchmark.measure_median_seconds(run_encoder, seconds),
    )
