import itertools
import shutil

import jax
import numpy as np
import pytest

import webseg_jax
from data_prep.datasets import synthetic
from data_prep.storage import files
from tests import tiny
from webseg_jax.config import load_sweep
from webseg_jax.workflows.sweep import expand_sweep_axes


@pytest.fixture(scope="module")
def captioned_data_directory(synthetic_data_directory, tmp_path_factory):
    """A copy of the synthetic data with captions. That of each web image `004` omits its class."""
    root = files.resolve_path(tmp_path_factory.mktemp("captioned")) / "data"
    shutil.copytree(synthetic_data_directory, root)
    captions = {
        f"web/{path.parent.name}/{path.name}": "a star"
        if path.stem == "004"
        else f"a {path.parent.name} on a hill"
        for path in root.glob("web/*/*.jpg")
    }
    captions |= {
        f"train/images/{index:03d}.jpg": f"a secret {synthetic.CLASSES[1 + index % 4]} near a hill"
        for index in range(12)
    }
    rows = [{"image": image, "caption": caption} for image, caption in captions.items()]
    files.write_jsonl(root / "captions.jsonl", rows)
    return root


def test_incremental_runs_every_component_with_web_images(
    captioned_data_directory, tmp_directory, single_device
):
    overrides = {"replay.export": True, "discriminator.selection.early_stop_accuracy": 0.0}
    results = webseg_jax.learn(
        workdir=tmp_directory,
        data=captioned_data_directory / "train",
        sources=f"folder:{captioned_data_directory}/web",
        val=captioned_data_directory / "val",
        config=tiny.make_incremental_config("2-1", **overrides),
    )
    stages = {stage["name"]: stage for stage in results["stages"]}
    assert results["classes"] == list(synthetic.CLASSES)
    assert len(stages["step-2"]["by_task"]) == 3
    assert stages["step-0"]["new"] is None
    assert stages["step-2"]["new"] is not None
    assert "by step" in (tmp_directory / "report.html").read_text()

    # The discriminator stops at its first evaluation.
    metrics = files.read_jsonl(tmp_directory / stages["discriminator"]["folder"] / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2]
    assert stages["domain-filter-1"]["images"] >= 7

    # Replay is balanced over the old classes, and excludes images with a dissimilar caption.
    replay_rows = files.read_jsonl(tmp_directory / stages["replay-2"]["folder"] / "manifest.jsonl")
    assert stages["replay-2"]["images"] == 6
    assert sorted(row["tags"][0] for row in replay_rows) == sorted(synthetic.CLASSES[1:4] * 2)
    assert not any("004" in row["name"] or "star" in row["caption"] for row in replay_rows)

    model = webseg_jax.load(tmp_directory, allow_code=True)
    assert model.activation == "sigmoid"
    assert ("car", "a secret car near a hill") in model.replay_captions
    variable_paths = [str(path) for path, _ in jax.tree.leaves_with_path(model.variables)]
    assert not any("localizer" in path or "teacher" in path for path in variable_paths)


def write_coco_dataset(directory, classes, category_ids_by_image):
    square = np.array([[5, 5, 30, 5, 30, 30, 5, 30]])
    annotations = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes, 1)],
        "images": [],
        "annotations": [],
    }
    for image_id, category_ids in enumerate(category_ids_by_image):
        tiny.save_image(
            directory / "train" / f"{image_id}.jpg", tiny.make_random_image(image_id, (40, 50, 3))
        )
        annotations["images"].append(
            {"id": image_id, "file_name": f"{image_id}.jpg", "height": 40, "width": 50}
        )
        annotations["annotations"] += [
            {"image_id": image_id, "category_id": category_id, "segmentation": (square + 5 * index).tolist()}
            for index, category_id in enumerate(category_ids)
        ]
    files.write_json(directory / "annotations" / "instances_train.json", annotations)


def test_coco_to_voc_trains_step_0_only_on_images_without_voc_classes(tmp_directory, single_device):
    # VOC has `cat`, and has `airplane` under the name `aeroplane`.
    coco_classes = ["airplane", "zebra", "cat", "kite"]
    write_coco_dataset(tmp_directory / "coco", coco_classes, [[2], [4], [2, 4], [1, 2], [3, 4], [2]])
    for seed, (class_name, stem) in enumerate(itertools.product(("aeroplane", "cat"), "ab"), 10):
        path = tmp_directory / "voc" / class_name / f"{stem}.jpg"
        tiny.save_image(path, tiny.make_random_image(seed, (40, 50, 3)))
    results = webseg_jax.learn(
        workdir=tmp_directory / "run",
        data=[tmp_directory / "coco", tmp_directory / "voc"],
        config=tiny.make_incremental_config("coco-voc", "resnet101"),
    )
    assert results["classes"] == ["background", "zebra", "kite", "airplane", "cat"]
    assert {stage["name"]: stage.get("images") for stage in results["stages"]}["step-0-data"] == 4
    assert webseg_jax.load(tmp_directory / "run", allow_code=True).classes == tuple(results["classes"])


@pytest.mark.parametrize("table", ["1", "2", "3", "5", "6", "parts"])
def test_sweep_liu_builds_stage_graph_for_every_point(table, captioned_data_directory, tmp_directory):
    config_name = f"sweep_liu:{table},2-2"
    random_weights = {"backbone.weights": "random", "discriminator.backbone.weights": "random"}
    for _, overrides in expand_sweep_axes(load_sweep(config_name) | {"seed": [0]}):
        config = webseg_jax.load_config(config_name, overrides | random_weights)
        results = webseg_jax.learn(
            workdir=tmp_directory,
            data=captioned_data_directory / "train",
            sources=f"folder:{captioned_data_directory}/web",
            config=config,
            dry_run=True,
        )
        stage_names = {stage["name"] for stage in results["stages"]}
        assert ("replay-1" in stage_names) == (config.replay.source == "captions")
        assert ("domain-filter-1" in stage_names) == (config.new.source == "web" and config.new.discriminator)
