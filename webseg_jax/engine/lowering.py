"""Lowers and compiles programs for hardware that is not attached."""

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding

from data_prep.errors import UserError, require_choice
from webseg_jax.engine.devices import REPLICATED, make_mesh
from webseg_jax.engine.gpu_targets import GPU_TARGETS
from webseg_jax.engine.hlo_kernels import Kernel, list_kernels, sum_traffic_bytes
from webseg_jax.ops.platform import get_compiler_options, override_target_platform

_ALL_REDUCE_RESULT = re.compile(r'stablehlo\.all_reduce".*?\}\) : \(.*?\) -> ([^\n]*?)(?: loc|\n)', re.DOTALL)
_TENSOR_TYPE = re.compile(r"tensor<((?:\d+x)*)[a-z]+(\d+)>")


@dataclasses.dataclass(frozen=True)
class CompiledProgram:
    """The result of compiling one function for a GPU."""

    hlo_text: str  # After optimization.
    kernels: list[Kernel]
    memory_bytes: int

    @property
    def kernel_count(self) -> int:
        return sum(kernel.launch_count for kernel in self.kernels)

    @property
    def traffic_bytes(self) -> int:
        return sum_traffic_bytes(self.kernels)


@functools.cache
def make_gpu_mesh(gpu: str) -> Mesh:
    """Returns a mesh of one compile-only device of the kind `gpu`, a key of `GPU_TARGETS`."""
    require_choice("gpu", gpu, GPU_TARGETS)
    config = GPU_TARGETS[gpu].format_target_config()
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1")
    except NotImplementedError as error:
        raise UserError(
            "compiling for a GPU needs JAX's CUDA plugin, which is not installed or did not load; run "
            'pip install ".[cuda]", and set JAX_PLATFORMS=cpu on a machine without a GPU'
        ) from error
    return make_mesh(list(topology.devices))


def make_tpu_mesh(slice_name: str) -> Mesh:
    """Returns a mesh of the compile-only devices of a TPU slice, such as "v5e:4x4"."""
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    chip_config = "megacore" if slice_name.startswith(("v4", "v5p")) else "default"
    try:
        topology = topologies.get_topology_desc(
            slice_name, "tpu", chip_config_name=chip_config, chips_per_host_bounds=(2, 2, 1)
        )
    except (RuntimeError, NotImplementedError, ValueError) as error:
        raise UserError(
            f'cannot describe the slice {slice_name} ({error}); it needs libtpu: pip install ".[tpu]"'
        ) from error
    return make_mesh(list(topology.devices))


def override_target_gpu(gpu: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which functions are traced for `gpu`."""
    return override_target_platform("cuda", GPU_TARGETS[gpu].compute_capability)


def compile_for_gpu(function: Callable[..., Any], arguments: Sequence[Any], gpu: str) -> CompiledProgram:
    """Compiles `function(*arguments)` for `gpu`. Only the shapes and dtypes of `arguments` are read."""
    return compile_lowered_for_gpu(lower_for_gpu(function, arguments, gpu), gpu)


def lower_for_gpu(function: Callable[..., Any], arguments: Sequence[Any], gpu: str) -> jax.stages.Lowered:
    sharding = NamedSharding(make_gpu_mesh(gpu), REPLICATED)
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with override_target_gpu(gpu):
        return _ensure_jitted(function).lower(*abstract)


def compile_lowered_for_gpu(lowered: jax.stages.Lowered, gpu: str) -> CompiledProgram:
    with override_target_gpu(gpu), _disable_persistent_cache():
        # Triton's matrix products need the autotuner, which needs a GPU.
        compiled = lowered.compile(get_compiler_options() | {"xla_gpu_enable_triton_gemm": False})
    hlo_text = compiled.as_text() or ""
    return CompiledProgram(hlo_text, list_kernels(hlo_text), _get_memory_bytes(compiled))


def compile_memory_bytes(function: Callable[..., Any], arguments: Sequence[Any]) -> int:
    """Compiles for the devices in the shardings of `arguments`, and returns the memory use of each."""
    with _disable_persistent_cache():
        return _get_memory_bytes(_ensure_jitted(function).lower(*arguments).compile())


def lower_to_stablehlo(function: Callable[..., Any], arguments: Sequence[Any], platform: str) -> str:
    """Returns the StableHLO text of `function(*arguments)` for `platform`. It needs no plugin."""
    with override_target_platform(platform):
        return _ensure_jitted(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def count_collectives(stablehlo_text: str) -> dict[str, float]:
    """Returns the number of collectives of each kind, and the megabytes that each device all-reduces."""
    result_types = _ALL_REDUCE_RESULT.findall(stablehlo_text)
    reduced_bytes = sum(
        math.prod(map(int, re.findall(r"\d+", dimensions))) * int(bits) // 8
        for dimensions, bits in _TENSOR_TYPE.findall(" ".join(result_types))
    )
    return {
        "all_reduces": len(result_types),
        "all_reduce_mb": reduced_bytes / 1e6,
        "all_gathers": stablehlo_text.count("stablehlo.all_gather"),
        "reduce_scatters": stablehlo_text.count("stablehlo.reduce_scatter"),
    }


def _ensure_jitted(function: Callable[..., Any]) -> Any:
    """A second `jax.jit` would discard the buffer donation of the first."""
    return function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)


def _get_memory_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns the total size of the arguments, the results and the temporary buffers."""
    memory: Any = compiled.memory_analysis()
    result_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + result_bytes + memory.temp_size_in_bytes


@contextlib.contextmanager
def _disable_persistent_cache() -> Iterator[None]:
    """A compile-only client cannot load a cached executable, and must not store an untuned one."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()
