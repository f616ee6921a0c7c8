"""Process setup, the device mesh and device memory."""

import functools
import importlib.util
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from data_prep.execution.parallel import disable_malloc_trim
from webseg_jax.engine.compilation_cache import enable_compilation_cache
from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.ops.platform import is_cpu_target

PyTree = Any
Device = Any

BATCH_SHARDED = PartitionSpec(DATA_AXIS)
REPLICATED = PartitionSpec()

_DEFAULT_MEMORY_BYTES = 12 * 10**9  # Assumed for a device that reports no limit, such as a CPU.


@functools.cache
def initialize_runtime() -> None:
    """Configures the compilation cache and, without an accelerator, malloc. Call it before using a device."""
    enable_compilation_cache()
    has_accelerator_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if not has_accelerator_plugin or jax.config.values["jax_platforms"] == "cpu":
        disable_malloc_trim()


def uses_accelerator_pipeline() -> bool:
    """Returns whether data flows as on an accelerator: in large batches, with features kept on the device.

    WEBSEG_ACCELERATOR_PIPELINE=1 selects this data flow on a CPU too. It does not change the kernels.
    """
    return not is_cpu_target() or os.environ.get("WEBSEG_ACCELERATOR_PIPELINE") == "1"


def get_inference_devices() -> list[Device]:
    """Returns the local devices that inference uses. CPU devices share their cores, so one is enough."""
    local_devices = make_mesh().local_devices
    return local_devices if uses_accelerator_pipeline() else local_devices[:1]


def get_device_memory_bytes() -> int:
    """Returns the memory that JAX may allocate on one device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES)


def make_mesh(devices: list[Device] | None = None) -> Mesh:
    """Returns a one-dimensional mesh of `devices` (default: all), ordered by process."""
    initialize_runtime()
    ordered_devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(ordered_devices), (DATA_AXIS,), axis_types=(AxisType.Auto,))


def shard_to_devices(tree: PyTree, mesh: Mesh, spec: PartitionSpec) -> PyTree:
    """Transfers host arrays to `mesh`. With `BATCH_SHARDED`, `tree` holds only this process's rows."""
    if not mesh.is_multi_process:
        return jax.device_put(tree, NamedSharding(mesh, spec))
    return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), jax.device_get(tree))
