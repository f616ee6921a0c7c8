"""Frozen features that stay in device memory, sharded over the local devices."""

import dataclasses
import math
import threading
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from data_prep.execution.parallel import split_chunks
from webseg_jax.engine import devices
from webseg_jax.engine.device_function import DeviceFunction, Program, get_device_function
from webseg_jax.engine.devices import Device, PyTree
from webseg_jax.engine.feature_cache import FeatureKey
from webseg_jax.models.layers import DATA_AXIS, Features

_MEMORY_FRACTION = 0.35  # Of each device's memory, for all stores. A store that grows is copied once.

_stores: dict[Hashable, "FeatureStore"] = {}


def take_rows(arrays: PyTree, row_indices: Array) -> PyTree:
    return jax.tree.map(lambda array: jnp.take(array, row_indices, axis=0, mode="clip"), arrays)


def write_rows(arrays: PyTree, batch: PyTree, offset: Array) -> PyTree:
    return jax.tree.map(
        lambda a, rows: jax.lax.dynamic_update_slice_in_dim(a, rows, offset, 0), arrays, batch
    )


def _extend_rows(arrays: PyTree, *, capacity: int) -> PyTree:
    return jax.tree.map(lambda a: jnp.pad(a, [(0, capacity - len(a))] + [(0, 0)] * (a.ndim - 1)), arrays)


class FeatureShard:
    """One device's part of a store: a [capacity, ...] array for each feature."""

    def __init__(self, device: Device, shapes: Features) -> None:
        self.device = device
        self.arrays = {name: np.zeros((1, *shape.shape[1:]), shape.dtype) for name, shape in shapes.items()}
        self.row_count = 0
        self._write_rows = DeviceFunction(write_rows, donate_argnums=(0,))
        self._lock = threading.Lock()  # A write donates `arrays`, so no other thread may read them meanwhile.

    def reallocate(self, capacity: int) -> None:
        with self._lock:
            self.arrays = get_device_function(_extend_rows, capacity=capacity)(self.device, self.arrays)

    def write(self, batch: Features, offset: int) -> None:
        with self._lock:
            self.arrays = self._write_rows(self.device, self.arrays, batch, np.int32(offset))

    def take(self, row_indices: Sequence[int]) -> Features:
        with self._lock:
            return get_device_function(take_rows)(self.device, self.arrays, np.array(row_indices, np.int32))


@dataclasses.dataclass(frozen=True, slots=True)
class ResidentRow:
    """A reference to one image's features in device memory."""

    shard: FeatureShard
    row_index: int


@dataclasses.dataclass(frozen=True)
class Allocation:
    """Consecutive rows of one shard, which one batch fills."""

    shard: FeatureShard
    offset: int
    keys: list[FeatureKey]


@dataclasses.dataclass(frozen=True)
class ResidentFeatures:
    """A store as the training step reads it, with `gather_rows`. Every process holds all rows."""

    arrays: Features  # [device count x capacity, ...], sharded over the mesh.
    row_indices: np.ndarray  # int32 [records, views], counted from this process's first row.


class FeatureStore:
    """The features of one backbone at one input shape. `shapes` has those of a batch of one image."""

    def __init__(self, shapes: Features) -> None:
        self.rows: dict[FeatureKey, ResidentRow] = {}
        self.capacity = 0  # Rows per shard.
        self._shards = [FeatureShard(device, shapes) for device in devices.get_inference_devices()]
        self._row_bytes = count_bytes(shapes)
        self._is_exported = False

    @property
    def bytes_per_device(self) -> int:
        return self.capacity * self._row_bytes

    def reserve(self, row_count: int, batch_size: int) -> bool:
        """Makes room for `row_count` more rows, evicting other stores if needed. Returns whether they fit."""
        used_rows = max(shard.row_count for shard in self._shards)
        # The last batch is padded, and `allocate` may be called twice.
        required_rows = used_rows + math.ceil(row_count / len(self._shards)) + batch_size + 1
        max_bytes = _MEMORY_FRACTION * devices.get_device_memory_bytes()
        max_rows = int(max_bytes // self._row_bytes)
        if required_rows > max_rows:
            return False
        # A power of two lets datasets of similar size share compiled programs.
        capacity = max(min(1 << (required_rows - 1).bit_length(), max_rows), self.capacity)
        other_stores = {key: store for key, store in _stores.items() if store is not self}
        if capacity * self._row_bytes + sum(s.bytes_per_device for s in other_stores.values()) > max_bytes:
            for key in other_stores:
                del _stores[key]
        if capacity > self.capacity or self._is_exported:  # A training step may still use exported arrays.
            self.reallocate(capacity)
        return True

    def reallocate(self, capacity: int) -> None:
        for shard in self._shards:
            shard.reallocate(capacity)
        self.capacity = capacity
        self._is_exported = False

    def allocate(self, keys: Sequence[FeatureKey], batch_size: int) -> list[Allocation]:
        """Assigns reserved rows to `keys`, evenly over the shards. Successive batches alternate devices."""
        allocations = []
        shard_size = max(math.ceil(len(keys) / len(self._shards)), 1)
        for shard, shard_keys in zip(self._shards, split_chunks(keys, shard_size), strict=False):
            for batch_keys in split_chunks(shard_keys, batch_size):
                allocations.append(Allocation(shard, shard.row_count, batch_keys))
                shard.row_count += len(batch_keys)
        return sorted(allocations, key=lambda allocation: allocation.offset)

    def write(self, allocation: Allocation, batch: Features) -> None:
        """Stores a padded batch. Only a shard's last allocation has padding, so it overwrites no row."""
        allocation.shard.write(batch, allocation.offset)
        for row_index, key in enumerate(allocation.keys, allocation.offset):
            self.rows[key] = ResidentRow(allocation.shard, row_index)

    def export(self, keys: Sequence[Sequence[FeatureKey]]) -> ResidentFeatures:
        """Returns the shards as global arrays, without copying, and the row of each of `keys`."""
        mesh = devices.make_mesh()
        sharding = NamedSharding(mesh, devices.BATCH_SHARDED)

        def join_shards(*arrays: Array) -> Array:
            shape = (mesh.size * self.capacity, *arrays[0].shape[1:])
            return jax.make_array_from_single_device_arrays(shape, sharding, list(arrays))

        def get_row_index(key: FeatureKey) -> int:
            row = self.rows[key]
            return self._shards.index(row.shard) * self.capacity + row.row_index

        self._is_exported = True
        return ResidentFeatures(
            jax.tree.map(join_shards, *(shard.arrays for shard in self._shards)),
            np.array([list(map(get_row_index, record_keys)) for record_keys in keys], np.int32),
        )


def count_bytes(shapes: Features) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes.values())


def get_feature_store(key: Hashable, shapes: Features) -> FeatureStore:
    """Returns the process-wide store for `key`, so that the stages of a run share their features."""
    key = key, tuple(devices.get_inference_devices())
    if key not in _stores:
        _stores[key] = FeatureStore(shapes)
    return _stores[key]


def clear_feature_stores() -> None:
    _stores.clear()


def gather_rows(arrays: Features, row_indices: Array) -> Features:
    """Inside `shard_map`: returns this device's rows [B] of `ResidentFeatures.arrays`.

    Each device looks up the requested rows that it holds, and a reduce-scatter among the devices of one
    process delivers them. Every sum has one nonzero term, so the values are exact.
    """
    device_count = jax.lax.axis_size(DATA_AXIS)
    group_size = device_count // jax.process_count()
    if group_size == 1:
        return take_rows(arrays, row_indices)
    groups = np.arange(device_count).reshape(-1, group_size).tolist()
    capacity = len(arrays["map"])
    requested_rows = jax.lax.all_gather(row_indices, DATA_AXIS, axis_index_groups=groups, tiled=True)
    local_rows = requested_rows - jax.lax.axis_index(DATA_AXIS) % group_size * capacity
    is_local = (local_rows >= 0) & (local_rows < capacity)

    def deliver_rows(rows: Array) -> Array:
        rows = jnp.where(jnp.expand_dims(is_local, range(1, rows.ndim)), rows, 0)
        return jax.lax.psum_scatter(rows, DATA_AXIS, axis_index_groups=groups, tiled=True)

    return jax.tree.map(deliver_rows, take_rows(arrays, local_rows))


def with_batch_size(shapes: PyTree, batch_size: int) -> PyTree:
    """Returns `ShapeDtypeStruct`s like `shapes` whose first axis has the length `batch_size`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), shapes)


def list_store_programs(shapes: Features, batch_size: int, capacity: int = 2048) -> list[Program]:
    arrays = with_batch_size(shapes, capacity)
    batch = with_batch_size(shapes, batch_size)
    return [
        Program(
            "store-write",
            jax.jit(write_rows, donate_argnums=0),
            (arrays, batch, jax.ShapeDtypeStruct((), np.int32)),
        ),
        Program("store-read", take_rows, (arrays, jax.ShapeDtypeStruct((batch_size,), np.int32))),
    ]
