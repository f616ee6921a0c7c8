"""The model card that `learn` and `extend` write."""

import shutil

import pytest

import webseg_jax
from data_prep.storage import files
from tests import tiny
from tests.support.fake_hub import serve_fake_hub


@pytest.fixture(scope="module")
def workdir(synthetic_data_directory, tmp_path_factory):
    """A run on a crawl and on tagged images, all under a directory named `private`."""
    root = files.resolve_path(tmp_path_factory.mktemp("private"))
    shutil.copytree(tiny.ROOT / "tests/stored/crawl-1", root / "crawl")
    shutil.copytree(synthetic_data_directory / "web/car", root / "<b>photos")
    names = sorted(path.name for path in (root / "<b>photos").iterdir())
    files.write_csv(root / "<b>photos/labels.csv", [("image", "labels"), *((name, "car") for name in names)])
    (root / "manifest.jsonl").write_text("Not webseg's file.")
    webseg_jax.learn(
        ["cat", "car"],
        sources=f"folder:{root}/crawl",
        data=root / "<b>photos",
        val=synthetic_data_directory / "val",
        workdir=root / "run",
        config=tiny.make_config(inference__crf=False, filter__keep=1),
    )
    return root / "run"


def test_card_has_classes_sources_licences_and_scores(workdir):
    card = (workdir / "model/README.md").read_text()
    results = files.read_json(workdir / "results.json")
    expected_rows = [
        "| 2 | car |",
        "| Local data: \\<b\\>photos | not recorded | 10 |",
        "| Web search: commons | CC BY | 2 |",
        "| Web search: openverse | CC BY-NC | 1 |",
        f"| car | {results['iou']['car']:.1f} |",
    ]
    assert set(expected_rows) <= set(card.splitlines())
    assert f"mean IoU is {results['miou']:.1f}% on 6 validation images" in card
    assert "random initialization" in card
    assert "private" not in card and "127.0.0.1" not in card


def test_save_keeps_card_of_loaded_model(workdir, tmp_directory):
    webseg_jax.load(workdir, allow_code=True).save(tmp_directory)
    for name in ("README.md", "model.json"):
        assert (tmp_directory / name).read_bytes() == (workdir / "model" / name).read_bytes()


def test_extend_takes_hub_model_and_names_it_in_card(workdir, tmp_directory, monkeypatch):
    with serve_fake_hub(monkeypatch, tmp_directory / "cache") as hub:
        hub.add_commit("owner/base", {path.name: path.read_bytes() for path in (workdir / "model").iterdir()})
        webseg_jax.extend(
            "hf://owner/base",
            "dog",
            sources=f"folder:{workdir.parent}/crawl",
            workdir=tmp_directory / "run",
            allow_code=True,
            config=tiny.make_config(graft__input__size=48, graft__train__steps=5, filter__keep=1),
        )
    card = (tmp_directory / "run/model/README.md").read_text()
    assert "| 3 | dog |" in card and "was not scored" in card
    assert webseg_jax.load(workdir, allow_code=True).digest in card
