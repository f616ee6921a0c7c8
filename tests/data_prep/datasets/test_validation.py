import numpy as np

from tests.support.dataset_files import get_tags, make_noise, prepare_dataset, write_files, write_images


def test_validate_dataset_converts_masks_to_requested_classes(synthetic_data_directory, tmp_directory):
    source = synthetic_data_directory / "val"
    full = prepare_dataset(source, tmp_directory / "full")
    subset = prepare_dataset(source, tmp_directory / "subset", ("background", "Fish", "cars"))
    for full_record, subset_record in zip(full.records, subset.records, strict=True):
        expected = np.uint8([0, 0, 2, 1, 0])[full.read_mask(full_record)]
        np.testing.assert_array_equal(subset.read_mask(subset_record), expected)


def test_validate_dataset_keeps_only_tags_without_keep_masks(synthetic_data_directory, tmp_directory):
    dataset = prepare_dataset(synthetic_data_directory / "val", tmp_directory / "tags", keep_masks=False)
    assert get_tags(dataset) == get_tags(
        prepare_dataset(synthetic_data_directory / "val", tmp_directory / "full")
    )
    assert not any(record.mask for record in dataset.records)


def test_validate_dataset_keeps_similar_classes_distinct(tmp_directory):
    write_images(tmp_directory / "in", "glass/a.png", "glasses/b.png", "sofas/c.png")
    dataset = prepare_dataset(tmp_directory / "in", tmp_directory / "out", ("background", "glass", "couch"))
    assert get_tags(dataset) == {"glass/a.png": ["glass"], "glasses/b.png": [], "sofas/c.png": ["couch"]}


def test_validate_dataset_rejects_unreadable_image(tmp_directory):
    write_files(tmp_directory / "in", {"cat/a.png": make_noise(), "cat/bad.jpg": "<html>"})
    (record,) = prepare_dataset(tmp_directory / "in", tmp_directory / "out").rejected_records
    assert record.name == "cat/bad.jpg"
    assert "not an image" in record.rejection_reason


def test_validate_dataset_merges_tags_of_identical_images(tmp_directory):
    write_files(tmp_directory / "in", {"cat/a.png": make_noise(), "dog/a.png": make_noise()})
    dataset = prepare_dataset(tmp_directory / "in", tmp_directory / "out", keep_masks=False)
    assert [record.tags for record in dataset.records] == [("cat", "dog")]
