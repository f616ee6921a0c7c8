import tarfile

import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import relabel_dataset
from data_prep.imaging import masks
from data_prep.storage.files import Blob
from tests.support.dataset_files import make_noise

DATASET = Dataset(
    ("background",), tuple(Record(str(index), Blob(f"/{index}"), digest=str(index)) for index in range(6))
)


def relabel(directory, labelled_names, interrupt_name=None):
    def label_records(records):
        for record in records:
            if record.name == interrupt_name:
                raise KeyboardInterrupt
            labelled_names.append(record.name)
            yield record, masks.encode_mask(make_noise(int(record.name), (2, 2)))

    return relabel_dataset(DATASET, directory, label_records, "test", shard_size=2)


def test_relabel_dataset_resumes_after_last_complete_shard(tmp_directory):
    labelled_names = []
    with pytest.raises(KeyboardInterrupt):
        relabel(tmp_directory, labelled_names, interrupt_name="3")
    assert [record.name for record in relabel(tmp_directory, labelled_names).records] == list("012345")
    assert labelled_names == list("0122345")


def test_relabel_dataset_writes_plain_tar_files(tmp_directory):
    expected = [record.mask.read() for record in relabel(tmp_directory, []).records[:2]]
    with tarfile.open(tmp_directory / "shards/000000.tar") as archive:
        assert [archive.extractfile(member).read() for member in archive] == expected


@pytest.mark.parametrize("suffix", ["jsonl", "tar"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: bytes(len(data)), lambda data: data[: data.index(b"\n") + 1]],
    ids=["empty", "zeroed", "truncated"],
)
def test_relabel_dataset_recomputes_corrupt_shard(tmp_directory, suffix, corrupt):
    expected = relabel(tmp_directory, [])
    path = tmp_directory / f"shards/000001.{suffix}"
    original = path.read_bytes()
    path.write_bytes(corrupt(original))
    labelled_names = []
    assert relabel(tmp_directory, labelled_names) == expected
    assert labelled_names == ["2", "3"]
    assert path.read_bytes() == original
