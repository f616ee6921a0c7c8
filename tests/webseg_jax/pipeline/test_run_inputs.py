import collections
import shutil

import pytest

from tests import tiny
from webseg_jax import UserError
from webseg_jax.pipeline.run_inputs import load_run_inputs


def write_class_directories(root, *class_names):
    for index, name in enumerate(class_names):
        tiny.save_image(root / name / "image.png", tiny.make_random_image(index))
    return root


def count_tags(dataset):
    return collections.Counter(tag for record in dataset.records for tag in record.tags)


def test_load_run_inputs_applies_phrases_to_data_and_validation(tmp_directory):
    data = write_class_directories(tmp_directory, "cat", "puppy")
    inputs = load_run_inputs(
        tiny.make_config(), ["cat", "dog=puppy"], data_specs=[data], validation_spec=data
    )
    assert count_tags(inputs.datasets[0]) == count_tags(inputs.validation_dataset) == {"cat": 1, "dog": 1}


def test_load_run_inputs_matches_equivalent_name_in_directory_source(tmp_directory):
    source = write_class_directories(tmp_directory, "sofa", "cats")
    inputs = load_run_inputs(tiny.make_config(), ["couch", "cat"], source_specs=[f"folder:{source}"])
    (dataset,) = inputs.list_local_web_datasets(inputs.queries)
    assert count_tags(dataset) == {"couch": 1, "cat": 1}


def test_load_run_inputs_keeps_only_background_as_negative_in_unrelated_data(
    synthetic_data_directory, tmp_directory
):
    (tmp_directory / "labels.csv").write_text("image,labels\na.png,zebra\nb.png,\nc.png,Background")
    for name in "abc":
        tiny.save_image(tmp_directory / f"{name}.png", tiny.make_random_image(0))
    inputs = load_run_inputs(
        tiny.make_config(),
        ["car"],
        data_specs=[tmp_directory],
        source_specs=[f"folder:{synthetic_data_directory}/web"],
        accepts_unlabelled=True,
    )
    assert [record.tags for record in inputs.datasets[0].records] == [None, None, ()]


def test_load_run_inputs_rejects_unlabelled_images_unless_recipe_accepts_them(
    synthetic_data_directory, tmp_directory
):
    shutil.copytree(synthetic_data_directory / "val/images", tmp_directory / "album")
    with pytest.raises(UserError, match="has no tags"):
        load_run_inputs(tiny.make_config(), ["car"], data_specs=[tmp_directory / "album"])
