"""Measures a training step and its loader, separately and together."""

import math
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import core

from data_prep.execution import process_group
from webseg_jax.engine.input_pipeline import TrainLoader
from webseg_jax.engine.train_step import Metrics, TrainStep
from webseg_jax.models.network import Variables
from webseg_jax.objectives.base import Batch
from webseg_jax.ops.platform import is_cpu_target, use_reference_kernels
from webseg_jax.ops.precision import resolve_compute_dtype

_MAX_STEP_COUNT = 10**6
_MIN_ROUND_COUNT = 3
_MAX_ROUND_COUNT = 9
_BATCHES_PER_CALL = 4


class StepRunner:
    """Calls a step repeatedly on its own state. As in training, it waits for each result one call later."""

    def __init__(self, step: TrainStep, variables: Variables) -> None:
        self._step = step
        self._metrics: Metrics = {}
        self.state = step.create_replicated_state(variables)

    def __call__(self, batch: Batch) -> Metrics:
        previous_metrics = self._metrics
        self.state, self._metrics = self._step(self.state, batch)
        jax.block_until_ready(previous_metrics)
        return self._metrics


def measure_median_seconds(function: Callable[[], Any], total_seconds: float) -> float:
    return statistics.median(measure_round_seconds(function, total_seconds))


def measure_round_seconds(function: Callable[[], Any], total_seconds: float) -> list[float]:
    """Returns the seconds per call in each of 3 to 9 rounds, which together take about `total_seconds`.

    A warm-up precedes them. Each round ends with `jax.block_until_ready` on its last result.
    """

    def time_calls(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            result = function()
        jax.block_until_ready(result)
        return (time.perf_counter() - start_time) / call_count

    time_calls(1)
    # All processes must make the same number of calls.
    call_seconds = max(process_group.get_process_group().all_gather(time_calls(1)))
    call_count = max(int(total_seconds / 5 / call_seconds), 1)
    round_count = min(max(int(total_seconds / call_seconds / call_count), _MIN_ROUND_COUNT), _MAX_ROUND_COUNT)
    return [time_calls(call_count) for _ in range(round_count)]


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns one device's operations in the products and convolutions of `function`: 2 per multiply-add.

    The reference kernels are counted, so the result is the same for all devices and kernel choices.
    """
    with use_reference_kernels():
        return _count_jaxpr_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def _count_jaxpr_flops(jaxpr: core.Jaxpr) -> float:
    flops = 0.0
    for equation in jaxpr.eqns:
        shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            flops += 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted_axes)
        elif equation.primitive.name == "conv_general_dilated":
            output_axis = equation.params["dimension_numbers"].rhs_spec[0]
            terms_per_output = math.prod(shapes[1]) / shapes[1][output_axis]
            flops += 2 * math.prod(shapes[-1]) * terms_per_output / math.prod(equation.params["lhs_dilation"])
        nested_flops = sum(map(_count_jaxpr_flops, core.jaxprs_in_params(equation.params)))
        flops += equation.params.get("length", 1) * nested_flops
    return flops


def measure_peak_flops(dtype: str, total_seconds: float) -> float:
    """Returns the FLOP/s of a large matrix product in the compute dtype, times the physical device count."""
    size = 2048 if is_cpu_target() else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), resolve_compute_dtype(dtype))
    square = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
    device_count = 1 if is_cpu_target() else jax.device_count()  # CPU devices share their cores.
    return device_count * 2 * size**3 / measure_median_seconds(lambda: square(matrix), total_seconds)


def get_peak_memory_gb() -> float:
    """Returns this process's peak memory use on the first accelerator, or without one, on the host."""
    if memory_stats := jax.local_devices()[0].memory_stats():
        return memory_stats["peak_bytes_in_use"] / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def measure_compile_seconds(compile_program: Callable[[], Any]) -> dict[str, float]:
    """Times `compile_program` with an empty compilation cache, and again with the entries that it wrote."""
    original_directory = jax.config.values["jax_compilation_cache_dir"]
    seconds = {}
    with tempfile.TemporaryDirectory() as directory:
        try:
            compilation_cache.set_cache_dir(directory)
            compilation_cache.reset_cache()
            for name in ("compile_cold_s", "compile_warm_s"):
                jax.clear_caches()
                start_time = time.perf_counter()
                compile_program()
                seconds[name] = time.perf_counter() - start_time
        finally:
            compilation_cache.set_cache_dir(original_directory)
            compilation_cache.reset_cache()
    return seconds


def compute_utilization(flops_per_second: float, peak_flops: float) -> dict[str, float]:
    return {
        "tflops": flops_per_second / 1e12,
        "share_of_matrix_rate": flops_per_second / peak_flops,
        "peak_memory_gb": get_peak_memory_gb(),
    }


def benchmark_train_step(
    step: TrainStep,
    variables: Variables,
    loader: TrainLoader,
    *,
    peak_flops: float,
    seconds: float,
    trace_directory: str | None = None,
) -> dict[str, Any]:
    """Returns a result row of `webseg bench`. Each of its three throughputs is measured for `seconds`."""
    run_step = StepRunner(step, variables)
    wait_seconds = []
    with loader.open_batch_iterator(0, _MAX_STEP_COUNT, step.shard_batch) as batches:

        def load_batches() -> list[Batch]:
            return [next(batches) for _ in range(_BATCHES_PER_CALL)]

        def load_and_run_step() -> Metrics:
            start_time = time.perf_counter()
            batch = next(batches)
            wait_seconds.append(time.perf_counter() - start_time)
            return run_step(batch)

        batch = load_batches()[0]  # This also consumes prefetched batches, which would inflate the rate.
        loader_seconds = measure_median_seconds(load_batches, seconds) / _BATCHES_PER_CALL
        compile_seconds = measure_compile_seconds(lambda: step.compile(run_step.state, batch))
        flops = count_flops(step.build_step_function(), run_step.state, batch) * step.mesh.size
        round_seconds = measure_round_seconds(lambda: run_step(batch), seconds)
        end_to_end_seconds = measure_median_seconds(load_and_run_step, seconds)
        if trace_directory:
            with jax.profiler.trace(trace_directory):
                jax.block_until_ready([load_and_run_step() for _ in range(3)])
    device_seconds = statistics.median(round_seconds)
    image_count = step.settings.batch_size * loader.steps_per_dispatch
    return compile_seconds | {
        "steps_per_dispatch": loader.steps_per_dispatch,
        "device_images_per_s": image_count / device_seconds,
        "spread": (max(round_seconds) - min(round_seconds)) / device_seconds,
        "loader_images_per_s": image_count / loader_seconds,
        "end_to_end_images_per_s": image_count / end_to_end_seconds,
        "data_wait_share": statistics.mean(wait_seconds) / end_to_end_seconds,
        **compute_utilization(flops / device_seconds, peak_flops),
        "bottleneck": "loader" if loader_seconds > device_seconds else "device",
        "shapes": {
            jax.tree_util.keystr(path, simple=True, separator="."): leaf.shape
            for path, leaf in jax.tree.leaves_with_path(batch)
        },
    }
