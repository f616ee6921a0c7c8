import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.dataset import Dataset, Record
from data_prep.imaging import masks
from data_prep.storage.files import Blob
from webseg_jax.settings import EngineSettings
from webseg_jax.stages import domain_transfer
from webseg_jax.stages.context import StageContext


def make_dataset(tags, mask_rows):
    """Returns a dataset with one record per element of `mask_rows`, whose mask is that single row."""
    records = tuple(
        Record(
            name=str(index),
            image=Blob(""),
            tags=tags,
            mask=Blob("mask", data=masks.encode_mask(np.uint8([row]))),
            digest=str(index),
        )
        for index, row in enumerate(mask_rows)
    )
    return Dataset(("background", "cat", "dog"), records)


@given(st.integers(0, 999).map(np.random.default_rng), st.integers(0, 30))
def test_fuse_mask_pair_matches_loop_over_classes(rng, epsilon):
    target_mask = rng.choice(5, (10, 10), p=rng.dirichlet(np.ones(5))).astype(np.uint8)
    web_mask = rng.choice(5, (10, 10), p=rng.dirichlet(np.ones(5))).astype(np.uint8)
    expected = web_mask.copy()
    for class_index in range(1, 5):
        if (expected == class_index).sum() <= epsilon:
            expected[target_mask == class_index] = class_index
        expected[(target_mask == class_index) & (web_mask > 0)] = class_index
    np.testing.assert_array_equal(domain_transfer.fuse_mask_pair(target_mask, web_mask, epsilon), expected)


def test_filter_by_masks_applies_area_bounds_and_class_limit():
    pixel_counts = [(7, 3, 0), (3, 7, 0), (4, 5, 1), (6, 4, 0), (4, 6, 0)]
    web_dataset = make_dataset(("cat",), [np.repeat([0, 1, 2], counts) for counts in pixel_counts])
    settings = domain_transfer.MaskFilterSettings(per_class=1)
    filtered = domain_transfer.filter_by_masks(None, web_dataset, settings=settings)
    assert [record.name for record in filtered.records] == ["3"]
    assert [record.rejection_reason.split(",")[0] for record in filtered.rejected_records] == [
        "its class covers 30%",
        "its class covers 70%",
        "other classes cover 10%",
        "its class already has 1 images",
    ]


def test_fuse_masks_keeps_target_mask_for_class_without_web_images(tmp_directory, caplog):
    fused = domain_transfer.fuse_masks(
        StageContext("fusion", tmp_directory, EngineSettings()),
        target_predictions=make_dataset(("cat", "dog"), [[1, 0, 0, 2, 0]]),
        web_predictions=make_dataset(("cat", "dog"), [[1, 1, 2, 0, 2]]),
        web_training_dataset=make_dataset(("cat",), [[0]]),
        epsilon=0,
    )
    assert masks.read_mask(fused.records[0].mask).tolist() == [[1, 1, 0, 2, 0]]
    assert "no web image remains for dog" in caplog.text
