import functools

import jax
import numpy as np
import scipy.ndimage
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from webseg_jax.inference import upsample

TILE_SHAPE = (32, 32)
compute_mask_tiles = jax.jit(functools.partial(upsample.compute_mask_tiles, tile_shape=TILE_SHAPE))


@given(st.integers(0, 999).map(np.random.default_rng), st.tuples(st.integers(9, 64), st.integers(9, 64)))
def test_compute_mask_tiles_equals_argmax_of_resized_scores(rng, shape):
    source_shapes = rng.integers(1, 8, size=(2, 2), dtype=np.int32)
    scores = [
        scipy.special.softmax(3 * rng.normal(size=(2, 6, 7, 7)), 1).astype(np.float32) for _ in range(2)
    ]
    classes = rng.permutation(6)[:4].astype(np.int32)
    tile = {
        "row_index": np.int32(1),
        "channel_indices": classes,
        "labels": classes,
        "source_shapes": source_shapes,
        "target_shape": np.int32(shape),
    }
    tiles = {name: np.stack([value] * 4) for name, value in tile.items()}
    masks = compute_mask_tiles(scores, tiles | {"offset": np.int32([[0, 0], [0, 32], [32, 0], [32, 32]])})
    actual = np.block([[masks[0], masks[1]], [masks[2], masks[3]]])[: shape[0], : shape[1]]

    resized_views = [
        scipy.ndimage.zoom(
            view[1, classes, :height, :width],
            (1, shape[0] / height, shape[1] / width),
            order=1,
            grid_mode=True,
            mode="nearest",
        )
        for view, (height, width) in zip(scores, source_shapes.tolist(), strict=True)
    ]
    assert (actual == classes[sum(resized_views).argmax(0)]).mean() > 0.995
