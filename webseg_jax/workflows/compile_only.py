"""Checks that a config's programs lower or compile for hardware that is not attached."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType
from ml_collections import ConfigDict

from data_prep.errors import require, require_choice
from data_prep.execution.progress import logger
from data_prep.storage import files
from webseg_jax.config import load_config, parse_settings
from webseg_jax.engine import lowering
from webseg_jax.engine.device_function import Program
from webseg_jax.engine.devices import initialize_runtime
from webseg_jax.engine.gpu_targets import GPU_TARGETS
from webseg_jax.engine.train_step import build_batch_layout
from webseg_jax.inference import explicit_filter
from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.pipeline.graph import Pipeline
from webseg_jax.pipeline.run_records import get_package_versions
from webseg_jax.recipes.planning import build_planning_pipeline
from webseg_jax.settings import EngineSettings
from webseg_jax.workflows import stage_programs

_JAX_MEMORY_FRACTION = 0.75  # The default of XLA_CLIENT_MEM_FRACTION.
_UNKNOWN_DEVICE_MEMORY_BYTES = 16 * 10**9


def compile_programs(config: str | ConfigDict = "fast", gpu: str = "t4") -> dict[str, Any]:
    """Compiles the programs that `learn` and `predict` run, for one `gpu`: "t4", "a100" or "h100".

    Returns:
        A dict whose "rows" have one entry for each distinct program: its "kernels", "memory_gb",
        "traffic_gb" and "fits", or the compiler's "error".
    """
    mesh = lowering.make_gpu_mesh(gpu)
    config, pipeline, engine = _plan_run(config)
    memory_bytes = int(_JAX_MEMORY_FRACTION * GPU_TARGETS[gpu].memory_bytes)
    rows = []
    visited_digests: set[str] = set()
    with lowering.override_target_gpu(gpu):
        training_programs = stage_programs.iterate_training_programs(pipeline, engine, mesh)
        for stage_name, program in itertools.chain(
            ((stage.name, program) for stage, program in training_programs),
            _iterate_inference_programs(config, pipeline, memory_bytes),
        ):
            lowered = lowering.lower_for_gpu(program.function, program.arguments, gpu)
            digest = files.hash_bytes(lowered.as_text().encode())
            if digest not in visited_digests:
                visited_digests.add(digest)
                logger.info(f"compiling {program.name} of {stage_name} for {gpu}")
                row = {"stage": stage_name, "program": program.name}
                rows.append(row | _compile_and_measure(lowered, gpu, memory_bytes))
        return _describe_run(config, gpu, 1) | {"memory_limit_gb": memory_bytes / 1e9, "rows": rows}


def lower_steps(
    config: str | ConfigDict = "fast", platform: str = "tpu", devices: int = 8, tpu_slice: str = ""
) -> dict[str, Any]:
    """Lowers the programs that `learn` and `predict` run to StableHLO, for `devices` devices of `platform`.

    With `tpu_slice`, such as "v5e:4x4", it also compiles the training steps for that slice, using libtpu.

    Returns:
        A dict whose "rows" describe each training step and its collectives, and whose "inference_programs"
        name the other programs.
    """
    require_choice("platform", platform, ("tpu", "cuda", "rocm", "cpu"))
    require(devices > 0, f"devices must be at least 1, got {devices}")
    slice_mesh = lowering.make_tpu_mesh(tpu_slice) if tpu_slice else None
    config, pipeline, engine = _plan_run(config)
    mesh = AbstractMesh((devices,), (DATA_AXIS,), (AxisType.Auto,))
    rows = []
    inference_rows = []
    with override_target_platform(platform):
        for stage, program in stage_programs.iterate_training_programs(pipeline, engine, mesh):
            assert stage.training_plan is not None
            settings = stage.training_plan.config.train
            row = {
                "stage": stage.name,
                "program": program.name,
                "objective": settings.objective,
                "size": stage.training_plan.config.input.size,
                "batch_size": settings.batch_size,
                "rows_per_device": build_batch_layout(settings, devices)[0].size,
            }
            text = lowering.lower_to_stablehlo(program.function, program.arguments, platform)
            rows.append(row | lowering.count_collectives(text))
        for stage_name, program in _iterate_inference_programs(
            config, pipeline, _UNKNOWN_DEVICE_MEMORY_BYTES
        ):
            lowering.lower_to_stablehlo(program.function, program.arguments, platform)
            inference_rows.append({"stage": stage_name, "program": program.name})
        result = _describe_run(config, platform, devices)
    if slice_mesh is not None:
        with override_target_platform("tpu"):
            slice_programs = stage_programs.iterate_training_programs(pipeline, engine, slice_mesh)
            for row, (_, program) in zip(rows, slice_programs, strict=True):
                row["device_memory_gb"] = (
                    lowering.compile_memory_bytes(program.function, program.arguments) / 1e9
                )
    return result | {"rows": rows, "inference_programs": inference_rows}


def _plan_run(config: str | ConfigDict) -> tuple[ConfigDict, Pipeline, EngineSettings]:
    initialize_runtime()
    config = load_config(config) if isinstance(config, str) else config
    # pmap needs attached devices.
    engine = dataclasses.replace(parse_settings(EngineSettings, config.engine), parallel="shard_map")
    return config, build_planning_pipeline(config), engine


def _iterate_inference_programs(
    config: ConfigDict, pipeline: Pipeline, memory_bytes: int
) -> Iterator[tuple[str, Program]]:
    yield from stage_programs.iterate_inference_programs(pipeline, memory_bytes)
    # A crawl is not a stage. Any recipe may start one, unless it needs a mask for every image.
    if config.ground_truth_masks != "all":
        yield from (("crawl", program) for program in explicit_filter.list_programs(memory_bytes))


def _compile_and_measure(lowered: jax.stages.Lowered, gpu: str, memory_bytes: int) -> dict[str, Any]:
    try:
        compiled = lowering.compile_lowered_for_gpu(lowered, gpu)
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error).splitlines()[0]}
    return {
        "kernels": compiled.kernel_count,
        "memory_gb": compiled.memory_bytes / 1e9,
        "traffic_gb": compiled.traffic_bytes / 1e9,
        "has_dynamic_loop": any(kernel.in_dynamic_loop for kernel in compiled.kernels),
        "fits": compiled.memory_bytes <= memory_bytes,
    }


def _describe_run(config: ConfigDict, device: str, device_count: int) -> dict[str, Any]:
    return {
        "device": device,
        "devices": device_count,
        "backbone": config.backbone.name,
        "dtype": resolve_compute_dtype(config.backbone.dtype),
        "versions": get_package_versions(),
    }
