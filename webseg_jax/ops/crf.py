"""Mean-field inference in the fully connected CRF of Krähenbühl and Koltun (2011), as in their code.

    Q <- softmax(logits + sum_m w_m D_m^-1/2 K_m D_m^-1/2 Q),   D_m = diag(K_m 1)

K_m is a Gaussian of position (the smoothness kernel) or of position and colour (the bilateral kernel).
Both include the self term.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from webseg_jax.ops import cluster_filter, lattice
from webseg_jax.ops.exponential import exp_clipped
from webseg_jax.ops.fusion import materialize
from webseg_jax.ops.platform import get_kernel_platform
from webseg_jax.settings import CrfSettings

# Maps values to K values, for one Gaussian kernel K.
GaussianFilter = Callable[[Array], Array]

_SMOOTHING_RADIUS_IN_SIGMAS = 2.5
_MAX_SMALL_WEIGHT = 20
_MIN_RENUMBERED_PLANE_COUNT = 16  # A row of this many float32 values fills a cache line.
# Coefficients of the R2 low-discrepancy sequence: any small patch of pixels covers [0, 1) evenly.
_DITHER_X, _DITHER_Y = 0.7548777, 0.5698403


def run_exact_mean_field(
    guide: Array, logits: Array, settings: CrfSettings, kernel_dtype: DTypeLike = jnp.float32
) -> Array:
    """Maps colours [B, h, w, 3] and logits [B, h, w, C] to Q, for grids up to about 64 x 64.

    The sum of both kernels is a dense [B, h w, h w] matrix, stored as `kernel_dtype`.
    """
    batch_size, height, width, class_count = logits.shape

    def build_spatial_kernel(sigma: float) -> Array:
        return jnp.kron(_build_gaussian_matrix(height, sigma), _build_gaussian_matrix(width, sigma))

    def normalize_kernel(kernel: Array) -> Array:
        scales = lax.rsqrt(kernel.sum(-1))
        return scales[..., :, None] * kernel * scales[..., None, :]

    # Distances come from differences, as a matrix product would lose them to rounding.
    channels = jnp.moveaxis(guide.reshape(batch_size, -1, 3), -1, 0) / settings.sigma_rgb
    colour_kernel = jnp.exp(-0.5 * sum((channel[:, :, None] - channel[:, None]) ** 2 for channel in channels))
    pairwise = settings.smooth_weight * normalize_kernel(build_spatial_kernel(settings.smooth_sigma))
    pairwise += settings.weight * normalize_kernel(colour_kernel * build_spatial_kernel(settings.sigma_xy))
    pairwise = pairwise.astype(kernel_dtype)
    precision = "highest" if pairwise.dtype == jnp.float32 else None
    unary = logits.reshape(batch_size, -1, class_count)
    q = jax.nn.softmax(unary)
    for _ in range(settings.iterations):
        message = jnp.matmul(
            pairwise, q.astype(kernel_dtype), precision=precision, preferred_element_type=jnp.float32
        )
        q = jax.nn.softmax(unary + message)
    return q.reshape(logits.shape)


def run_mean_field(images: Array, log_odds: Array, shapes: Array, settings: CrfSettings) -> Array:
    """Maps uint8 `images` [B, H, W, 3] and `log_odds` [B, K, H, W] to the log-odds of Q, in linear time.

    The odds are relative to one further reference class, which therefore needs no filtering. Image b
    occupies the top left `shapes[b]` = (height, width) pixels. Padding and other images do not affect it.
    Results are clipped to about 75 below the largest at their pixel.
    """
    platform = get_kernel_platform()
    run_form = _run_with_dense_products if platform == "tpu" else _run_on_lattice

    def run_image(example: tuple[Array, Array, Array]) -> Array:
        image, unary, shape = example
        ys, xs = jnp.indices(image.shape[:2])
        return run_form(image, unary, (ys < shape[0]) & (xs < shape[1]), settings)

    if platform == "cpu":  # One image at a time fits the CPU's cache.
        return lax.map(run_image, (images, log_odds, shapes))
    return jax.vmap(run_image)((images, log_odds, shapes))


def _run_on_lattice(image: Array, unary: Array, is_valid: Array, settings: CrfSettings) -> Array:
    """The form for CPUs and GPUs. It works on [H W, K], so that a gather reads contiguous rows."""
    ys, xs = jnp.indices(is_valid.shape).reshape(2, -1)
    features = [
        xs / settings.sigma_xy,
        ys / settings.sigma_xy,
        *(image.reshape(-1, 3) / settings.sigma_rgb).T,
    ]
    vertices = lattice.build_lattice(features, (xs * _DITHER_X + ys * _DITHER_Y) % 1, is_valid.ravel())
    if get_kernel_platform() == "cpu" and len(unary) >= _MIN_RENUMBERED_PLANE_COUNT:
        vertices = lattice.renumber_by_first_point(vertices)
    log_odds = _iterate_mean_field(
        jnp.moveaxis(unary, 0, -1).reshape(-1, len(unary)),
        is_valid.ravel(),
        functools.partial(_smooth_by_shifts, shape=is_valid.shape, sigma=settings.smooth_sigma),
        functools.partial(lattice.apply_gaussian_filter, vertices),
        settings,
        class_axis=1,
    )
    return jnp.moveaxis(log_odds.reshape(*is_valid.shape, -1), -1, 0)


def _run_with_dense_products(image: Array, unary: Array, is_valid: Array, settings: CrfSettings) -> Array:
    """The form for TPUs. It works on [K, H, W], so that pixels fill the vector lanes."""
    clusters = cluster_filter.build_clusters(image, is_valid, settings.sigma_xy, settings.sigma_rgb)
    y_kernel, x_kernel = (_build_gaussian_matrix(size, settings.smooth_sigma) for size in is_valid.shape)
    return _iterate_mean_field(
        unary,
        is_valid,
        lambda values: y_kernel @ values @ x_kernel,
        functools.partial(cluster_filter.apply_gaussian_filter, clusters),
        settings,
        class_axis=0,
    )


def _iterate_mean_field(
    unary: Array,
    is_valid: Array,
    smoothness_filter: GaussianFilter,
    bilateral_filter: GaussianFilter,
    settings: CrfSettings,
    class_axis: int,
) -> Array:
    """Returns the log-odds after the last iteration. `is_valid` has no `class_axis`."""
    add_class_axis = functools.partial(jnp.expand_dims, axis=class_axis)
    mask = is_valid.astype(jnp.float32)

    def compute_scales(gaussian_filter: GaussianFilter) -> Array:
        degrees = gaussian_filter(add_class_axis(mask)).squeeze(class_axis)
        return add_class_axis(materialize(lambda: mask * lax.rsqrt(degrees + 1e-20)))

    kernels = [
        (settings.smooth_weight, smoothness_filter, compute_scales(smoothness_filter)),
        (settings.weight, bilateral_filter, compute_scales(bilateral_filter)),
    ]

    # A message is about as large as its weight. If that cannot overflow exp, the maximum of the unary
    # term stabilizes every iteration's softmax, which saves two passes over the log-odds.
    has_small_messages = abs(settings.smooth_weight) + abs(settings.weight) <= _MAX_SMALL_WEIGHT
    unary_offsets = unary.max(class_axis, initial=0)

    def compute_odds(log_odds: Array) -> tuple[Array, Array]:
        offsets = unary_offsets if has_small_messages else log_odds.max(class_axis, initial=0)
        return exp_clipped(log_odds - add_class_axis(offsets)), offsets

    def update_odds(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        odds, offsets = state
        reference_odds = materialize(lambda: exp_clipped(-offsets))
        inverse_totals = materialize(lambda: 1 / sum(jnp.unstack(odds, axis=class_axis), reference_odds))
        # Log-odds need only the message of Q_k - Q_reference.
        differences = odds - add_class_axis(reference_odds)
        messages = (
            weight * scales * gaussian_filter(differences * (scales * add_class_axis(inverse_totals)))
            for weight, gaussian_filter, scales in kernels
        )
        return compute_odds(sum(messages, unary))

    odds, offsets = lax.fori_loop(0, settings.iterations, update_odds, compute_odds(unary))
    return jnp.log(odds) + add_class_axis(offsets)


def _smooth_by_shifts(values: Array, shape: tuple[int, ...], sigma: float) -> Array:
    """The `GaussianFilter` of position on [H W, K], as weighted sums of shifted rows and then columns."""
    height, width = shape
    plane_count = values.shape[1]
    radius = min(math.ceil(_SMOOTHING_RADIUS_IN_SIGMAS * sigma), max(shape))
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / np.float32(sigma)) ** 2)

    def convolve(array: Array, axis: int, size: int, stride: int) -> Array:
        shifts = (
            lax.slice_in_dim(array, i * stride, (i + size) * stride, axis=axis) for i in range(len(taps))
        )
        return sum(map(jnp.multiply, taps, shifts), jnp.zeros(()))

    # Columns and classes share one axis, so that the inner loops are long enough to vectorize.
    padding = [(radius, radius), (radius, radius), (0, 0)]
    padded = jnp.pad(values.reshape(height, width, -1), padding).reshape(height + 2 * radius, -1)
    y_smoothed = materialize(lambda: convolve(padded, axis=0, size=height, stride=1))
    return materialize(lambda: convolve(y_smoothed, axis=1, size=width, stride=plane_count)).reshape(
        values.shape
    )


def _build_gaussian_matrix(size: int, sigma: float) -> np.ndarray:
    """Returns [size, size]: exp(-(i - j)^2 / (2 sigma^2))."""
    positions = np.arange(size, dtype=np.float32)
    return np.exp(-0.5 * ((positions[:, None] - positions) / np.float32(sigma)) ** 2)
