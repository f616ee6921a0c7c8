import dataclasses
import json
import os

import numpy as np
import pytest
import sklearn.metrics

import webseg_jax
from data_prep.errors import UserError
from data_prep.imaging.perceptual_hash import compute_perceptual_hash
from data_prep.storage import files
from tests import tiny
from tests.support.colour_model import CLASS_COLOURS, build_colour_model
from webseg_jax.cli import main
from webseg_jax.paths import TRAINING_HASHES_FILE

DATASET_CLASSES = ["background", "Blue", "zebra", "RED"]


@pytest.fixture
def model():
    return build_colour_model()


@pytest.fixture
def workdir(model, tmp_directory):
    model.save(tmp_directory / "run" / "model")
    return tmp_directory / "run"


def make_image(seed):
    return CLASS_COLOURS[np.kron(tiny.make_random_image(seed, (5 + seed, 6)) % 4, np.ones((9, 9), np.uint8))]


def make_ground_truth(seed):
    return np.uint8([0, 1, 2, 3, 255])[tiny.make_random_image(seed, make_image(seed).shape[:2]) % 5]


def write_dataset(directory, seeds):
    for seed in seeds:
        tiny.save_image(directory / "images" / f"{seed}.png", make_image(seed))
        tiny.save_image(directory / "masks" / f"{seed}.png", make_ground_truth(seed))
    (directory / "classes.txt").write_text("\n".join(DATASET_CLASSES))
    return directory


@pytest.fixture
def data_directory(tmp_directory):
    return write_dataset(tmp_directory / "data", range(4))


def write_training_hashes(workdir, model_digest, seeds):
    """Records the mirror images of `seeds` as the training images."""
    hashes = {compute_perceptual_hash(make_image(seed)[:, ::-1].copy()): f"train{seed}.jpg" for seed in seeds}
    files.write_json(workdir / TRAINING_HASHES_FILE, {"model": model_digest, "looks": hashes})


def run_eval_command(capsys, workdir, *arguments):
    assert main(["eval", str(workdir), "--allow-code", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_eval_command_matches_scikit_learn(model, workdir, data_directory, capsys):
    true_labels = []
    predicted_labels = []
    for seed in range(4):
        ground_truth = make_ground_truth(seed)
        is_scored = ground_truth != 255
        true_labels.extend(np.take(["background", "blue", "background", "red"], ground_truth[is_scored]))
        prediction = model.predict(make_image(seed))[is_scored]
        predicted_labels.extend(np.take(["background", "red", "background", "blue"], prediction))
    scores = json.loads(run_eval_command(capsys, workdir, data_directory, "--json"))
    expected = 100 * sklearn.metrics.jaccard_score(true_labels, predicted_labels, average="macro")
    assert scores["miou"] == pytest.approx(expected)
    assert list(scores["iou"]) == ["background", "red", "blue"]
    assert scores["images"] == 4
    assert scores["unmatched_classes"] == {"model": ["green"], "data": ["zebra"]}


def test_evaluate_refuses_unreadable_image(model, data_directory):
    os.truncate(data_directory / "images/2.png", files.MAX_FILE_BYTES + 1)  # A sparse file.
    with pytest.raises(UserError, match=r"2\.png is over the limit"):
        webseg_jax.evaluate(model, data_directory)


def test_evaluate_matches_plural_class_names(model, data_directory):
    plural_model = dataclasses.replace(model, classes=("background", "reds", "greens", "blues"))
    expected = webseg_jax.evaluate(model, data_directory)["miou"]
    assert webseg_jax.evaluate(plural_model, data_directory)["miou"] == expected


def test_evaluate_refuses_misspelt_class_until_it_is_mapped(model, data_directory):
    misspelt_model = dataclasses.replace(model, classes=("background", "red", "green", "bleu"))
    with pytest.raises(UserError, match='--class-map "Blue=bleu"'):
        webseg_jax.evaluate(misspelt_model, data_directory)
    scores = webseg_jax.evaluate(misspelt_model, data_directory, class_map={"blue": "bleu"})
    assert scores["miou"] == webseg_jax.evaluate(model, data_directory)["miou"]


def test_eval_command_applies_class_map_and_prints_unmatched_classes(workdir, data_directory, capsys):
    output = run_eval_command(capsys, workdir, data_directory, "--class-map", "blue=green")
    assert "only in the model, and scored as background: blue" in output
    assert "only in the data, and scored as background: zebra" in output


def test_evaluate_excludes_and_counts_near_duplicates(model, workdir, data_directory, tmp_directory):
    write_training_hashes(workdir, model.digest, seeds=[1, 3])
    scores = webseg_jax.evaluate(workdir, data_directory, allow_code=True)
    assert scores["twins"] == {"1.png": "train1.jpg", "3.png": "train3.jpg"}
    assert scores["near_duplicate_count"] == scores["images"] == 2
    assert scores["iou"] == webseg_jax.evaluate(model, write_dataset(tmp_directory / "rest", [0, 2]))["iou"]


def test_evaluate_scores_training_set_only_on_request(model, workdir, data_directory):
    write_training_hashes(workdir, model.digest, seeds=range(4))
    with pytest.raises(UserError, match="--keep-near-duplicates"):
        webseg_jax.evaluate(workdir, data_directory, allow_code=True)
    scores = webseg_jax.evaluate(workdir, data_directory, keep_near_duplicates=True, allow_code=True)
    assert scores["images"] == 4


def test_evaluate_ignores_training_hashes_of_another_model(workdir, data_directory):
    write_training_hashes(workdir, "another digest", seeds=range(4))
    assert webseg_jax.evaluate(workdir, data_directory, allow_code=True)["near_duplicate_count"] is None


def test_evaluate_expands_home_directory(workdir, data_directory, tmp_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_directory))
    assert webseg_jax.evaluate("~/run", "~/data", allow_code=True)["images"] == 4


def test_evaluate_scores_only_centre_crop_with_wilson_protocol(model, tmp_directory):
    # The ground truth is red everywhere, and the image is blue outside the central square.
    tiny.save_image(tmp_directory / "masks/a.png", np.full((40, 80), DATASET_CLASSES.index("RED"), np.uint8))
    prediction = np.pad(np.ones((40, 40), np.uint8), ((0, 0), (20, 20)), constant_values=3)
    tiny.save_image(tmp_directory / "images/a.png", CLASS_COLOURS[prediction])
    (tmp_directory / "classes.txt").write_text("\n".join(DATASET_CLASSES))
    scores = webseg_jax.evaluate(model, tmp_directory, "wilson")
    assert scores["iou"] == {"red": 100}
    assert "centre crop" in scores["protocol"]["scored"]


def test_eval_command_reports_precision_and_recall_for_tags(workdir, tmp_directory, capsys):
    directory = tmp_directory / "tagged"
    for index, class_index in enumerate([1, 1, 1, 3, 0]):
        tiny.save_image(directory / f"{index}.png", CLASS_COLOURS[np.full((9, 9 + index), class_index)])
    (directory / "labels.csv").write_text(
        "image,labels\n0.png,Red\n1.png,\n2.png,red;blue\n3.png,blue\n4.png,blue"
    )
    scores = json.loads(run_eval_command(capsys, workdir, directory, "--json"))
    assert scores["presence"] == {
        "red": {"precision": pytest.approx(200 / 3), "recall": 100, "tagged": 2},
        "blue": {"precision": 100, "recall": pytest.approx(100 / 3), "tagged": 3},
    }
    assert scores["f1"] == pytest.approx((80 + 50) / 2)
    assert "66.7" in run_eval_command(capsys, workdir, directory)
