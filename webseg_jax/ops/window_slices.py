"""A sliding window as shifted copies of a map, one per tap, with PyTorch's padding."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.layout import interleave_blocks


def extract_window_slices(
    x: Array, size: int, stride: int, dilation: int = 1, fill_value: float = 0
) -> list[Array]:
    """[B, H, W, C] -> size^2 maps [B, h, w, C], in row-major order of the taps."""
    return _extract_slices(x, size, stride, dilation, fill_value, x.shape[1:3])


def accumulate_window_slices(
    slices: Sequence[Array], size: int, stride: int, dilation: int, map_shape: Sequence[int]
) -> Array:
    """The transpose of `extract_window_slices`: size^2 maps [B, h, w, C] -> [B, *map_shape, C].

    Within each of the map's stride^2 phases, a tap is a shift without stride, so no scatter is needed.
    """
    batch_size, height, width, channel_count = slices[0].shape
    phase_height, phase_width = (-(-length // stride) for length in map_shape)
    zero = jnp.zeros((), slices[0].dtype)
    phases = dict.fromkeys(
        itertools.product(range(stride), repeat=2),
        jnp.zeros((batch_size, phase_height, phase_width, channel_count), zero.dtype),
    )
    shifts_and_phases = [divmod((tap - (size - 1) // 2) * dilation, stride) for tap in range(size)]
    taps = itertools.product(shifts_and_phases, repeat=2)
    for values, ((top, y_phase), (left, x_phase)) in zip(slices, taps, strict=True):
        y_padding = (top, phase_height - height - top, 0)
        x_padding = (left, phase_width - width - left, 0)
        phases[y_phase, x_phase] += lax.pad(values, zero, [(0, 0, 0), y_padding, x_padding, (0, 0, 0)])

    x = interleave_blocks(list(phases.values()), y_axis=2, x_axis=3)
    x = x.reshape(batch_size, stride * phase_height, stride * phase_width, channel_count)
    return x[:, : map_shape[0], : map_shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4, 5))
def _extract_slices(
    x: Array, size: int, stride: int, dilation: int, fill_value: float, map_shape: Sequence[int]
) -> list[Array]:
    padding = (size - 1) // 2 * dilation
    starts = range(0, size * dilation, dilation)
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=fill_value)
    height, width = (length - starts[-1] for length in x.shape[1:3])
    return [
        x[:, top : top + height : stride, left : left + width : stride]
        for top, left in itertools.product(starts, starts)
    ]


_extract_slices.defvjp(
    lambda *arguments: (_extract_slices(*arguments), None),
    lambda size, stride, dilation, fill_value, map_shape, _, gradients: (
        accumulate_window_slices(gradients, size, stride, dilation, map_shape),
    ),
)
