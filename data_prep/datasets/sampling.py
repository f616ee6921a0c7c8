"""Training batches. Each example is a function of the seed and its position in the example stream only."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from data_prep.datasets.dataset import Dataset
from data_prep.datasets.mask_cache import MaskCache
from data_prep.datasets.shuffling import compute_permutation
from data_prep.execution.parallel import thread_map
from data_prep.imaging.transforms import RandomCrop, View

Example = dict[str, Any]  # NumPy arrays, possibly in nested dicts.
Seed = tuple[int, int]  # The seed of the run, and the example's position in the stream.


class InputReader(Protocol):
    """Produces the network inputs of training examples."""

    def create_template(self) -> Example:
        """Returns arrays with the keys, maximum shapes and dtypes of the inputs of `read_inputs`."""

    def read_inputs(
        self, record_indices: Sequence[int], seeds: Sequence[Seed]
    ) -> tuple[list[Example], Sequence[View | RandomCrop]]:
        """Returns each record's input, and the transform to apply to each record's mask."""


@functools.lru_cache(maxsize=8)
def _get_epoch_order(length: int, seed: int) -> np.ndarray:
    return compute_permutation(length, seed % 2**32)


@dataclasses.dataclass(frozen=True)
class InterleavedSampler:
    """Alternates between streams of records. Each stream repeats, and is shuffled again for each epoch."""

    stream_lengths: tuple[int, ...]
    seed: int

    def get_record_index(self, position: int) -> tuple[int, int]:
        """Returns the index in the concatenated streams, and the stream index, of example `position`."""
        stream_position, stream_index = divmod(position, len(self.stream_lengths))
        length = self.stream_lengths[stream_index]
        epoch, offset = divmod(stream_position, length)
        order = _get_epoch_order(length, self.seed + stream_index + epoch)
        return sum(self.stream_lengths[:stream_index]) + order.item(offset), stream_index


@dataclasses.dataclass(frozen=True)
class BatchBuilder:
    """Builds one host's rows of the global batches. Worker processes receive it pickled."""

    dataset: Dataset
    sampler: InterleavedSampler
    input_reader: InputReader
    mask_cache: MaskCache
    mask_size: int
    batch_size: int  # Of the global batch.
    row_examples: tuple[int, ...]  # For each row, the example's index in the global batch; -1 is padding.
    steps_per_dispatch: int = 1
    mask_thread_count: int = 1  # Threads that read the masks of one batch.

    def create_template(self) -> Example:
        """Returns arrays with the keys, shapes and dtypes of one row of a batch."""
        template = self.input_reader.create_template() | {
            "tags": np.zeros(len(self.dataset.classes), bool),
            "second": np.zeros((), bool),
            "weight": np.zeros((), np.float32),
        }
        if self.dataset.records[0].mask:
            template["mask"] = np.zeros((self.mask_size, self.mask_size), np.uint8)
        if self.steps_per_dispatch == 1:
            return template
        return _allocate_batch(template | {"is_active": np.zeros((), bool)}, self.steps_per_dispatch)

    def build_batch(self, steps: range) -> Example:
        """Returns the batch of `steps`. Leaves are [rows, ...], or [rows, steps_per_dispatch, ...].

        A padding row repeats an example with weight 0. `is_active` is false after the last of `steps`.
        """
        example_indices = [index for index in self.row_examples if index >= 0] or [0]
        positions = [step * self.batch_size + index for step in steps for index in example_indices]
        examples_by_position = dict(zip(positions, self._build_examples(positions), strict=True))

        batch = _allocate_batch(self.create_template(), len(self.row_examples))
        for step_offset, step in enumerate(steps):
            for row, index in enumerate(self.row_examples):
                position = step * self.batch_size + (index if index >= 0 else example_indices[0])
                destination = (row, step_offset) if self.steps_per_dispatch > 1 else (row,)
                _write_example(batch, destination, examples_by_position[position] | {"weight": index >= 0})
        if self.steps_per_dispatch > 1:
            batch["is_active"][:, : len(steps)] = True
        return batch

    def _build_examples(self, positions: list[int]) -> list[Example]:
        # Each operation runs on all examples in turn, because decoding an image evicts the CPU's caches.
        record_indices, stream_indices = zip(*map(self.sampler.get_record_index, positions), strict=True)
        records = [self.dataset.records[index] for index in record_indices]
        seeds = [(self.sampler.seed, position) for position in positions]
        examples, transforms = self.input_reader.read_inputs(record_indices, seeds)
        tag_matrix = self.dataset.build_tag_matrix(records)
        for example, tags, stream_index in zip(examples, tag_matrix, stream_indices, strict=True):
            example.update(tags=tags, second=stream_index > 0)
        if blobs := [record.mask for record in records if record.mask]:
            masks = (
                map(self.mask_cache.read_mask, blobs)
                if self.mask_thread_count == 1
                else thread_map(self.mask_cache.read_mask, blobs, self.mask_thread_count)
            )
            for example, transform, mask in zip(examples, transforms, masks, strict=True):
                example["mask"] = transform.transform_mask(mask, self.mask_size)
        return examples


def _allocate_batch(template: Example, row_count: int) -> Example:
    return {
        name: _allocate_batch(value, row_count)
        if isinstance(value, dict)
        else np.zeros((row_count, *value.shape), value.dtype)
        for name, value in template.items()
    }


def _write_example(batch: Example, index: tuple[int, ...], example: Example) -> None:
    """Copies `example` to `index` of `batch`. An image smaller than its row is written to the top left."""
    for name, value in example.items():
        if isinstance(value, dict):
            _write_example(batch[name], index, value)
        elif getattr(value, "ndim", 0) == 3:
            batch[name][index][: value.shape[0], : value.shape[1]] = value
        else:
            batch[name][index] = value
