import numpy as np
import pytest

from webseg_jax.engine import batching


def test_batched_function_returns_outputs_in_order_for_mixed_shapes(accelerator_pipeline, single_device):
    rng = np.random.default_rng(0)
    items = [(index, [rng.random(2 + index % 2, np.float32)] * (1 + index % 3)) for index in range(23)]
    function = batching.BatchedFunction(lambda scale, batch: scale * batch, np.float32(2), batch_size=2)
    for (label, outputs), (expected_label, examples) in zip(function(items), items, strict=True):
        assert label == expected_label
        np.testing.assert_array_equal(outputs, 2 * np.array(examples))


@pytest.mark.parametrize(("memory_gb", "expected"), [(0.1, 1), (12, 8), (60, 32), (1000, 64)])
def test_select_batch_size_follows_device_memory(accelerator_pipeline, memory_gb, expected):
    assert batching.select_batch_size(3e8, memory_bytes=memory_gb * 1e9) == expected
    assert batching.select_batch_size(3e8, requested_size=5, memory_bytes=memory_gb * 1e9) == 5
