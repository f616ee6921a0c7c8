"""`bench`: times the training steps and prediction of a config, on synthetic images and random weights."""

import collections
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from data_prep.errors import UserError, require
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.imaging.transforms import LazyImage
from data_prep.storage import files
from webseg_jax.config import load_config, parse_settings
from webseg_jax.engine import benchmark, devices
from webseg_jax.engine.input_provider import InputProvider, encode_images
from webseg_jax.engine.tuning import get_changed_choices
from webseg_jax.pipeline.graph import TrainingPlan
from webseg_jax.recipes.planning import list_training_plans
from webseg_jax.settings import EngineSettings, InferenceSettings
from webseg_jax.workflows import synthetic_workload

_ROW_KEYS = ("stage", "batch_size", "parallel")  # They identify a row across results.
_ACCELERATOR_IMAGE_COUNT = 256  # Per device and call, for inference.
_CPU_IMAGE_COUNT = 8


def bench(
    config: str | ConfigDict = "fast",
    seconds: float = 5.0,
    batch_sizes: Sequence[int] = (),
    parallel: Sequence[str] = (),
    trace: epath.PathLike | None = None,
) -> dict[str, Any]:
    """Times each distinct training step of `config`, a frozen backbone's features, and prediction.

    Args:
        config: A config or its name.
        seconds: The duration of each measurement.
        batch_sizes: The global batch sizes to try. Default: each stage's own.
        parallel: "shard_map", "pmap" or both. Default: both on one host, "shard_map" on several.
        trace: A directory for a profile of each step.

    Returns:
        A description of the device and software, with the measurements under "rows".
    """
    check_seconds(seconds)
    config = load_config(config) if isinstance(config, str) else config
    if not parallel:
        is_single_host = process_group.get_process_group().process_count == 1
        parallel = ("shard_map", "pmap") if is_single_host else ("shard_map",)
    plans = list_training_plans(config)
    rows: list[dict[str, Any]] = []
    with synthetic_workload.open_synthetic_workload(config) as (dataset, engine):
        peak_flops = benchmark.measure_peak_flops(config.backbone.dtype, seconds / 3)
        if frozen_plan := next((plan for plan in plans.values() if plan.backbone.frozen), None):
            rows.append(_benchmark_features(frozen_plan, peak_flops, seconds))
        for (name, plan), batch_size, mode in itertools.product(plans.items(), batch_sizes or [0], parallel):
            train = plan.config.train.scale_to_batch_size(batch_size)
            row = {
                "stage": name,
                "objective": train.objective,
                "size": plan.config.input.size,
                "batch_size": train.batch_size,
                "parallel": mode,
            }
            logger.info(f"timing {name} with batch_size {train.batch_size} under {mode}")
            row |= _benchmark_training(
                dataset,
                plan._replace(config=dataclasses.replace(plan.config, train=train)),
                dataclasses.replace(engine, parallel=mode),
                peak_flops=peak_flops,
                seconds=seconds,
                trace_directory=trace and os.path.join(trace, "-".join(str(row[key]) for key in _ROW_KEYS)),
            )
            rows.append(row)
        segmenter_plans = [plan for plan in plans.values() if plan.config.train.objective != "classification"]
        if segmenter_plans:
            inference = parse_settings(InferenceSettings, config.inference)
            rows.append(_benchmark_prediction(dataset, segmenter_plans[-1], inference, seconds))
    return synthetic_workload.describe_environment(config) | {
        "matrix_tflops": peak_flops / 1e12,
        "rows": rows,
    }


def compare_benches(first: epath.PathLike, second: epath.PathLike) -> list[dict[str, Any]]:
    """Returns the images per second of each row of two saved `bench` results, and second / first."""
    first_throughputs = _read_throughputs(first)
    second_throughputs = _read_throughputs(second)
    rows = []
    for key in first_throughputs | second_throughputs:
        first_value = first_throughputs.get(key)
        second_value = second_throughputs.get(key)
        ratio = second_value / first_value if first_value and second_value else None
        row = dict(zip(_ROW_KEYS, key, strict=True))
        rows.append(row | {"first": first_value, "second": second_value, "ratio": ratio})
    return rows


def check_seconds(seconds: float) -> None:
    require(0 <= seconds < math.inf, f"seconds must be finite and at least 0, got {seconds}")


def _read_throughputs(path: epath.PathLike) -> dict[tuple[Any, ...], float | None]:
    try:
        return {
            tuple(map(row.get, _ROW_KEYS)): row.get("device_images_per_s", row.get("end_to_end_images_per_s"))
            for row in files.read_json(files.resolve_path(path))["rows"]
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a bench result; save one with `webseg bench --json`") from error


def _benchmark_training(
    dataset: Dataset, plan: TrainingPlan, engine: EngineSettings, **options: Any
) -> dict[str, Any]:
    components = synthetic_workload.build_benchmark_components(dataset, plan, engine)
    try:
        row = benchmark.benchmark_train_step(*components, **options)
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or "out of memory" in str(error).lower()):
            raise
        return {"error": "out of memory"}
    return row | {"kernel_choices": get_changed_choices(components.step.kernel_choices)}


def _get_inference_image_count() -> int:
    if devices.uses_accelerator_pipeline():
        return _ACCELERATOR_IMAGE_COUNT * len(devices.get_inference_devices())
    return _CPU_IMAGE_COUNT


def _benchmark_features(plan: TrainingPlan, peak_flops: float, seconds: float) -> dict[str, Any]:
    """Times the frozen backbone, from decoded images on the host to features on the host."""
    logger.info("timing the frozen backbone")
    backbone = synthetic_workload.create_random_backbone(plan)
    size = plan.config.input.size
    provider = InputProvider(backbone)
    batch_size = provider.get_batch_size((size, size))
    images = np.zeros((batch_size, size, size, 3), np.uint8)
    device = devices.get_inference_devices()[0]
    # Without engine settings, each access to `encoder` returns one that has compiled nothing.
    row = benchmark.measure_compile_seconds(lambda: provider.encoder.device_function.compile(device, images))
    encoder = provider.encoder
    items = [(None, [images[0]])] * _get_inference_image_count()
    call_seconds = benchmark.measure_median_seconds(lambda: list(encoder(items, batch_size)), seconds)
    throughput = len(items) / call_seconds
    encode = functools.partial(encode_images, backbone.settings)
    image_flops = benchmark.count_flops(encode, backbone.variables, images[:1])
    return {
        "stage": "features",
        "size": size,
        "batch_size": batch_size,
        **row,
        "device_images_per_s": throughput,
        **benchmark.compute_utilization(image_flops * throughput, peak_flops),
    }


def _benchmark_prediction(
    dataset: Dataset, plan: TrainingPlan, inference: InferenceSettings, seconds: float
) -> dict[str, Any]:
    """Times prediction from JPEG files to full-size masks: for a stream of images, and for one image."""
    logger.info("timing prediction")
    model = synthetic_workload.create_random_model(plan, dataset.classes)
    model = model.with_inference(**dataclasses.asdict(inference))
    records = list(itertools.islice(itertools.cycle(dataset.records), _get_inference_image_count()))

    def predict_all() -> None:
        collections.deque(model.predict_masks(map(LazyImage, records)), maxlen=0)

    stream_seconds = benchmark.measure_median_seconds(predict_all, seconds)
    latency_seconds = benchmark.measure_median_seconds(lambda: model.predict(records[0].image.path), seconds)
    return {
        "stage": "predict",
        "size": inference.size,
        "end_to_end_images_per_s": len(records) / stream_seconds,
        "latency_ms": 1000 * latency_seconds,
    }
