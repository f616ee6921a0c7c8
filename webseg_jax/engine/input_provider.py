"""Supplies a network's input: pixels for a fine-tuned backbone, stored features for a frozen one."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from data_prep.datasets.dataset import Record
from data_prep.execution import process_group
from data_prep.execution.parallel import WeightedSemaphore, map_in_shared_pool, split_chunks, thread_map
from data_prep.execution.progress import track_progress
from data_prep.imaging.transforms import LazyImage, View
from webseg_jax.engine import batching, devices, feature_cache, feature_store, tuning
from webseg_jax.engine.batching import BatchedFunction
from webseg_jax.engine.device_function import DeviceConstants, KeyedCache, Program, precompile
from webseg_jax.engine.devices import Device, PyTree
from webseg_jax.engine.feature_cache import FeatureCache, FeatureKey
from webseg_jax.engine.feature_store import Allocation, FeatureStore, ResidentFeatures
from webseg_jax.fingerprint import compute_fingerprint
from webseg_jax.models.layers import Features
from webseg_jax.models.network import SegmentationNetwork, Variables, infer_feature_shapes
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.ops.platform import use_kernel_choices
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.settings import BackboneSettings, EngineSettings

ViewSelector = Callable[[LazyImage], list[View]]

MAX_DECODED_PIXELS = 200_000_000  # Over all threads: 0.6 GB of RGB.

_decode_semaphore = WeightedSemaphore(MAX_DECODED_PIXELS)
_encoders = [KeyedCache()]


@contextlib.contextmanager
def limit_decoded_pixels(image: LazyImage) -> Iterator[None]:
    """A context for reading `image.pixels`. It bounds concurrent decoding, and then frees a large image."""
    with _decode_semaphore.reserve(math.prod(image.shape)):
        yield
        image.release_pixels()


def release_features() -> None:
    """Finishes the background cache writes, and frees the features and encoders in device memory."""
    feature_cache.wait_for_writes()
    feature_store.clear_feature_stores()
    _encoders[0] = KeyedCache()


def cast_for_inference(variables: Variables, dtype: str) -> Variables:
    """Casts matrices to the compute dtype once, so that no call has to convert them."""
    compute_dtype = resolve_compute_dtype(dtype)
    return jax.tree.map(lambda leaf: leaf.astype(compute_dtype) if leaf.ndim == 2 else leaf, variables)


def get_feature_bytes(backbone: BackboneSettings, shape: tuple[int, int]) -> int:
    """Returns the size of the features of one view of `shape`."""
    return feature_store.count_bytes(infer_feature_shapes(backbone, shape)[0])


def encode_images(backbone: BackboneSettings, variables: Variables, images: jax.Array) -> Any:
    return SegmentationNetwork(backbone).apply(variables, images, method="encode_images")


def list_feature_programs(
    backbone: BackboneSettings, shape: tuple[int, int], memory_bytes: int
) -> list[Program]:
    """Returns the programs that compute and store a frozen backbone's features on an accelerator."""
    batch_size = batching.select_network_batch_size(shape, memory_bytes=memory_bytes)
    shapes, variables = infer_feature_shapes(backbone, shape)
    arguments = (
        jax.eval_shape(functools.partial(cast_for_inference, dtype=backbone.dtype), variables),
        jax.ShapeDtypeStruct((batch_size, *shape, 3), np.uint8),
    )
    return [
        Program("features", functools.partial(encode_images, backbone), arguments),
        *feature_store.list_store_programs(shapes, batch_size),
    ]


class InputProvider:
    """Supplies `{"image": pixels}` or `{"features": ...}` for a view of an image.

    Features are stored only for a frozen backbone, with `engine`, and for records that have a content digest.
    They are kept on disk and, on an accelerator, in device memory if they fit.
    """

    def __init__(self, weights: BackboneWeights, engine: EngineSettings | None = None) -> None:
        self.weights = weights
        self.stores_features = engine is not None and weights.settings.frozen
        self._requested_batch_size = engine.inference_batch_size if engine else 0
        self._cache = FeatureCache.open(engine, self._key) if engine and self.stores_features else None
        self._stores: dict[tuple[int, int], FeatureStore] = {}

    @functools.cached_property
    def _key(self) -> str:
        """Identifies the weights, and the source code that decodes, resizes and encodes an image."""
        return compute_fingerprint([self.weights.fingerprint, SegmentationNetwork, View])

    @property
    def encoder(self) -> BatchedFunction:
        """The backbone. Providers of the same weights share it until `release_features`."""
        weights = self.weights
        settings = weights.settings

        def create_encoder() -> BatchedFunction:
            constants = DeviceConstants(lambda: cast_for_inference(weights.variables, settings.dtype))
            with use_kernel_choices(tuning.load_tuned_choices(settings, tuning.FEATURES_WORKLOAD)):
                return BatchedFunction(functools.partial(encode_images, settings), constants)

        if not self.stores_features:
            return create_encoder()
        return _encoders[0].get((self._key, devices.uses_accelerator_pipeline()), create_encoder)

    def get_batch_size(self, shape: tuple[int, int]) -> int:
        return batching.select_network_batch_size(shape, self._requested_batch_size)

    def __call__(self, image: LazyImage, view: View) -> dict[str, Any]:
        """Returns host arrays: the `features` from the disk cache, or else the `image`."""
        if self._cache and image.record.digest:
            features = self._cache.read((image.record.digest, view))
            if features is not None:
                return {"features": features}
        return {"image": view.transform_image(image.pixels)}

    def get_input(self, image: LazyImage, view: View) -> dict[str, Any]:
        """Like `__call__`, but resident features are returned as a reference, for `run_batches`."""
        store = self._stores.get(view.shape)
        row = store.rows.get((image.record.digest, view)) if store else None
        return {"features": row} if row else self(image, view)

    def iterate_inputs(self, records: Sequence[Record], view: View) -> Iterator[dict[str, Any]]:
        """Populates the cache, and yields each record's `get_input`."""
        self.populate_cache(records, lambda _: [view])

        def load_input(record: Record) -> dict[str, Any]:
            with limit_decoded_pixels(image := LazyImage(record)):
                return self.get_input(image, view)

        store = self._stores.get(view.shape)
        if store and all((record.digest, view) in store.rows for record in records):
            return ({"features": store.rows[record.digest, view]} for record in records)
        return thread_map(load_input, records, self._cache.io_thread_count if self._cache else 0)

    def iterate_features(self, records: Sequence[Record], view: View) -> Iterator[PyTree]:
        """Yields each record's features, for a `BatchedFunction`. Those that are not stored are computed."""
        inputs = self.iterate_inputs(records, view)
        for chunk in split_chunks(inputs, batching.MAX_BATCH_SIZE):
            yield from self.compute_missing_features(chunk)

    def compute_missing_features(self, inputs: Sequence[dict[str, Any]]) -> list[PyTree]:
        """Returns each input's `features`, or the host features of its `image`."""
        images = [item["image"] for item in inputs if "image" in item]
        if not images:
            return [item["features"] for item in inputs]
        results = self.encoder(
            ((None, [image]) for image in images), self.get_batch_size(images[0].shape[:2])
        )
        computed = iter([features for _, (features,) in results])
        return [next(computed) if "image" in item else item["features"] for item in inputs]

    def populate_cache(self, records: Sequence[Record], select_views: ViewSelector) -> None:
        """Computes and stores the missing features. All processes call it, and each computes one shard."""
        if self.stores_features:
            process_group.map_shards(lambda shard: self._populate_locally(shard, select_views), records)

    def get_resident_features(self, records: Sequence[Record], views: list[View]) -> ResidentFeatures | None:
        """Returns the features of all `records` in device memory, or None if they must be streamed.

        All processes call it. `views` have one shape.
        """
        self.populate_cache(records, lambda _: views)
        if not (self.stores_features and devices.uses_accelerator_pipeline()):
            return None
        store = self._get_store(views[0].shape)
        fits = self._populate_store(store, {(r.digest, view): r for r in records for view in views})
        capacities = process_group.get_process_group().all_gather(store.capacity if fits else 0)
        if not all(capacities):
            feature_cache.wait_for_writes()
            return None
        if max(capacities) > store.capacity:
            store.reallocate(max(capacities))
        return store.export([[(record.digest, view) for view in views] for record in records])

    def _get_store(self, shape: tuple[int, int]) -> FeatureStore:
        shapes, _ = infer_feature_shapes(self.weights.settings, shape)
        self._stores[shape] = feature_store.get_feature_store((self._key, shape), shapes)
        return self._stores[shape]

    def _populate_locally(self, records: Sequence[Record], select_views: ViewSelector) -> None:
        records_by_shape: dict[tuple[int, int], dict[FeatureKey, Record]] = collections.defaultdict(dict)
        for record in records:
            for view in select_views(LazyImage(record)) if record.digest else ():
                records_by_shape[view.shape][record.digest, view] = record
        for shape, records_by_key in records_by_shape.items():
            is_resident = devices.uses_accelerator_pipeline() and self._populate_store(
                self._get_store(shape), records_by_key
            )
            if not is_resident:
                self._populate_disk(shape, records_by_key)
        if jax.process_count() > 1:  # The other processes read this one's entries next.
            feature_cache.wait_for_writes()

    def _count_storable(self, shape: tuple[int, int], entry_count: int) -> int:
        if not (self._cache and entry_count):
            return 0
        return self._cache.count_storable(entry_count, get_feature_bytes(self.weights.settings, shape))

    def _populate_disk(self, shape: tuple[int, int], records_by_key: dict[FeatureKey, Record]) -> None:
        if (cache := self._cache) is None:
            return
        feature_cache.wait_for_writes()
        keys = cache.find_missing(list(records_by_key))
        keys = keys[: self._count_storable(shape, len(keys))]
        if not keys:
            return
        self.precompile_encoder(shape, len(keys))
        inputs = thread_map(
            lambda key: (key, [_load_view(records_by_key[key], key[1])]), keys, cache.io_thread_count
        )
        results = self.encoder(inputs, self.get_batch_size(shape))
        writes = thread_map(lambda result: cache.write(result[0], *result[1]), results, cache.io_thread_count)
        collections.deque(track_progress(writes, "features", len(keys)), maxlen=0)

    def precompile_encoder(self, shape: tuple[int, int], image_count: int) -> None:
        """Starts loading and compiling the backbone in the background."""
        batch_size = 1 if image_count <= batching.MAX_UNBATCHED_COUNT else self.get_batch_size(shape)
        images = jax.ShapeDtypeStruct((batch_size, *shape, 3), np.uint8)
        for device in devices.get_inference_devices()[: math.ceil(image_count / batch_size)]:
            precompile(functools.partial(self.encoder.device_function.compile, device, images))

    def _populate_store(self, store: FeatureStore, records_by_key: dict[FeatureKey, Record]) -> bool:
        """Fills `store` from the disk cache and the encoder. Returns False if the features do not fit."""
        keys = [key for key in records_by_key if key not in store.rows]
        if not keys:
            return True
        shape = keys[0][1].shape
        batch_size = self.get_batch_size(shape)
        if not store.reserve(len(keys), batch_size):
            return False
        uncached_keys = self._cache.find_missing(keys) if self._cache else keys
        cached_keys = list(itertools.filterfalse(set(uncached_keys).__contains__, keys))
        storable_keys = set(uncached_keys[: self._count_storable(shape, len(uncached_keys))])
        encode = self.encoder.device_function
        if uncached_keys:
            self.precompile_encoder(shape, max(len(uncached_keys), batch_size))

        def upload_batch(_: Device, allocation: Allocation) -> list[Any]:
            inputs = map_in_shared_pool(
                lambda key: self(LazyImage(records_by_key[key]), key[1]), allocation.keys
            )
            features = batching.pad_rows(self.compute_missing_features(inputs), batch_size)
            store.write(allocation, batching.stack_examples(features))
            return allocation.keys

        def encode_batch(_: Device, allocation: Allocation) -> list[Any]:
            images = map_in_shared_pool(lambda key: _load_view(records_by_key[key], key[1]), allocation.keys)
            features: Features = encode(
                allocation.shard.device, np.stack(batching.pad_rows(images, batch_size))
            )
            store.write(allocation, features)
            if self._cache and storable_keys.issuperset(allocation.keys):
                self._cache.write_in_background(allocation.keys, features)
            return allocation.keys

        for fill_batch, batch_keys in (upload_batch, cached_keys), (encode_batch, uncached_keys):
            results = batching.map_windows(fill_batch, store.allocate(batch_keys, batch_size))
            collections.deque(track_progress(results, "features", len(batch_keys)), maxlen=0)
        return True


def _load_view(record: Record, view: View) -> np.ndarray:
    with limit_decoded_pixels(image := LazyImage(record)):
        return view.transform_image(image.pixels)
