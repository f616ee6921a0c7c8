"""Runs the kernels of each dispatch target on the CPU, with their gradients."""

import contextlib

import jax
import numpy as np

from webseg_jax.ops import platform


@contextlib.contextmanager
def use_kernels(target, **choices):
    """`target` is "reference" or a platform. "tpu" selects the accelerator kernels, which a CPU can run."""
    is_reference = target == "reference"
    with (
        platform.use_reference_kernels() if is_reference else platform.override_target_platform(target),
        platform.use_kernel_choices(platform.KernelChoices(**choices)),
    ):
        yield


def compute_value_and_gradients(function, *arguments):
    """Returns `function(*arguments)` and its gradients for a fixed random cotangent, all as float32."""

    def evaluate(*arguments):
        y, apply_vjp = jax.vjp(lambda *arguments: function(*arguments).astype("float32"), *arguments)
        return y, *apply_vjp(np.float32(np.random.default_rng(0).normal(size=y.shape)))

    return jax.jit(evaluate)(*arguments)
