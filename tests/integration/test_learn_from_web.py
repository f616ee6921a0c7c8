"""`webseg learn` with search services, against fake servers that enforce the services' limits."""

import socket

import pytest

import webseg_jax
from data_prep.errors import UserError
from data_prep.imaging import images
from data_prep.importers import voc
from data_prep.storage import files, locks, object_store
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests import tiny
from tests.support import fake_object_store
from tests.support.fake_downloads import FakeSearchResult, encode_image, make_search_results
from tests.support.fake_web import FakeWeb, read_manifest_rows, run_crawl
from webseg_jax.cli import main
from webseg_jax.inference import explicit_filter


@pytest.fixture
def fake_web(monkeypatch):
    with FakeWeb(monkeypatch) as web:
        yield web


@pytest.fixture
def bucket(tmp_directory, monkeypatch):
    return fake_object_store.create_bucket(tmp_directory / "objects", monkeypatch)


def make_web_config(**overrides):
    return tiny.make_config(
        inference__crf=False, crawl__expand=False, crawl__explicit_filter=False, filter__keep=1, **overrides
    )


def read_search_results(directory):
    return [
        FakeSearchResult(path.parent.name, path.read_bytes()) for path in sorted(directory.glob("*/*.jpg"))
    ]


@pytest.mark.parametrize(
    ("class_names", "estimate"),
    [
        (("cat", "dog"), "240 images need about 7 search calls and 3 minutes"),
        pytest.param(
            voc.CLASSES[1:], "2400 images need about 61 search calls and 22 minutes", marks=pytest.mark.slow
        ),
    ],
)
def test_learn_with_default_sources_completes_within_limits(
    fake_web, tmp_directory, monkeypatch, capsys, class_names, estimate
):
    """Commons lacks 20 images of the first two classes, which Openverse supplies as Wikimedia originals."""
    commons = fake_web.start_server(services=["commons"])
    openverse = fake_web.start_server(services=["openverse"], host="localhost")
    for index, name in enumerate(class_names):
        results = make_search_results(name, 130, first_seed=1000 * index, wikimedia_width=3000)
        for result in results[::10]:
            result.wikimedia_width = 640
        split_index = 100 if index < 2 else 130
        commons.add_results(results[:split_index])
        openverse.add_results(results[split_index:])
    screened_images = []
    monkeypatch.setattr(
        explicit_filter.ExplicitImageFilter,
        "compute_probabilities",
        lambda _, batch: screened_images.extend(batch) or [0.0] * len(batch),
    )
    flags = [flag for flag in tiny.make_flags(inference__crf=False) if "crawl." not in flag]

    assert main(["learn", *class_names, "--workdir", str(tmp_directory), *flags]) == 0

    output = capsys.readouterr()
    assert estimate in output.err and "not endorsed" in output.out
    assert webseg_jax.load(tmp_directory, allow_code=True).classes == ("background", *class_names)
    assert len(read_manifest_rows(tmp_directory / "crawl")) == len(screened_images) == 120 * len(class_names)
    assert len(openverse.search_calls) == 2
    assert not commons.violations and not openverse.violations
    assert "attribution.csv" in (tmp_directory / "report.html").read_text()


def test_learn_resumes_after_outage_and_applies_exclusions(
    fake_web, tmp_directory, synthetic_data_directory, monkeypatch, capsys
):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for name in ("OPENVERSE", "COMMONS"):
            monkeypatch.setenv(f"WEBSEG_{name}_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        flags = ["--per-class", "8", *tiny.make_flags(crawl__expand=False)]
        assert main(["learn", "car", "fish", "--workdir", str(tmp_directory), *flags]) == 2
    assert "no connection to http://127.0.0.1" in capsys.readouterr().err.splitlines()[-1]

    validation_directory = synthetic_data_directory / "val"
    validation_image = images.read_image(files.Blob(str(validation_directory / "images" / "001.jpg")))
    near_duplicate = FakeSearchResult("car", encode_image(validation_image, quality=70))
    fake_web.start_server([near_duplicate, *read_search_results(synthetic_data_directory / "web")])
    results = webseg_jax.learn(
        ["car", "fish"],
        workdir=tmp_directory,
        exclude=validation_directory,
        config=make_web_config(crawl__per_class=8, crawl__licences="by,by-sa"),
    )
    car_summary = results["crawl"]["classes"]["car"]
    assert (car_summary["images"], car_summary["left_out"]["near-duplicate of an excluded image"]) == (8, 1)


@pytest.mark.parametrize("flag", ["--source", "--data"])
def test_learn_filters_crawl_directory_by_licence(fake_web, tmp_directory, flag):
    fake_web.start_server(make_search_results("cat", 2) + make_search_results("cat", 3, 2, licence="by-nc"))
    run_crawl(tmp_directory / "web")
    prefix, stage_name = ("folder:", "web") if flag == "--source" else ("", "data")
    arguments = [flag, f"{prefix}{tmp_directory / 'web'}", "--licence", "commercial", "--until", stage_name]
    assert main(["learn", "--workdir", str(tmp_directory / "run"), *arguments, *tiny.make_flags()]) == 0
    (stage_directory,) = (tmp_directory / "run" / "stages").glob(f"{stage_name}-*")
    assert len(read_manifest_rows(stage_directory)) == 2


def test_learn_keeps_crawl_and_feature_cache_in_bucket(
    fake_web, bucket, tmp_directory, synthetic_data_directory, monkeypatch
):
    server = fake_web.start_server(read_search_results(synthetic_data_directory / "web"))
    config = make_web_config(crawl__per_class=5, engine__cache_dir=f"{bucket}/features")
    options = {"workdir": bucket / "run", "sources": "openverse", "config": config}
    webseg_jax.learn(["car", "fish"], **options)
    request_count = len(server.file_requests)

    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "second-host"))
    results = webseg_jax.learn(["car", "fish"], redo="head", **options)

    assert [stage["name"] for stage in results["stages"] if not stage["reused"]] == ["head"]
    assert len(server.file_requests) == request_count
    assert (bucket / "run/crawl/attribution.csv").exists()
    assert object_store.list_file_sizes(bucket / "features")
    assert webseg_jax.clean(bucket / "run") > 0
    assert not object_store.list_file_sizes(bucket / "features")


@pytest.mark.parametrize("is_remote", [False, True])
def test_learn_refuses_locked_work_directory(synthetic_data_directory, tmp_directory, bucket, is_remote):
    workdir = (bucket if is_remote else tmp_directory) / "run"
    claim_output_directory(workdir, OutputKind.RUN)
    with locks.lock_directory(workdir), pytest.raises(UserError, match="another run is using"):
        webseg_jax.learn(workdir=workdir, data=synthetic_data_directory / "train", config=tiny.make_config())
