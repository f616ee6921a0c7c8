import grain
import numpy as np
import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.mask_cache import MaskCache
from data_prep.datasets.sampling import BatchBuilder, InterleavedSampler
from data_prep.imaging.masks import encode_mask
from data_prep.imaging.transforms import View
from data_prep.storage.files import Blob


class PositionReader:
    """Returns the position in the example stream as the input."""

    def create_template(self):
        return {"position": np.zeros((), np.int32)}

    def read_inputs(self, record_indices, seeds):
        return [{"position": position} for _, position in seeds], [View((4, 4))] * len(seeds)


def make_builder(row_examples, **options):
    masks = [Blob("mask.png", data=encode_mask(np.full((2, 2), value, np.uint8))) for value in (1, 0)]
    records = Record("a", Blob(""), tags=("a",), mask=masks[0]), Record("b", Blob(""), mask=masks[1])
    return BatchBuilder(
        dataset=Dataset(("background", "a"), records),
        sampler=InterleavedSampler((1, 1), seed=0),
        input_reader=PositionReader(),
        mask_cache=MaskCache(0),
        mask_size=4,
        batch_size=6,
        row_examples=row_examples,
        **options,
    )


@pytest.mark.parametrize(("lengths", "seed"), [((1,), 0), ((12, 5), 7), ((1600,), 0), ((70_000,), 2**31 - 1)])
def test_interleaved_sampler_matches_grain_shuffle(lengths, seed):
    starts = np.cumsum([0, *lengths]).tolist()
    sampler = InterleavedSampler(lengths, seed)
    for stream_index, length in enumerate(lengths):
        stream = grain.MapDataset.range(*starts[stream_index : stream_index + 2])
        expected = stream.shuffle(seed + stream_index).repeat()
        for position in range(0, 3 * length, length // 20 + 1):
            actual = sampler.get_record_index(position * len(lengths) + stream_index)
            assert actual == (expected[position], stream_index)


def test_build_batch_pads_with_zero_weight():
    batch = make_builder((4, 5, -1)).build_batch(range(2, 3))
    assert batch["position"].tolist() == [16, 17, 16]
    assert batch["weight"].tolist() == [1, 1, 0]
    assert batch["second"].tolist() == [False, True, False]
    assert batch["tags"].tolist() == [[True, True], [True, False], [True, True]]


def test_build_batch_reads_one_example_for_host_with_only_padding():
    batch = make_builder((-1, -1)).build_batch(range(1, 2))
    assert batch["position"].tolist() == [6, 6]
    assert not batch["weight"].any()


def test_build_batch_marks_unused_steps_of_a_dispatch_inactive():
    batch = make_builder((0, 1), steps_per_dispatch=3).build_batch(range(1, 3))
    assert batch["position"][:, :2].tolist() == [[6, 12], [7, 13]]
    assert batch["is_active"].tolist() == [[True, True, False]] * 2


@pytest.mark.parametrize("mask_thread_count", [1, 3])
def test_build_batch_resizes_each_record_mask(mask_thread_count):
    batch = make_builder((0, 1, 2), mask_thread_count=mask_thread_count).build_batch(range(1))
    np.testing.assert_array_equal(batch["mask"], [np.full((4, 4), value) for value in (1, 0, 1)])
