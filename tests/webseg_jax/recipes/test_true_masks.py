"""--masks, and the checks of runs whose classes come from an image-text prior."""

import dataclasses

import numpy as np
import pytest

import webseg_jax
from data_prep.imaging.masks import VOID, encode_mask
from data_prep.storage import files
from tests import tiny
from tests.support.colour_model import build_colour_model
from webseg_jax.pipeline.graph import Pipeline
from webseg_jax.pipeline.review_decisions import Decision, save_decisions
from webseg_jax.pipeline.run_inputs import load_run_inputs
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.recipes import ingestion
from webseg_jax.settings import EngineSettings


def write_mask_dataset(directory, class_names, seed=0):
    """Writes one image, whose column i has the mask value i."""
    mask = np.tile(np.arange(len(class_names) + 1, dtype=np.uint8), (12, 1))
    tiny.save_image(directory / "images/a.png", tiny.make_random_image(seed, (*mask.shape, 3)))
    tiny.save_image(directory / "masks/a.png", mask)
    (directory / "classes.txt").write_text("\n".join(["background", *class_names]))
    return directory


def load_inputs(classes=(), has_prior=False, **options):
    config = tiny.make_config().unlock()
    config.prior = {**config.get("prior", {}), "enabled": has_prior}
    return load_run_inputs(config, classes, accepts_unlabelled=True, accepts_masks=True, **options)


def run_ingestion(workdir, inputs):
    """Returns the images of --data, of --source and of --masks."""
    pipeline = Pipeline(decisions=inputs.decisions)
    ingestion.add_validation_dataset(pipeline, inputs)
    nodes = *ingestion.load_training_datasets(pipeline, inputs), ingestion.load_true_masks(pipeline, inputs)
    runner = PipelineRunner(pipeline, workdir, EngineSettings())
    runner.run()
    return list(map(runner.get_value, nodes))


def test_masks_alone_give_classes_and_start_no_search(tmp_directory):
    inputs = load_inputs(mask_specs=[write_mask_dataset(tmp_directory / "masks", ["cat", "dog"])])
    assert (inputs.classes, inputs.needs_crawl) == (("background", "cat", "dog"), False)
    target, web, masks = run_ingestion(tmp_directory / "run", inputs)
    assert (target, web) == (None, None)
    assert [record.tags for record in masks.records] == [("cat", "dog")]


@pytest.mark.parametrize(
    ("classes", "expected_row"),
    [(["dog", "cat"], [0, 2, 1]), (["pet=dog"], [0, 0, 1]), (["bird", "dog"], [VOID, 0, 2])],
)
def test_masks_are_converted_to_classes_of_run(classes, expected_row, tmp_directory):
    tiny.save_image(tmp_directory / "data/bird/a.png", tiny.make_random_image(1))
    directory = write_mask_dataset(tmp_directory / "masks", ["cat", "dog"])
    inputs = load_inputs(classes, mask_specs=[directory], data_specs=[tmp_directory / "data"])
    *_, masks = run_ingestion(tmp_directory / "run", inputs)
    assert masks.read_mask(masks.records[0])[0].tolist() == expected_row
    assert any("they may show bird" in line for line in inputs.summary_lines) == (VOID in expected_row)


def test_masks_exclude_near_duplicates_of_validation_images(synthetic_data_directory, tmp_directory):
    specs = [synthetic_data_directory / name for name in ("train", "val")]
    *_, masks = run_ingestion(tmp_directory, load_inputs(mask_specs=specs, validation_spec=specs[1]))
    assert len(masks) == 12
    assert all("/train/" in record.image.path for record in masks.records)


def accept_mask(workdir, image_path):
    """Accepts a half-resolution mask of a 12 x 4 image: background on the left, and dog on the right."""
    png = encode_mask(np.tile(np.uint8([0, 2]), (6, 1)))
    mask_path = f"masks/{files.hash_bytes(png)}.png"
    files.write_bytes(workdir / "review" / mask_path, png)
    decision = Decision(tags=("dog",), mask=mask_path, classes=("background", "cat", "dog"))
    save_decisions(workdir, {files.hash_bytes(image_path.read_bytes()): decision})


@pytest.mark.parametrize(
    ("classes", "expected_row"), [(["dog", "cat"], [0, 0, 1, 1]), (["bird", "dog"], [VOID, VOID, 2, 2])]
)
def test_accepted_mask_is_converted_to_classes_of_later_run(classes, expected_row, tmp_directory):
    for seed, name in enumerate(("cat", "bird", "dog")):
        path = tiny.save_image(tmp_directory / f"data/{name}/a.png", tiny.make_random_image(seed, (12, 4, 3)))
    workdir = tmp_directory / "run"
    accept_mask(workdir, path)
    *_, masks = run_ingestion(
        workdir, load_inputs(classes, data_specs=[tmp_directory / "data"], workdir=workdir)
    )
    (record,) = masks.records
    assert (record.name, masks.read_mask(record)[0].tolist()) == ("dog/a.png", expected_row)


def test_given_mask_overrides_accepted_mask(tmp_directory):
    directory = write_mask_dataset(tmp_directory / "masks", ["cat", "dog", "bird"])
    workdir = tmp_directory / "run"
    accept_mask(workdir, directory / "images/a.png")
    *_, masks = run_ingestion(workdir, load_inputs(mask_specs=[directory], workdir=workdir))
    assert [masks.read_mask(record)[0].tolist() for record in masks.records] == [[0, 1, 2, 3]]


@pytest.mark.parametrize(("status", "expected_count"), [(None, 1), ("restored", 2)])
def test_drop_for_base_model_applies_unless_restored(status, expected_count, tmp_directory):
    for seed in range(2):
        path = tiny.save_image(tmp_directory / f"data/cat/{seed}.png", tiny.make_random_image(seed))
    digest = files.hash_bytes(path.read_bytes())
    save_decisions(tmp_directory / "base", {digest: Decision(status="dropped")})
    save_decisions(tmp_directory / "run", {digest: Decision(status=status)} if status else {})
    model = dataclasses.replace(build_colour_model(), workdir=tmp_directory / "base")
    inputs = load_inputs(data_specs=[tmp_directory / "data"], base_model=model, workdir=tmp_directory / "run")
    assert len(run_ingestion(tmp_directory / "run", inputs)[0]) == expected_count


def test_data_reports_unused_masks(synthetic_data_directory, tmp_directory):
    data = synthetic_data_directory / "train"
    inputs = load_inputs(data_specs=[data])
    assert sum("give it as --masks" in line for line in inputs.summary_lines) == 1
    target, _, masks = run_ingestion(tmp_directory, inputs)
    assert masks is None and not any(record.mask for record in target.records)
    assert "--masks" not in " ".join(load_inputs(data_specs=[data], mask_specs=[data]).summary_lines)


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("web", {}, "has no mask for"),
        ("train", {"config": "bootstrap"}, "bootstrap cannot use --masks; use --config fast$"),
        ("train", {"config": "supervised"}, "give the masks as --data"),
        ("train", {"classes": "zebra"}, "no images of 'zebra'"),
    ],
)
def test_learn_rejects_unusable_masks(directory, options, message, synthetic_data_directory, tmp_directory):
    with pytest.raises(webseg_jax.UserError, match=message):
        webseg_jax.learn(workdir=tmp_directory, masks=synthetic_data_directory / directory, **options)


def test_unlabelled_images_suffice_only_with_prior(synthetic_data_directory, tmp_directory):
    options = {"classes": ["cat", "dog"], "data_specs": [synthetic_data_directory / "val/images"]}
    target, _, _ = run_ingestion(tmp_directory, load_inputs(has_prior=True, **options))
    assert [record.tags for record in target.records] == [None] * 6
    with pytest.raises(webseg_jax.UserError, match=r"no images of 'cat'.*prior\.enabled"):
        load_inputs(**options)


@pytest.mark.parametrize("has_prior", [False, True])
def test_missing_negatives_are_reported_only_without_prior(has_prior, tmp_directory, caplog):
    tiny.save_image(tmp_directory / "data/cat/a.png", tiny.make_random_image(0))
    run_ingestion(
        tmp_directory / "run", load_inputs(has_prior=has_prior, data_specs=[tmp_directory / "data"])
    )
    assert ("few images lack cat" in caplog.text) != has_prior
