from data_prep.datasets.dataset import Dataset, Record
from data_prep.language.similarity import CaptionFilterSettings
from data_prep.storage.files import Blob
from webseg_jax.stages import replay


def test_select_replay_images_alternates_over_classes_then_searches():
    records = tuple(Record(digest, Blob(""), digest=digest) for digest in "abcdef")
    selected = replay.select_replay_images(
        None,
        Dataset(("background", "cat", "dog"), records),
        searches=[
            ("cat", "a cat", ["a", "b"]),
            ("cat", "two cats", ["c"]),
            ("dog", "a dog", ["x", "d", "e", "f"]),
        ],
        new_class_queries={},
        memory_size=5,
        settings=CaptionFilterSettings(threshold=0),
    )
    assert [record.name for record in selected.records] == ["a", "d", "c", "e", "b"]
