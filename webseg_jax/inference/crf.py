"""The predictor's dense CRF: a few padded image shapes, and only the classes that can win a pixel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.inference import upsample
from webseg_jax.ops import crf
from webseg_jax.settings import CrfSettings

# A model's CRF settings are for images of about this size, so larger images are refined at this size.
MAX_GUIDE_SIZE = 640
MAX_CLASS_COUNT = 33  # In one image.

_MIN_PROBABILITY = 1e-5
_EXCLUDED_LOG_ODDS = -1e4
_BUCKET_WIDTHS = (64, 256, 512, 640, 768, 1024, 1280, 1536, 2048)


def round_class_count(class_count: int) -> int:
    """Rounds up to 5, 9, 17, 33...: the CRF filters all classes but one, in whole vectors."""
    return 1 + max(1 << max(class_count - 2, 0).bit_length(), 4)


def select_bucket_shape(short_side: int, long_side: int) -> tuple[int, int]:
    """Returns the padded (height, width) for an image in landscape orientation."""
    width = next((width for width in _BUCKET_WIDTHS if width >= long_side), -(-long_side // 1024) * 1024)
    heights = (width * 3 // 4, width) if width <= 1024 else (16, *range(256, width + 1, 256))
    return next(height for height in heights if height >= short_side), width


def compute_log_odds(
    scores: Sequence[Array], rows: dict[str, Array], *, bucket_shape: tuple[int, int]
) -> Array:
    """Returns the CRF's unary term [B, K - 1, *bucket_shape]: log-odds against each row's first class.

    `scores` has each view's probabilities [N, C, h, w]. `rows` holds, for each of the B images: `row_index`
    into N, `channel_indices` [K] into C, `is_excluded` [K], `source_shapes` [V, 2] and `target_shape`.
    """

    def compute_row(row: dict[str, Array]) -> Array:
        views = [upsample.gather_planes(view, row["row_index"], row["channel_indices"]) for view in scores]
        planes = upsample.average_views(
            views, row["source_shapes"], row["target_shape"], jnp.zeros(2, jnp.int32), bucket_shape
        )
        log_probabilities = jnp.log(jnp.maximum(planes, _MIN_PROBABILITY))
        log_odds = log_probabilities[1:] - log_probabilities[0]
        return jnp.where(row["is_excluded"][1:, None, None], _EXCLUDED_LOG_ODDS, log_odds)

    return jax.vmap(compute_row)(rows)


def refine_log_odds(guides: Array, log_odds: Array, shapes: Array, *, settings: CrfSettings) -> Array:
    """Runs the CRF, and returns scores [B, K, H, W] whose first plane, the reference class, is zero."""
    return jnp.pad(crf.run_mean_field(guides, log_odds, shapes, settings), [(0, 0), (1, 0), (0, 0), (0, 0)])
