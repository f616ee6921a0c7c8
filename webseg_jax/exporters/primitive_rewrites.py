"""Replaces the JAX primitives that jax2onnx lacks, or converts to operators that are invalid or slow."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core


def rewrite_primitives(function: Callable[[Array], Any]) -> Callable[[Array], list[Array]]:
    """Returns an equivalent of `function` that has the rewritten primitives, and flat outputs."""
    return lambda x: _evaluate_jaxpr(jax.make_jaxpr(function)(x), x)


def _evaluate_jaxpr(closed_jaxpr: core.ClosedJaxpr, *arguments: Array) -> list[Array]:
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed_jaxpr.consts, *arguments], strict=True))

    def read_values(variables: Sequence[Any]) -> list[Any]:
        return [
            variable.val if isinstance(variable, core.Literal) else values[variable] for variable in variables
        ]

    for equation in jaxpr.eqns:
        evaluate = _REWRITES.get(equation.primitive.name, equation.primitive.bind)
        outputs = evaluate(*read_values(equation.invars), **equation.params)
        values.update(zip(equation.outvars, jax.tree.leaves(outputs), strict=True))
    return read_values(jaxpr.outvars)


def _inline_call(*operands: Array, **parameters: Any) -> list[Array]:
    return _evaluate_jaxpr(parameters.get("call_jaxpr") or parameters["jaxpr"], *operands)


def _rewrite_branches(index: Array, *operands: Array, branches: Sequence[core.ClosedJaxpr], **_: Any) -> Any:
    return lax.switch(index, [functools.partial(_evaluate_jaxpr, branch) for branch in branches], *operands)


def _compute_matmul(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Array:
    """`dot_general` as [*batch, M, K] @ [*batch, K, N]. Other layouts become Einsum, which is slower."""
    (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = dimension_numbers
    batch_shape = [lhs.shape[axis] for axis in lhs_batch]

    def flatten_operand(
        x: Array, batch_axes: Sequence[int], contracted_axes: Sequence[int]
    ) -> tuple[Array, list[int]]:
        """Returns [*batch, free, contracted], and the shape of the free axes."""
        free_axes = [axis for axis in range(x.ndim) if axis not in (*batch_axes, *contracted_axes)]
        free_shape = [x.shape[axis] for axis in free_axes]
        contracted_size = math.prod(x.shape[axis] for axis in contracted_axes)
        x = lax.transpose(x, (*batch_axes, *free_axes, *contracted_axes))
        return x.reshape(*batch_shape, math.prod(free_shape), contracted_size), free_shape

    lhs, lhs_free_shape = flatten_operand(lhs, lhs_batch, lhs_contracted)
    rhs, rhs_free_shape = flatten_operand(rhs, rhs_batch, rhs_contracted)
    batch_axes = tuple(range(len(batch_shape)))
    dimension_numbers = ((lhs.ndim - 1,), (rhs.ndim - 2,)), (batch_axes, batch_axes)
    product = lax.dot_general(lhs, rhs.mT, dimension_numbers, preferred_element_type=preferred_element_type)
    return product.reshape(*batch_shape, *lhs_free_shape, *rhs_free_shape)


def _reduce_window_slices(
    combine: Callable[[Array, Array], Array], identity: float, x: Array, **parameters: Any
) -> Array:
    """`reduce_window` from slices. jax2onnx would pool over all axes, and ONNX Runtime allows three."""
    if set(parameters["base_dilation"] + parameters["window_dilation"]) != {1}:
        raise NotImplementedError("dilated pooling")
    x = lax.pad(x, np.array(identity, x.dtype), [(low, high, 0) for low, high in parameters["padding"]])
    windows = zip(parameters["window_dimensions"], parameters["window_strides"], strict=True)
    for axis, (size, stride) in enumerate(windows):
        if (size, stride) != (1, 1):
            length = x.shape[axis] - size + 1
            slices = [lax.slice_in_dim(x, start, start + length, stride, axis) for start in range(size)]
            x = functools.reduce(combine, slices)
    return x


def _concatenate_nonempty(*arrays: Array, dimension: int) -> Array:
    """`jnp.pad` creates empty arrays, but a length of 0 in ONNX's Reshape means the input's length."""
    return lax.concatenate([x for x in arrays if x.shape[dimension] != 0], dimension)


def _stack_arrays(*arrays: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)


def _unstack_array(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


_REWRITES: dict[str, Callable[..., Any]] = {
    "jit": _inline_call,  # With jax 0.12, jax2onnx fails on `jit`, so the other rewrites call only `lax`.
    "custom_jvp_call": _inline_call,
    "custom_vjp_call": _inline_call,
    "cond": _rewrite_branches,
    "concatenate": _concatenate_nonempty,
    "stack": _stack_arrays,
    "unstack": _unstack_array,
    "dot_general": _compute_matmul,
    "reduce_window_max": functools.partial(_reduce_window_slices, lax.max, -math.inf),
    "reduce_window_sum": functools.partial(_reduce_window_slices, lax.add, 0),
}
