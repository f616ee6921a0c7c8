"""Runs a function over many examples, in padded batches of a few static shapes.

Examples are split into windows. Each window is processed by one thread on one device, and several windows
are in flight, so that host work, transfers and device work overlap.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from data_prep.execution.parallel import drain_list, get_cpu_count, split_chunks, thread_map
from webseg_jax.engine import devices
from webseg_jax.engine.device_function import DeviceConstants, DeviceFunction
from webseg_jax.engine.devices import Device, PyTree
from webseg_jax.engine.feature_store import ResidentRow

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH_SIZE = 64
MAX_UNBATCHED_COUNT = 2  # A job of at most this many images runs at a batch size of 1.
_BATCH_MEMORY_FRACTION = 0.25  # Of device memory, for the activations of one batch.
_BATCHES_PER_WINDOW = 4
_WINDOWS_PER_DEVICE = 4
_MAX_CPU_WINDOWS = 8


def select_batch_size(bytes_per_example: float, requested_size: int = 0, memory_bytes: int = 0) -> int:
    """Returns `requested_size` if it is not 0, or else the largest power of two that fits device memory.

    The CPU pipeline uses 1: one image already occupies the cores, and more would overflow their caches.
    """
    if requested_size:
        return requested_size
    if not devices.uses_accelerator_pipeline():
        return 1
    available_bytes = _BATCH_MEMORY_FRACTION * (memory_bytes or devices.get_device_memory_bytes())
    return min(2 ** int(math.log2(max(available_bytes / bytes_per_example, 1))), MAX_BATCH_SIZE)


def estimate_network_bytes(image_shape: tuple[int, int]) -> float:
    """Returns an upper estimate of one image's activations in any built-in network at inference.

    The terms are float32 convolution maps, and two float32 attention matrices for each of 12 heads.
    """
    pixel_count = math.prod(image_shape)
    return 1024 * pixel_count + 96 * (pixel_count / 14**2) ** 2


def select_network_batch_size(
    image_shape: tuple[int, int], requested_size: int = 0, memory_bytes: int = 0
) -> int:
    """`select_batch_size` for a network that takes one view of `image_shape`."""
    return select_batch_size(estimate_network_bytes(image_shape), requested_size, memory_bytes)


def map_windows(
    process_window: Callable[[Device, T], Iterable[R]],
    windows: Iterable[T],
    get_size: Callable[[T], int] = lambda _: 0,
    max_size_per_device: float = math.inf,
) -> Iterator[R]:
    """Yields the results of `process_window(device, window)` in order. Devices are assigned round-robin."""
    local_devices = devices.get_inference_devices()
    if devices.uses_accelerator_pipeline():
        thread_count = _WINDOWS_PER_DEVICE * len(local_devices)
    else:
        thread_count = min(get_cpu_count(), _MAX_CPU_WINDOWS)
    results = thread_map(
        lambda task: process_window(*task),
        zip(itertools.cycle(local_devices), windows),
        thread_count,
        get_size=lambda task: get_size(task[1]),
        max_size=max_size_per_device * len(local_devices),
    )
    for window_results in results:
        yield from window_results


def stack_examples(examples: Sequence[PyTree]) -> PyTree:
    """Stacks each leaf along a new first axis. `ResidentRow` leaves are gathered on their device."""

    def stack_leaves(*leaves: PyTree) -> PyTree:
        if isinstance(leaves[0], ResidentRow):
            return leaves[0].shard.take([leaf.row_index for leaf in leaves])
        return np.stack(leaves)

    return jax.tree.map(stack_leaves, *examples)


def pad_rows(rows: Sequence[T], batch_size: int) -> list[T]:
    """Repeats the last row until there are `batch_size` rows."""
    return [*rows, *[rows[-1]] * (batch_size - len(rows))]


def run_batches(
    function: DeviceFunction, device: Device, examples: Sequence[PyTree], batch_size: int
) -> Iterator[tuple[list[int], PyTree]]:
    """Groups `examples` by shape, and yields each batch's example indices with its output on the device.

    A batch of resident features runs on the device that holds them, and any other batch on `device`.
    """
    groups: dict[tuple[Device, Hashable], list[int]] = {}
    for index, example in enumerate(examples):
        leaves, structure = jax.tree.flatten(example)
        shards = [leaf.shard for leaf in leaves if isinstance(leaf, ResidentRow)]
        shapes = [np.shape(leaf) for leaf in leaves if not isinstance(leaf, ResidentRow)]
        batch_device = shards[0].device if shards else device
        groups.setdefault((batch_device, (structure, *shards, *shapes)), []).append(index)
    for (batch_device, _), group in groups.items():
        for indices in split_chunks(group, batch_size):
            batch = stack_examples([examples[index] for index in pad_rows(indices, batch_size)])
            yield indices, function(batch_device, batch)


def fetch_outputs(batches: Iterable[tuple[list[int], PyTree]]) -> list[PyTree]:
    """Transfers the outputs of `run_batches` to the host, and returns one per example, in order."""
    launched_batches = list(batches)
    host_outputs = jax.device_get([output for _, output in launched_batches])
    outputs = {}
    for (indices, _), batch_output in zip(launched_batches, host_outputs, strict=True):
        leaves, structure = jax.tree.flatten(batch_output)
        for row, index in enumerate(indices):
            outputs[index] = jax.tree.unflatten(structure, [leaf[row] for leaf in leaves])
    return [outputs[index] for index in range(len(outputs))]


def peek_is_small_job(items: Iterable[T]) -> tuple[bool, Iterator[T]]:
    """Returns whether there are at most `MAX_UNBATCHED_COUNT` items, and an iterator over all of them."""
    iterator = iter(items)
    first_items = list(itertools.islice(iterator, MAX_UNBATCHED_COUNT + 1))
    return len(first_items) <= MAX_UNBATCHED_COUNT, itertools.chain(drain_list(first_items), iterator)


class BatchedFunction:
    """Applies `function(constants, batch)` to a stream of examples, on all local devices.

    `batch_size` 0 selects the size from device memory, for a network on 448 x 448 images.
    """

    def __init__(
        self, function: Callable[[PyTree, PyTree], PyTree], constants: PyTree = (), batch_size: int = 0
    ) -> None:
        if not isinstance(constants, DeviceConstants):
            host_constants = constants
            constants = DeviceConstants(lambda: host_constants)
        self.device_function = DeviceFunction(function, constants)
        self.batch_size = select_network_batch_size((448, 448), batch_size)

    def __call__(
        self, items: Iterable[tuple[T, list[PyTree]]], batch_size: int = 0
    ) -> Iterator[tuple[T, list[PyTree]]]:
        """Maps (label, examples) to (label, their outputs on the host), in order."""
        is_small_job, items = peek_is_small_job(items)
        batch_size = 1 if is_small_job else batch_size or self.batch_size

        def process_window(device: Device, window: list[tuple[T, list[PyTree]]]) -> list[tuple[T, list]]:
            examples = [example for _, group in window for example in group]
            outputs = iter(fetch_outputs(run_batches(self.device_function, device, examples, batch_size)))
            return [(label, list(itertools.islice(outputs, len(group)))) for label, group in window]

        window_size = batch_size * _BATCHES_PER_WINDOW if batch_size > 1 else 1
        return map_windows(process_window, split_chunks(items, window_size))
