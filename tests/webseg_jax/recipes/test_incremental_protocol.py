import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.importers import voc
from data_prep.storage.files import Blob
from webseg_jax.recipes.incremental_protocol import IncrementalProtocol, split_classes_into_tasks


@pytest.mark.parametrize(
    ("task", "expected_sizes"),
    [("15-5", [15, 5]), ("10-5", [10, 5, 5]), ("15-1", [15, *[1] * 5]), ("10-2", [10, *[2] * 5])],
)
def test_split_classes_into_tasks_preserves_class_order(task, expected_sizes):
    tasks = split_classes_into_tasks(task, voc.CLASSES)
    assert [len(classes) for classes in tasks] == expected_sizes
    assert [name for classes in tasks for name in classes] == list(voc.CLASSES[1:])


@pytest.mark.parametrize(
    ("disjoint", "expected_names"), [(False, [["a", "ab"], ["ab", "bc", "b"]]), (True, [["a"], ["ab", "b"]])]
)
def test_select_step_images_excludes_later_classes_only_if_disjoint(disjoint, expected_names):
    records = tuple(Record(name, Blob(""), tuple(name)) for name in ("a", "ab", "bc", "b", "c"))
    dataset = Dataset(("background", "a", "b", "c"), records)
    protocol = IncrementalProtocol([["a"], ["b"], ["c"]], disjoint, from_web=False, uses_discriminator=False)
    step_datasets = [protocol.select_step_images(dataset, step) for step in (0, 1)]
    assert [[record.name for record in images.records] for images in step_datasets] == expected_names
