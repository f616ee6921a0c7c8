"""The training input pipeline. A batch depends only on the seed and the step, so any step can be resumed."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from data_prep.datasets.dataset import Dataset
from data_prep.datasets.image_readers import Augmentation, AugmentedImageReader, SourceWindowReader
from data_prep.datasets.mask_cache import MaskCache
from data_prep.datasets.sampling import BatchBuilder, InputReader, InterleavedSampler
from data_prep.execution import process_group
from data_prep.execution.parallel import get_cpu_count, thread_map
from data_prep.storage import object_store
from webseg_jax.engine import devices
from webseg_jax.engine.feature_readers import ResidentFeatureReader, StreamedFeatureReader
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.engine.train_step import RESIDENT_FEATURES_KEY, build_batch_layout
from webseg_jax.models.network import infer_feature_shapes
from webseg_jax.objectives.base import Batch
from webseg_jax.ops.platform import is_cpu_target
from webseg_jax.settings import EngineSettings, InputSettings, TrainSettings

_MAX_THREAD_COUNT = 16
_MAX_READ_AHEAD_BYTES = 2**31  # Of the batches that threads are building.
_MASK_CACHE_BYTES = 2**29  # Per host.
_IMAGE_CACHE_BYTES = 2**31  # Per host.
_DEVICE_PREFETCH_COUNT = 2
_MAX_AUTOMATIC_STEPS_PER_DISPATCH = 50


class TrainLoader:
    """Loads this host's rows of each global batch, padded with rows of weight 0 to divide among the devices.

    With two streams, each fills half of a batch and repeats independently. The constructor reads no data.
    On the accelerator pipeline, a frozen backbone's features stay in device memory if they fit, and a
    fine-tuned backbone's images are augmented on the device.
    """

    def __init__(
        self,
        streams: tuple[Dataset, ...],
        provider: InputProvider,
        input_settings: InputSettings,
        train_settings: TrainSettings,
        device_count: int,
        engine: EngineSettings,
    ) -> None:
        backbone = provider.weights.settings
        self._provider = provider
        self._train_settings = train_settings
        self._views = input_settings.fixed_views
        self._requested_steps_per_dispatch = engine.steps_per_dispatch
        # Reading cached features is too little work for worker processes.
        self._worker_count = 0 if backbone.frozen else engine.workers
        self._feature_shapes = infer_feature_shapes(backbone, self._views[0].shape)[0]
        self._resident_arrays: dict[str, jax.Array] | None = None
        self._needs_features = backbone.frozen

        dataset = functools.reduce(operator.add, streams)
        group = process_group.get_process_group()
        layout = build_batch_layout(train_settings, device_count).reshape(group.process_count, -1)
        self._builder = BatchBuilder(
            dataset=dataset,
            sampler=InterleavedSampler(tuple(map(len, streams)), train_settings.seed),
            input_reader=self._create_input_reader(dataset, input_settings, engine),
            mask_cache=MaskCache(_MASK_CACHE_BYTES // max(self._worker_count, 1)),
            mask_size=input_settings.mask_scale * self._feature_shapes["map"].shape[1],
            batch_size=train_settings.batch_size,
            row_examples=tuple(layout[group.process_index].tolist()),
        )
        self._set_input_reader(self._builder.input_reader)

    @property
    def steps_per_dispatch(self) -> int:
        """The number of steps in each batch. It is final once an iterator has been opened."""
        return self._builder.steps_per_dispatch

    def describe_batch(self, mesh: Mesh | AbstractMesh) -> Batch:
        """Returns the shapes, dtypes and shardings of a global batch on `mesh`, without loading one."""
        sharding = NamedSharding(mesh, devices.BATCH_SHARDED)
        row_count = build_batch_layout(self._train_settings, mesh.size).size
        batch = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((row_count, *leaf.shape), leaf.dtype, sharding=sharding),
            self._builder.create_template(),
        )
        if self._uses_resident_features:
            # Before the features are loaded, the capacity of their store is an estimate.
            capacity = math.ceil(len(self._builder.dataset) * len(self._views) / mesh.size) * mesh.size
            batch[RESIDENT_FEATURES_KEY] = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(
                    leaf.shape if self._resident_arrays else (capacity, *leaf.shape[1:]),
                    leaf.dtype,
                    sharding=sharding,
                ),
                self._resident_arrays or self._feature_shapes,
            )
        return batch

    def plan_dispatches(self, first_step: int, last_step: int, boundaries: Iterable[int] = ()) -> list[int]:
        """Returns the sorted steps at which dispatches start or end. None spans one of `boundaries`."""
        inner_boundaries = {step for step in boundaries if first_step < step < last_step}
        segments = itertools.pairwise([first_step, *sorted(inner_boundaries), last_step])
        starts = (range(start, stop, self.steps_per_dispatch) for start, stop in segments)
        return [*itertools.chain.from_iterable(starts), last_step]

    @contextlib.contextmanager
    def open_batch_iterator(
        self,
        first_step: int,
        last_step: int,
        transfer_batch: Callable[[Batch], Batch],
        boundaries: Sequence[int] = (),
    ) -> Iterator[Iterator[Batch]]:
        """Yields an iterator over one batch for each dispatch of `plan_dispatches`. All hosts must call it.

        Loading starts at once. A background thread calls `transfer_batch` to move batches to the devices.
        """
        if self._needs_features:
            self._load_features()
        plan = self.plan_dispatches(first_step, last_step, boundaries)

        def iterate_device_batches() -> Generator[Batch, None, None]:
            with contextlib.closing(self._iterate_host_batches(plan)) as host_batches:
                for batch in map(transfer_batch, host_batches):
                    if self._resident_arrays:
                        batch[RESIDENT_FEATURES_KEY] = self._resident_arrays
                    yield batch

        with contextlib.closing(iterate_device_batches()) as batches, _prefetch_batches(batches) as iterator:
            yield iterator

    @property
    def _uses_resident_features(self) -> bool:
        return isinstance(self._builder.input_reader, ResidentFeatureReader)

    def _create_input_reader(
        self, dataset: Dataset, settings: InputSettings, engine: EngineSettings
    ) -> InputReader:
        uses_accelerator = devices.uses_accelerator_pipeline()
        if not self._provider.weights.settings.frozen:
            augmentation = Augmentation(
                self._views,
                zoom=settings.zoom,
                area=settings.area,
                flip=settings.flip,
                jitter=settings.jitter,
            )
            if not uses_accelerator:
                return AugmentedImageReader(dataset.records, augmentation)
            cache_bytes = _IMAGE_CACHE_BYTES // max(self._worker_count, 1)
            return SourceWindowReader(dataset.records, augmentation, cache_bytes)
        # pmap cannot take arrays that are sharded over a mesh.
        if uses_accelerator and engine.parallel != "pmap":
            # `_load_features` supplies the row indices.
            return ResidentFeatureReader(np.empty((0, len(self._views)), np.int32), self._views)
        return StreamedFeatureReader(dataset.records, self._views, self._provider)

    def _load_features(self) -> None:
        """Moves the features to device memory if possible, and otherwise fills the feature cache."""
        self._needs_features = False
        records = self._builder.dataset.records
        resident = self._uses_resident_features and self._provider.get_resident_features(records, self._views)
        if resident:
            self._resident_arrays = resident.arrays
            self._set_input_reader(ResidentFeatureReader(resident.row_indices, self._views))
        else:
            self._provider.populate_cache(records, lambda _: self._views)
            self._set_input_reader(StreamedFeatureReader(records, self._views, self._provider))

    def _set_input_reader(self, reader: InputReader) -> None:
        steps_per_dispatch = self._requested_steps_per_dispatch
        mask_thread_count = 1
        if isinstance(reader, ResidentFeatureReader):
            # A head's step is shorter than its dispatch overhead on an accelerator, but not on a CPU.
            if not steps_per_dispatch and not is_cpu_target():
                step_count = self._train_settings.steps
                dispatch_count = math.ceil(step_count / _MAX_AUTOMATIC_STEPS_PER_DISPATCH)
                steps_per_dispatch = math.ceil(step_count / dispatch_count)
            if mask := self._builder.dataset.records[0].mask:
                mask_thread_count = object_store.get_io_thread_count(mask.path) or 1
        self._builder = dataclasses.replace(
            self._builder,
            input_reader=reader,
            steps_per_dispatch=steps_per_dispatch or 1,
            mask_thread_count=mask_thread_count,
        )

    def _iterate_host_batches(self, plan: list[int]) -> Generator[Batch, None, None]:
        build_batch = functools.partial(_build_dispatch_batch, self._builder, plan)
        dispatch_indices = range(len(plan) - 1)
        if not dispatch_indices:
            return
        if self._worker_count:
            import grain  # Deferred: the import takes about 1 s.

            dataset = grain.MapDataset.range(len(dispatch_indices)).map(build_batch)
            batches = dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=1))
            batches = batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=self._worker_count))
            with contextlib.closing(iter(batches)) as iterator:
                yield from iterator
        elif self._uses_resident_features:
            yield from map(build_batch, dispatch_indices)  # This work holds the GIL.
        else:
            row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self._builder.create_template()))
            max_batch_count = _MAX_READ_AHEAD_BYTES // (row_bytes * len(self._builder.row_examples))
            thread_count = max(min(get_cpu_count(), _MAX_THREAD_COUNT, max_batch_count), 1)
            yield from thread_map(build_batch, dispatch_indices, thread_count)


def _build_dispatch_batch(builder: BatchBuilder, plan: list[int], dispatch_index: int) -> Batch:
    return builder.build_batch(range(plan[dispatch_index], plan[dispatch_index + 1]))


@contextlib.contextmanager
def _prefetch_batches(batches: Iterator[Batch]) -> Iterator[Iterator[Batch]]:
    """Advances `batches` on a background thread, which starts at once and ends with the block."""
    executor = ThreadPoolExecutor(1)
    submit_next = functools.partial(executor.submit, next, batches, None)
    futures = collections.deque(submit_next() for _ in range(_DEVICE_PREFETCH_COUNT))

    def iterate_results() -> Iterator[Batch]:
        while (batch := futures.popleft().result()) is not None:
            futures.append(submit_next())
            yield batch

    try:
        yield iterate_results()
    finally:
        executor.shutdown(cancel_futures=True)
