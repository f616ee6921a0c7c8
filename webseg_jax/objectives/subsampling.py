"""Trains a per-position head on a subset of the positions, as neighbouring features are nearly redundant."""

import jax
from jax import Array

from webseg_jax.objectives.base import Batch

_RANDOM_SITE = 1000  # Dropout folds smaller numbers into the same keys.


def subsample_positions(batch: Batch, keys: Array, stride: int) -> Batch:
    """Keeps every `stride`-th row and column of the feature map and the mask, from a random offset."""
    stride = min(stride, batch["mask"].shape[1])

    def subsample_example(feature_map: Array, mask: Array, key: Array) -> tuple[Array, Array]:
        row, column = jax.random.randint(jax.random.fold_in(key, _RANDOM_SITE), (2,), 0, stride)
        size = len(mask) // stride

        def take_grid(array: Array) -> Array:
            cells = array[: size * stride, : size * stride].reshape(size, stride, size, stride, -1)
            return cells[:, row, :, column].reshape(size, size, *array.shape[2:])

        return take_grid(feature_map), take_grid(mask)

    feature_map, mask = jax.vmap(subsample_example)(batch["features"]["map"], batch["mask"], keys)
    return batch | {"features": batch["features"] | {"map": feature_map}, "mask": mask}
