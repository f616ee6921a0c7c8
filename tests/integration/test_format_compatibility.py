"""The stored sample of every format version still loads completely.

`python -m tests.integration.test_format_compatibility` writes a sample of each current version that has
none. Existing samples are never edited.
"""

import contextlib
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import webseg_jax
from data_prep.datasets import manifest, synthetic
from data_prep.exporters import tfds
from data_prep.importers import import_dataset
from data_prep.storage import files
from tests import tiny
from tests.support.dataset_files import get_tags, make_noise, prepare_dataset, read_masks, write_files
from webseg_jax import segmenter
from webseg_jax.engine import checkpoints, devices
from webseg_jax.engine.train_step import TrainStep
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.settings import BackboneSettings, HeadSettings, InferenceSettings, TrainSettings

SAMPLE_ROOT = files.resolve_path(tiny.ROOT / "tests/stored")
CLASSES = ("background", "crème brûlée", "b")
IMAGE = np.kron(make_noise(0, (3, 4, 3)), np.ones((8, 8, 1), np.uint8))


def parametrize_samples(kind):
    return pytest.mark.parametrize(
        "directory", sorted(SAMPLE_ROOT.glob(f"{kind}-*")), ids=lambda path: path.name
    )


def create_initial_state():
    variables = {
        "params": {"head": {"kernel": np.ones((2, 3), "f"), "bias": np.ones(3, "f")}},
        "stats": {"head": {"mean": np.ones(2, "f")}},
    }
    train_step = TrainStep(None, TrainSettings(), devices.make_mesh(), "shard_map")
    return jax.device_get(train_step.create_state(variables))


def fill_with_leaf_indices(state):
    leaves, structure = jax.tree.flatten(state)
    return structure.unflatten([np.full_like(leaf, index) for index, leaf in enumerate(leaves)])


def write_model(directory):
    weights = pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone", dtype="float32"))
    head = HeadSettings(width=4)
    head_variables = initialize_head(SegmentationNetwork(weights.settings, head, 3), 48, 0)
    variables = jax.device_get(merge_variables(weights.variables, head_variables))
    classifier = variables["params"]["head"]["classifier"]
    classifier["kernel"] = np.random.default_rng(2).normal(size=classifier["kernel"].shape).astype("f")
    classifier["kernel"] -= classifier["kernel"].mean(0)
    inference = InferenceSettings(48, flip=True, crf=True)
    model = segmenter.Segmenter.from_variables(CLASSES, weights, head, inference, variables)
    model.save(directory)
    write_files(directory, {"expected.png": model.predict(IMAGE)})


def write_dataset(directory):
    synthetic.write_segmentation_dataset(directory / "drawn", 2, (24, 32))
    manifest.save_dataset(prepare_dataset(directory / "drawn", directory), directory)


def write_pack(directory):
    tfds.pack(SAMPLE_ROOT / "dataset-1", directory)


def write_checkpoint(directory):
    with contextlib.closing(checkpoints.CheckpointManager(directory)) as manager:
        manager.save(7, fill_with_leaf_indices(create_initial_state()))
    (directory / "7/commit_success.txt").write_text("")  # Orbax writes the absolute path into it.


SAMPLE_WRITERS = {
    f"model-{segmenter.FORMAT}": write_model,
    f"dataset-{manifest.FORMAT}": write_dataset,
    f"pack-{tfds.FORMAT}": write_pack,
    f"checkpoint-{checkpoints.FORMAT}": write_checkpoint,
}


def test_current_format_versions_have_samples():
    assert set(SAMPLE_WRITERS) <= {path.name for path in SAMPLE_ROOT.iterdir()}


@parametrize_samples("model")
def test_load_reproduces_stored_prediction(directory):
    model = webseg_jax.load(directory, allow_code=True)
    expected = np.asarray(Image.open(directory / "expected.png"))
    assert (model.classes, model.inference.flip) == (CLASSES, True)
    assert len(np.unique(expected)) > 1
    assert (model.predict(IMAGE) == expected).mean() > 0.99


@pytest.mark.parametrize(
    "directory",
    sorted([*SAMPLE_ROOT.glob("dataset-*"), *SAMPLE_ROOT.glob("pack-*")]),
    ids=lambda path: path.name,
)
def test_import_dataset_reproduces_source_of_stored_sample(directory):
    stored = import_dataset(directory)
    source = import_dataset(SAMPLE_ROOT / "dataset-1/drawn")
    expected_masks = read_masks(source)
    assert stored.classes == source.classes
    np.testing.assert_equal(read_masks(stored), expected_masks)
    assert {record.name: record.image.read() for record in stored.records} == {
        record.name: record.image.read() for record in source.records
    }
    assert get_tags(stored) == {
        name: [source.classes[index] for index in np.unique(mask) if index]
        for name, mask in expected_masks.items()
    }


@parametrize_samples("checkpoint")
def test_restore_reproduces_stored_state(directory, tmp_directory):
    shutil.copytree(directory, tmp_directory / "copy")
    step, state = checkpoints.CheckpointManager(tmp_directory / "copy").restore(create_initial_state())
    assert step == 7
    tiny.assert_trees_close(state, fill_with_leaf_indices(create_initial_state()), rtol=0)


if __name__ == "__main__":
    for sample_name, write_sample in SAMPLE_WRITERS.items():
        if not (SAMPLE_ROOT / sample_name).exists():
            write_sample(SAMPLE_ROOT / sample_name)
