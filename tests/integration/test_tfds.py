import io
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds

import webseg_jax
from data_prep.errors import UserError
from data_prep.exporters.tfds import pack
from data_prep.imaging import images
from data_prep.importers import import_dataset
from tests import tiny
from tests.support.dataset_files import make_blob, make_noise, read_masks

IMAGE = make_noise(0, (2, 3, 3))
LABEL_FEATURE = tfds.features.ClassLabel(names=["Abyssinian", "boxer"])


@pytest.fixture(autouse=True)
def local_tfds_directory(tmp_directory, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_directory))


def test_pack_is_read_by_tfds_and_by_import_dataset(synthetic_data_directory, tmp_directory):
    assert pack(synthetic_data_directory / "train", tmp_directory, shard_size=5) == 12
    assert len(list(tmp_directory.glob("*.array_record-*"))) == 3
    original = import_dataset(synthetic_data_directory / "train")
    packed = import_dataset(f"tfds:{tmp_directory}@train")
    expected_masks = read_masks(original)
    assert packed.classes == original.classes
    np.testing.assert_equal(read_masks(packed), expected_masks)
    examples = tfds.builder_from_directory(tmp_directory).as_data_source(split="train")
    for expected, actual, example in zip(original.records, packed.records, examples, strict=True):
        assert (actual.name, actual.tags, actual.image.read()) == (expected.name, None, expected.image.read())
        np.testing.assert_array_equal(example["mask"][..., 0], expected_masks[expected.name])
        assert np.abs(example["image"] - images.read_image(expected.image).astype(int)).mean() < 1
    with pytest.raises(UserError, match="already holds"):
        pack(synthetic_data_directory / "train", tmp_directory)


def test_learn_gives_same_model_for_pack_and_directory(synthetic_data_directory, tmp_directory):
    pack(synthetic_data_directory / "web", tmp_directory / "packed")
    pack_spec = f"tfds:{tmp_directory}/packed"
    config = tiny.make_config(inference__crf=False, backbone__frozen=False)
    weights = []
    for name, data in (("directory", synthetic_data_directory / "web"), ("pack", pack_spec)):
        webseg_jax.learn(workdir=tmp_directory / name, data=data, config=config)
        weights.append((tmp_directory / name / "model/model.safetensors").read_bytes())
    assert weights[0] == weights[1]
    model = webseg_jax.load(tmp_directory / "pack", allow_code=True)
    assert len(set(webseg_jax.predict(model, pack_spec, tmp_directory / "masks").masks.values())) == 40


def write_tfrecord_dataset(directory, name, features, examples):
    """Writes the files of `download_and_prepare`, with zeros as checksums."""
    directory = directory / "1.0.0"
    directory.mkdir(parents=True)
    features = tfds.features.FeaturesDict(features)
    records = [
        features.serialize_example(example | {"image": io.BytesIO(make_blob(IMAGE).data)})
        for example in examples
    ]
    (directory / f"{name}-test.tfrecord-00000-of-00001").write_bytes(
        b"".join(struct.pack("<QI", len(record), 0) + record + bytes(4) for record in records)
    )
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(directory), "")
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    template = tfds.core.ShardedFileTemplate(
        directory, dataset_name=name, split="test", filetype_suffix="tfrecord"
    )
    info.set_file_format("tfrecord")
    info.set_splits(tfds.core.SplitDict([tfds.core.SplitInfo("test", [len(records)], 0, template)]))
    info.write_to_directory(directory)


def test_import_dataset_reads_tags_of_tfds_voc(tmp_directory):
    features = {
        "image": tfds.features.Image(),
        "image/filename": tfds.features.Text(),
        "labels": tfds.features.Sequence(LABEL_FEATURE),
    }
    examples = [{"image/filename": "a.jpg", "labels": labels} for labels in ([1, 0], [])]
    write_tfrecord_dataset(tmp_directory / "voc/2007", "voc", features, examples)
    records = import_dataset("tfds:voc@test").records
    assert [(record.name, record.tags) for record in records] == [
        ("a.jpg", ("boxer", "Abyssinian")),
        ("a.jpg", ()),
    ]
    with pytest.raises(UserError, match="has the splits test"):
        import_dataset("tfds:voc@train")


def test_import_dataset_converts_trimaps_of_tfds_pets(tmp_directory):
    features = {
        "image": tfds.features.Image(),
        "label": LABEL_FEATURE,
        "segmentation_mask": tfds.features.Image(shape=(None, None, 1)),
    }
    example = {"label": 1, "segmentation_mask": io.BytesIO(make_blob(np.uint8([[1, 2, 3]] * 2)).data)}
    write_tfrecord_dataset(tmp_directory / "oxford_iiit_pet", "oxford_iiit_pet", features, [example])
    dataset = import_dataset("tfds:oxford_iiit_pet")
    assert [mask.tolist() for mask in read_masks(dataset).values()] == [[[2, 0, 255]] * 2]
    np.testing.assert_array_equal(images.read_image(dataset.records[0].image), IMAGE)


def test_import_dataset_rejects_unprepared_tfds_dataset():
    with pytest.raises(UserError, match="not a prepared TFDS dataset"):
        import_dataset("tfds:mnist")
