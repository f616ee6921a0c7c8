import functools
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import webseg_jax
from data_prep.datasets import synthetic
from data_prep.storage import files
from tests import tiny
from tests.support import tiny_clip
from webseg_jax import fingerprint
from webseg_jax.cli import main

# The CRF has its own tests, and compiling it takes longer than these runs.
make_config = functools.partial(tiny.make_config, inference__crf=False)


@pytest.fixture(scope="module")
def completed_run(synthetic_data_directory, tmp_path_factory):
    """A directory with the inputs in `inputs/`, and a finished run of `fast` in `run/`."""
    root = files.resolve_path(tmp_path_factory.mktemp("completed"))
    shutil.copytree(synthetic_data_directory, root / "inputs")
    shutil.move(root / "inputs/web/fish", root / "inputs/web/<script>fish")
    (root / "inputs/web/car/broken.jpg").write_bytes(b"<html>")
    list_executed_stages(root)
    return root


@pytest.fixture
def completed_run_copy(completed_run, tmp_directory):
    """`completed_run`, moved together with its inputs."""
    shutil.copytree(completed_run, tmp_directory / "moved")
    return tmp_directory / "moved"


def list_executed_stages(root, config=None, **options):
    """Runs `learn` in `root`, and returns the names of the stages that were not reused."""
    options = {"val": root / "inputs/val"} | options
    results = webseg_jax.learn(
        workdir=root / "run", sources=f"folder:{root}/inputs/web", config=config or make_config(), **options
    )
    return [stage["name"] for stage in results["stages"] if not stage["reused"]]


def read_manifest(workdir, results, stage_name):
    (stage,) = (stage for stage in results["stages"] if stage["name"] == stage_name)
    return files.read_jsonl(workdir / stage["folder"] / "manifest.jsonl")


def test_learn_writes_results_that_agree_with_model(completed_run):
    results = files.read_json(completed_run / "run/results.json")
    stages = {stage["name"]: stage for stage in results["stages"]}
    assert results["finished"] and results["miou"] == stages["head"]["miou"]
    assert stages["seed-head"]["seconds"] > 0
    assert (stages["web"]["images"], stages["web"]["rejected"]) == (40, 1)
    assert "jax" in files.read_json(completed_run / "run/versions.json")
    model = webseg_jax.load(completed_run / "run", allow_code=True)
    assert webseg_jax.evaluate(model, completed_run / "inputs/val")["iou"] == results["iou"]


def test_learn_writes_self_contained_escaped_report(completed_run):
    html = (completed_run / "run/report.html").read_text()
    assert all(
        text in html for text in ("car/broken.jpg", "&lt;script&gt;fish", "<polyline", "data:image/jpeg")
    )
    assert not any(text in html for text in ("<script", "http:", str(completed_run)))


def test_learn_reuses_all_stages_after_move_and_engine_change(completed_run_copy):
    root = completed_run_copy
    assert list_executed_stages(root, make_config(engine__parallel="pmap", engine__workers=2)) == []
    assert list_executed_stages(root, root / "run/config.json") == []
    assert list_executed_stages(root, val=root / "inputs/train") == ["val", "eval-head", "preview"]
    assert not (root / "run/earlier-models").exists()


def test_learn_reruns_only_stages_that_depend_on_change(completed_run_copy):
    root = completed_run_copy
    assert list_executed_stages(root, make_config(inference__flip=True)) == ["eval-head", "preview"]
    assert list_executed_stages(root, redo="seeds") == ["seeds"]
    tiny.save_image(root / "inputs/web/car/000.jpg", tiny.make_random_image(0))
    assert list_executed_stages(root, until="filter") == ["web", "filter"]


@pytest.mark.parametrize(
    ("edited_pattern", "appended_text", "expected_first_stages"),
    [
        (".", "\n# A comment.\n", []),
        ("crawl/(sources/|search_client)", "\nEDITED = True\n", []),
        ("engine/optimizer", "\nEDITED = True\n", ["seed-head"]),
    ],
)
def test_learn_reruns_stages_only_for_relevant_source_edit(
    edited_pattern, appended_text, expected_first_stages, completed_run_copy, tmp_directory, monkeypatch
):
    source_root = tmp_directory / "source"
    for package in ("webseg_jax", "data_prep"):
        shutil.copytree(
            tiny.ROOT / package, source_root / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    summarize_module = fingerprint._summarize_module

    @functools.cache
    def summarize_edited_copy(path):
        copy = files.resolve_path(path.replace(str(tiny.ROOT), str(source_root)))
        if not copy.exists():  # A plugin, or a module that is only in the tests.
            return summarize_module(path)
        if re.search(edited_pattern, path):
            edited_paths.append(path)
            copy.write_text(copy.read_text() + appended_text)
        return summarize_module(str(copy))

    edited_paths = []
    monkeypatch.setattr(fingerprint, "_summarize_module", summarize_edited_copy)
    monkeypatch.setattr(
        fingerprint,
        "_collect_module_digests",
        functools.cache(fingerprint._collect_module_digests.__wrapped__),
    )
    assert list_executed_stages(completed_run_copy, dry_run=True)[:1] == expected_first_stages
    assert bool(edited_paths) != edited_pattern.startswith("crawl")


def test_learn_archives_model_that_it_replaces(completed_run_copy):
    workdir = completed_run_copy / "run"
    earlier_digest = webseg_jax.load(workdir, allow_code=True).digest
    assert list_executed_stages(completed_run_copy, make_config(seed=1))[0] == "seed-head"
    archive = workdir / files.read_json(workdir / "results.json")["earlier_model"]
    assert webseg_jax.load(archive, allow_code=True).digest == earlier_digest
    assert webseg_jax.load(workdir, allow_code=True).digest != earlier_digest
    assert files.read_json(archive / "config.json")["seed"] == 0
    assert files.read_json(archive / "trained_on.json")["model"] == earlier_digest


def test_learn_dry_run_writes_nothing(completed_run_copy):
    root = completed_run_copy
    stage_directories = sorted((root / "run/stages").iterdir())
    assert list_executed_stages(root, make_config(train__steps=7), dry_run=True)[:2] == [
        "seed-head",
        "refined-masks",
    ]
    assert sorted((root / "run/stages").iterdir()) == stage_directories
    plan = webseg_jax.learn(
        workdir=root / "new", data=root / "inputs/train", config=make_config(), dry_run=True
    )
    assert plan["disk"]["cache"] > 0 and not (root / "new").exists()


def test_evaluate_reads_features_that_learn_cached(completed_run_copy, monkeypatch, caplog):
    root = completed_run_copy
    cache_directory = root / "features"
    config = make_config(inference__flip=True, engine__cache_dir=str(cache_directory))
    list_executed_stages(root, config)
    entries = sorted(cache_directory.glob("*/*"))
    model = webseg_jax.load(root / "run", allow_code=True)
    with monkeypatch.context() as patch:
        patch.delattr("data_prep.imaging.transforms.View.transform_image")  # The backbone can get no pixels.
        scores = webseg_jax.evaluate(model, root / "inputs/val")
    assert scores["miou"] == files.read_json(root / "run/results.json")["miou"]

    caplog.clear()
    webseg_jax.evaluate(model, root / "inputs/train", keep_near_duplicates=True)
    assert sorted(cache_directory.glob("*/*")) == entries
    assert "feature cache" not in caplog.text


def test_clean_keeps_current_stages_and_user_files(completed_run_copy, monkeypatch):
    root = completed_run_copy
    config = make_config(inference__flip=True, engine__cache_dir=str(root / "features"))
    list_executed_stages(root, config)
    user_files = [root / "run/stages/notes.txt", root / "features/00/notes.txt"]
    for path in user_files:
        files.write_bytes(path, b"notes")
    monkeypatch.setenv("WEBSEG_CACHE", str(root / "cache"))
    assert webseg_jax.clean(root / "run") > 0
    assert len(list(root.glob("run/stages/eval-*"))) == 1
    assert list(root.glob("features/*/*")) == user_files[1:] and user_files[0].exists()
    assert list_executed_stages(root, config) == []


def test_extend_uses_base_model_images_and_hashes(completed_run, synthetic_data_directory, tmp_directory):
    base_model = webseg_jax.load(completed_run / "run", allow_code=True)
    for index in range(8):
        tiny.save_image(tmp_directory / f"web/noise/{index}.png", tiny.make_random_image(index, (60, 80, 3)))
    validation = shutil.copytree(completed_run / "inputs/val", tmp_directory / "val")
    base_results = files.read_json(completed_run / "run/results.json")
    base_image_name = read_manifest(completed_run / "run", base_results, "seeds")[0]["name"]
    duplicate_path = min((validation / "images").iterdir())
    shutil.copy(completed_run / "inputs/web" / base_image_name, duplicate_path)

    workdir = tmp_directory / "run"
    source = f"folder:{tmp_directory}/web"  # It lacks the old classes.
    results = webseg_jax.extend(
        base_model, "noise", workdir=workdir, sources=source, val=validation, config=make_config()
    )

    training_tags = {tag for row in read_manifest(workdir, results, "seeds") for tag in row["tags"]}
    assert training_tags == {*base_model.classes[1:], "noise"}
    assert (results["images"], list(results["base_model_twins"].values())) == (5, [base_image_name])
    base_hashes = files.read_json(completed_run / "run/trained_on.json")["looks"]
    assert base_hashes.keys() < files.read_json(workdir / "trained_on.json")["looks"].keys()
    with pytest.raises(webseg_jax.UserError, match="holds the model to extend"):
        webseg_jax.extend(base_model, "noise", workdir=completed_run / "run")


def test_fast_recipe_takes_only_tags_from_masks(synthetic_data_directory, tmp_directory):
    data = shutil.copytree(synthetic_data_directory / "train", tmp_directory / "train")
    for path in (data / "masks").iterdir():
        tiny.save_image(path, np.asarray(Image.open(path))[::-1, ::-1].copy())
    options = {"workdir": tmp_directory / "run", "config": make_config()}
    webseg_jax.learn(data=synthetic_data_directory / "train", **options)
    results = webseg_jax.learn(data=data, **options)
    assert [stage["name"] for stage in results["stages"] if not stage["reused"]] == ["data"]


def test_learn_warns_of_missing_negatives_for_single_class(synthetic_data_directory, tmp_directory, capsys):
    source = f"folder:{synthetic_data_directory}/web"
    assert (
        main(["learn", "car", "--source", source, "--workdir", str(tmp_directory), *tiny.make_flags()]) == 0
    )
    assert "directory named `background`" in capsys.readouterr().err
    assert webseg_jax.load(tmp_directory, allow_code=True).classes == ("background", "car")


def test_fast_recipe_tags_album_as_unlabelled_images(synthetic_data_directory, tmp_directory):
    shutil.copytree(synthetic_data_directory / "train/images", tmp_directory / "album/2019")
    validation_images = sorted((synthetic_data_directory / "val/images").iterdir())
    files.write_csv(
        tmp_directory / "tags.csv", [("image", "labels"), *((path, "car") for path in validation_images)]
    )
    workdir = tmp_directory / "run"
    results = webseg_jax.learn(
        ["car"],
        workdir=workdir,
        data=tmp_directory / "album",
        sources=f"folder:{synthetic_data_directory}/web",
        val=tmp_directory / "tags.csv",
        config=make_config(guess__confidence_threshold=0.0),
    )
    assert [row.get("tags") for row in read_manifest(workdir, results, "data")] == [None] * 12
    assert [row["tags"] for row in read_manifest(workdir, results, "seeds")[:12]] == [["car"]] * 12
    assert results["presence"]["car"]["tagged"] == 6
    html = (workdir / "report.html").read_text()
    assert "Recall" in html and "Lowest confidence" in html
    assert str(synthetic_data_directory) not in html


def test_fast_recipe_adds_no_tags_to_background_web_images(synthetic_data_directory, tmp_directory):
    web = shutil.copytree(synthetic_data_directory / "web", tmp_directory / "web")
    (web / "fish").rename(web / "background")
    workdir = tmp_directory / "run"
    config = make_config(guess__confidence_threshold=0.0)
    results = webseg_jax.learn(workdir=workdir, sources=f"folder:{web}", config=config, until="seeds")
    rows = read_manifest(workdir, results, "seeds")
    assert [not row["tags"] for row in rows] == [row["name"].startswith("background") for row in rows]
    assert max(len(row["tags"]) for row in rows) > 1


def test_fast_recipe_learns_unlabelled_images_and_true_masks_with_local_prior(
    synthetic_data_directory, tmp_directory, capsys, accelerator_pipeline
):
    (prior_directory := tmp_directory / "clip").mkdir()
    tiny_clip.write_tiny_clip(prior_directory)
    overrides = {"prior__enabled": True, "prior__weights": prior_directory, "inference__crf": False}
    arguments = ["learn", "car", "--data", synthetic_data_directory / "val/images"]
    arguments += ["--workdir", workdir := tmp_directory / "run", *tiny.make_flags(**overrides)]

    assert main([*map(str, arguments), "--config.guess.confidence_threshold=1"]) != 0
    assert "found no image of car" in capsys.readouterr().err

    arguments += ["--config.guess.confidence_threshold=0", "--masks", synthetic_data_directory / "train"]
    assert main(list(map(str, arguments))) == 0
    results = files.read_json(workdir / "results.json")
    assert [row["tags"] for row in read_manifest(workdir, results, "refined-masks")] == [["car"]] * 6
    assert webseg_jax.load(workdir, allow_code=True).variables["params"].keys() == {"backbone", "head"}


def test_fast_recipe_calibrates_classifier_of_model_from_masks_alone(synthetic_data_directory, tmp_directory):
    def train_classifier(temperature, foreground_bias):
        config = make_config(
            calibration__temperature=temperature, calibration__foreground_bias=foreground_bias
        )
        results = webseg_jax.learn(
            workdir=tmp_directory, masks=synthetic_data_directory / "train", config=config
        )
        assert [stage["name"] for stage in results["stages"]] == ["masks", "head", "preview"]
        return webseg_jax.load(tmp_directory, allow_code=True).variables["params"]["head"]["classifier"]

    expected = {name: value / 4 for name, value in train_classifier(1.0, 0.0).items()}
    expected["bias"] = expected["bias"] + 0.5 * (np.arange(len(expected["bias"])) > 0)
    assert expected["kernel"].any()
    tiny.assert_trees_close(train_classifier(4.0, 2.0), expected)


def test_fast_recipe_distils_fine_tuned_student(synthetic_data_directory, tmp_directory):
    student = {"backbone.name": "tests.tiny:backbone", "input.size": 48, "train.steps": 2, "head.width": 8}
    config = make_config("fast:resnet18", **{f"student.{key}": value for key, value in student.items()})
    options = {"data": synthetic_data_directory / "web", "config": config}
    webseg_jax.learn(["car"], workdir=tmp_directory, **options)
    model = webseg_jax.load(tmp_directory, allow_code=True)
    assert (model.head.name, model.backbone.frozen, model.inference.size) == ("aspp", False, 352)
    assert "student" in webseg_jax.load_config("fast:resnet18,base")
    with pytest.raises(webseg_jax.UserError, match="extend trains no student"):
        webseg_jax.extend(model, "fish", workdir=tmp_directory / "extended", **options)


def test_fast_recipe_learns_synthetic_classes_with_pretrained_weights(tmp_directory, single_device):
    synthetic.write_noisy_web_dataset(tmp_directory / "web", 15)
    synthetic.write_segmentation_dataset(tmp_directory / "val", 8)
    config = webseg_jax.load_config("fast", {"input.size": 224, "inference.size": 224, "train.steps": 40})
    results = webseg_jax.learn(
        workdir=tmp_directory / "run",
        sources=f"folder:{tmp_directory}/web",
        val=tmp_directory / "val",
        config=config,
    )
    assert results["miou"] > 50
