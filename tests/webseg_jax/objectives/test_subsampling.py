import jax
import numpy as np
import pytest

from webseg_jax.objectives.subsampling import subsample_positions


@pytest.mark.parametrize(("size", "stride"), [(6, 2), (7, 3)])
def test_subsample_positions_keeps_aligned_grids_at_every_offset(size, stride):
    positions = np.tile(np.arange(size * size).reshape(size, size), (64, 1, 1))
    batch = {"features": {"map": np.stack([positions, -positions], -1)}, "mask": positions}
    result = jax.jit(subsample_positions, static_argnums=2)(
        batch, jax.random.split(jax.random.key(0), 64), stride
    )
    masks = np.asarray(result["mask"])
    np.testing.assert_array_equal(result["features"]["map"], np.stack([masks, -masks], -1))
    offsets = [divmod(int(mask[0, 0]), size) for mask in masks]
    assert len(set(offsets)) == stride**2
    count = size // stride
    for mask, (row, column) in zip(masks, offsets, strict=True):
        np.testing.assert_array_equal(mask, positions[0, row::stride, column::stride][:count, :count])
