"""Maps a configured compute dtype to the fastest one that the target supports in hardware."""

import functools
import pathlib

from webseg_jax.ops.platform import get_target

_CPU_BFLOAT16_FLAGS = frozenset({"avx512_bf16", "amx_bf16"})
_MIN_BFLOAT16_CAPABILITY = (8, 0)  # Ampere.
_MIN_FLOAT16_CAPABILITY = (7, 0)  # Volta, the first architecture with tensor cores.


def resolve_compute_dtype(dtype: str, allow_float16: bool = False) -> str:
    """Returns the dtype to compute in on the current target when `dtype` is configured.

    "float32" is always kept. "bfloat16" is kept if the target has bfloat16 units. Otherwise it becomes
    "float16" on a GPU with tensor cores if `allow_float16` is set, and "float32" in all other cases.
    Set `allow_float16` only for inference whose values stay below 65504: gradients would need loss scaling.
    """
    target = get_target()
    if dtype == "float32" or (target.platform == "cpu" and not _cpu_supports_bfloat16()):
        return "float32"
    if not target.compute_capability or target.compute_capability >= _MIN_BFLOAT16_CAPABILITY:
        return dtype
    return "float16" if allow_float16 and target.compute_capability >= _MIN_FLOAT16_CAPABILITY else "float32"


@functools.cache
def _cpu_supports_bfloat16() -> bool:
    cpu_info = pathlib.Path("/proc/cpuinfo")
    return cpu_info.exists() and not _CPU_BFLOAT16_FLAGS.isdisjoint(cpu_info.read_text().split())
