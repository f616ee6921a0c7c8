"""Matrix products, convolutions and biases. Each result has the dtype of the input `x`."""

from jax import Array

from webseg_jax.ops import accelerator_linear
from webseg_jax.ops.accelerator_linear import standard_conv
from webseg_jax.ops.cpu import conv as cpu_conv
from webseg_jax.ops.cpu import matmul as cpu_matmul
from webseg_jax.ops.cpu.normalization import scale_and_shift
from webseg_jax.ops.platform import get_kernel_choices, get_kernel_platform
from webseg_jax.ops.sparse_conv import is_sparse_conv, sparse_conv


def matmul(x: Array, w: Array) -> Array:
    """[..., K] x [K, N] -> [..., N]."""
    if get_kernel_platform() == "cpu":
        return cpu_matmul.matmul(x, w)
    return x @ w.astype(x.dtype)


def conv(x: Array, w: Array, stride: int = 1, dilation: int = 1) -> Array:
    """[B, H, W, I] x [k, k, I, O] -> [B, ceil(H / stride), ceil(W / stride), O], for odd k.

    Padding is symmetric, as in PyTorch.
    """
    if get_kernel_platform() == "cpu":
        return cpu_conv.conv(x, w, stride, dilation)
    choices = get_kernel_choices()
    if choices.pointwise_conv == "matmul" and len(w) == 1:
        return matmul(x[:, ::stride, ::stride], w[0, 0])
    if choices.dilated_conv == "matmul" and is_sparse_conv(x.shape[1:3], len(w), stride, dilation):
        return sparse_conv(x, w, dilation, matmul)
    w = accelerator_linear.cast_kernel(w, x.dtype)
    if choices.space_to_depth and (stride, dilation) == (2, 1) and x.shape[-1] == 3:
        return accelerator_linear.space_to_depth_conv(x, w)
    if choices.dilated_conv == "space_to_batch" and stride == 1 and dilation > 1:
        return accelerator_linear.dilated_conv(x, w, dilation)
    return standard_conv(x, w, stride, dilation)


def depthwise_conv(x: Array, w: Array, stride: int = 1, dilation: int = 1) -> Array:
    """`conv` of each channel separately, with w [k, k, 1, C]."""
    if get_kernel_platform() == "cpu":
        return cpu_conv.depthwise_conv(x, w, stride, dilation)
    return standard_conv(x, w.astype(x.dtype), stride, dilation, group_count=x.shape[-1])


def add_bias(x: Array, bias: Array) -> Array:
    """[..., N] + [N]."""
    if get_kernel_platform() == "cpu":
        return scale_and_shift(x, None, bias)
    if get_kernel_platform() == "reference":
        return x + bias.astype(x.dtype)
    return accelerator_linear.add_bias(x, bias)
