"""Training inputs for a frozen backbone: the features of one randomly selected view of each image."""

import threading
from collections.abc import Sequence

import numpy as np

from data_prep.datasets.dataset import Record
from data_prep.datasets.sampling import Example, Seed
from data_prep.imaging.transforms import LazyImage, View
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.models.network import infer_feature_shapes


class StreamedFeatureReader:
    """Reads features from the cache. The input is `features`, which each step transfers to the devices."""

    def __init__(self, records: Sequence[Record], views: Sequence[View], provider: InputProvider) -> None:
        self._records = records
        self._views = views
        self._provider = provider
        self._backbone_lock = threading.Lock()

    def create_template(self) -> Example:
        shapes, _ = infer_feature_shapes(self._provider.weights.settings, self._views[0].shape)
        return {"features": {name: np.zeros(leaf.shape[1:], leaf.dtype) for name, leaf in shapes.items()}}

    def read_inputs(
        self, record_indices: Sequence[int], seeds: Sequence[Seed]
    ) -> tuple[list[Example], list[View]]:
        views = [self._views[_sample_view_index(seed, len(self._views))] for seed in seeds]
        images = (LazyImage(self._records[index]) for index in record_indices)
        inputs = list(map(self._provider, images, views))
        with self._backbone_lock:  # Cache misses run the backbone, for one batch at a time.
            all_features = self._provider.compute_missing_features(inputs)
        return [{"features": features} for features in all_features], views


class ResidentFeatureReader:
    """The input is `feature_row`, an index into the features that are already in device memory."""

    def __init__(self, row_indices: np.ndarray, views: Sequence[View]) -> None:
        self._row_indices = row_indices  # [records, views]
        self._views = views

    def create_template(self) -> Example:
        return {"feature_row": np.zeros((), np.int32)}

    def read_inputs(
        self, record_indices: Sequence[int], seeds: Sequence[Seed]
    ) -> tuple[list[Example], list[View]]:
        view_indices = [_sample_view_index(seed, len(self._views)) for seed in seeds]
        rows = self._row_indices[list(record_indices), view_indices].tolist()
        return [{"feature_row": row} for row in rows], [self._views[index] for index in view_indices]


def _sample_view_index(seed: Seed, view_count: int) -> int:
    # Seeding a generator takes longer than building the rest of an example with resident features.
    return int(np.random.default_rng(seed).integers(view_count)) if view_count > 1 else 0
