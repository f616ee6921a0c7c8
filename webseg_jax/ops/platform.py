"""Kernel dispatch: the target device, the reference switch and the tunable kernel choices.

All three are read while a function is traced. They are thread-local, and part of the cache key of
`jax.jit`, so a function that was traced for one target is traced again for another.
"""

import contextlib
import dataclasses
from typing import Any, Literal

import jax


@dataclasses.dataclass(frozen=True)
class Target:
    """The kind of device that a program is traced for."""

    platform: str  # "cpu", "cuda", "rocm" or "tpu"
    compute_capability: tuple[int, ...] = ()  # (major, minor) of a CUDA device; () if unknown.


@dataclasses.dataclass(frozen=True)
class KernelChoices:
    """Equivalent implementations that `webseg bench --tune` selects among. "auto" is the target's default."""

    # Accelerators: 1 x 1 convolutions as "matmul", or as XLA's convolution.
    pointwise_conv: Literal["auto", "matmul"] = "auto"
    # "matmul" skips the padding of a large dilation, and is the CPU's default. "convolution" does not, and is
    # an accelerator's default. "space_to_batch" is like it, with an undilated kernel gradient.
    dilated_conv: Literal["auto", "matmul", "convolution", "space_to_batch"] = "auto"
    space_to_depth: bool = False  # Accelerators: an RGB convolution at stride 2 runs on 2 x 2 pixel blocks.
    sliced_max_pool: bool = False  # Accelerators: max pooling is a maximum of shifted maps, as on a CPU.
    winograd: bool = True  # CPU: large 3 x 3 convolutions use Winograd's algorithm.
    attention: Literal["auto", "xla", "cudnn"] = "auto"
    triton_gemm: bool = False  # CUDA: XLA may generate matrix products with Triton instead of calling cuBLAS.
    command_buffers: bool = True  # CUDA: XLA may launch kernels as CUDA graphs.
    steps_per_dispatch: int = 0  # Applies if `engine.steps_per_dispatch` is 0. 0 selects it automatically.


_target_override = jax.make_user_context(None)
_reference_kernels = jax.make_user_context(False)
_kernel_choices = jax.make_user_context(KernelChoices())


def get_target() -> Target:
    """Returns the overriding target, or else that of the default backend."""
    if _target_override.value is not None:
        return _target_override.value
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return Target(device.platform)
    if "rocm" in device.client.platform_version.lower():
        return Target("rocm")
    return Target("cuda", tuple(map(int, device.compute_capability.split("."))))


def is_cpu_target() -> bool:
    return get_target().platform == "cpu"


def get_kernel_platform() -> str:
    """Returns the platform whose kernels an operation must use, or "reference" for its standard form."""
    return "reference" if _reference_kernels.value else get_target().platform


def is_accelerator_kernel_target() -> bool:
    return get_kernel_platform() not in ("cpu", "reference")


def get_kernel_choices() -> KernelChoices:
    """Returns the current choices. The defaults, which reference kernels use, are the standard forms."""
    return KernelChoices() if _reference_kernels.value else _kernel_choices.value


def get_compiler_options() -> dict[str, Any]:
    """Returns the XLA options for the target and the kernel choices."""
    platform = get_target().platform
    choices = get_kernel_choices()
    options: dict[str, Any] = {}
    if platform == "cpu":
        options["xla_cpu_prefer_vector_width"] = 512
    if platform == "cuda" and not choices.triton_gemm:
        options["xla_gpu_enable_triton_gemm"] = False
    if platform == "cuda" and not choices.command_buffers:
        options["xla_gpu_enable_command_buffer"] = ""
    return options


def override_target_platform(
    platform: str, compute_capability: tuple[int, ...] = ()
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which functions are traced for another device, for cross-compilation."""
    return _target_override(Target(platform, compute_capability))


def use_reference_kernels() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which every operation is traced as its standard, portable JAX form."""
    return _reference_kernels(True)


def use_kernel_choices(choices: KernelChoices) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which functions are traced and compiled with `choices`."""
    return _kernel_choices(choices)
