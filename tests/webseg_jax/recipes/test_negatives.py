import asyncio
import collections
import csv
import os
import shutil

import aiohttp
import pytest

import webseg_jax
from data_prep.crawl import crawler
from data_prep.errors import UserError
from data_prep.language import wordnet
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests import tiny
from tests.support.fake_downloads import FakeSearchResult, make_search_results, make_test_image
from tests.support.fake_web import FakeWeb, list_bodies, read_stored_images
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline
from webseg_jax.pipeline.run_inputs import load_run_inputs
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.recipes import ingestion
from webseg_jax.recipes.negatives import load_negative_images
from webseg_jax.settings import EngineSettings

SCENES = ["street", "living room", "landscape", "kitchen", "garden", "beach"]


@pytest.fixture
def fake_web(monkeypatch):
    """WordNet is unavailable, so the queries are `SCENES`."""

    def raise_missing_wordnet(*_):
        raise UserError("WordNet is not installed")

    monkeypatch.setattr(wordnet, "get_weighted_synsets", raise_missing_wordnet)
    with FakeWeb(monkeypatch) as web:
        yield web


@pytest.fixture
def source_directory(tmp_directory):
    """`dog/0.png` has the seed 200, and so on."""
    counts = {"background": 1, "cats": 2, "dog": 5, "horse": 1, "kitten": 2, "sheep": 5}
    for index, (label, count) in enumerate(counts.items()):
        for rank in range(count):
            tiny.save_image(tmp_directory / f"web/{label}/{rank}.png", make_test_image(100 * index + rank))
    return tmp_directory / "web"


def make_scene_results(count, **fields):
    return [
        result
        for index, scene in enumerate(SCENES)
        for result in make_search_results(scene, count, 1000 * (index + 1), **fields)
    ]


def start_server(fake_web, scene_results, **options):
    return fake_web.start_server(make_search_results("cat", 2, 50) + scene_results, **options)


def run_stages(
    workdir, sources, image_count, classes=("cat=kitten",), exclude=(), dry_run=False, **overrides
):
    """Returns the dataset of negatives, or None if the graph has none."""
    config = tiny.make_config(**{"crawl__per_class": 2, "crawl__expand": False} | overrides)
    inputs = load_run_inputs(config, classes, source_specs=sources, exclusion_specs=exclude)
    pipeline = Pipeline()
    ingestion.load_training_datasets(pipeline, inputs)
    output = load_negative_images(pipeline, inputs, image_count)
    runner = PipelineRunner(pipeline, workdir, parse_settings(EngineSettings, config.engine), dry_run=dry_run)
    runner.run()
    return None if output is None or dry_run else runner.get_value(output)


def list_names(dataset):
    return sorted(record.name for record in dataset.records)


def list_warnings(caplog):
    return [
        message for message in caplog.messages if message.startswith("negatives:") and "because" in message
    ]


def forbid_requests(monkeypatch):
    for name in ("get", "request"):
        monkeypatch.setattr(aiohttp.ClientSession, name, lambda *_, **__: pytest.fail("a request was sent"))


def test_other_subdirectories_are_sampled_in_round_robin_order(source_directory, tmp_directory):
    dataset = run_stages(tmp_directory / "run", [f"folder:{source_directory}"], 6)
    expected_names = ["dog/0.png", "dog/1.png", "dog/2.png", "horse/0.png", "sheep/0.png", "sheep/1.png"]
    assert list_names(dataset) == expected_names
    assert {(record.tags, record.is_web_image, record.shape) for record in dataset.records} == {
        (None, True, (60, 80))
    }
    assert dataset.classes == ("background", "cat")


def test_excluded_image_is_rejected(source_directory, tmp_directory):
    exclude = [source_directory / "horse"]
    dataset = run_stages(tmp_directory / "run", [f"folder:{source_directory}"], 3, exclude=exclude)
    assert list_names(dataset) == ["dog/0.png", "sheep/0.png"]


@pytest.mark.parametrize(("classes", "image_count"), [((), 5), (("cat",), 0)])
def test_result_is_none_without_candidates(source_directory, tmp_directory, classes, image_count):
    assert run_stages(tmp_directory / "run", [f"folder:{source_directory}"], image_count, classes) is None


@pytest.mark.parametrize(("results_per_scene", "expected_counts"), [(2, (4, 4)), (0, (0, 8))])
def test_search_and_directory_share_image_count(
    fake_web, source_directory, tmp_directory, results_per_scene, expected_counts
):
    start_server(fake_web, make_scene_results(results_per_scene))
    dataset = run_stages(tmp_directory / "run", ["commons", f"folder:{source_directory}"], 8)
    counts = collections.Counter(name.startswith("negative/") for name in list_names(dataset))
    assert (counts[True], counts[False]) == expected_counts


def test_completed_search_is_attributed_kept_by_clean_and_replayed(fake_web, tmp_directory, monkeypatch):
    server = start_server(fake_web, make_scene_results(3))
    claim_output_directory(tmp_directory, OutputKind.RUN)
    run_stages(tmp_directory, (), 12, dry_run=True)
    assert not server.search_calls

    dataset = run_stages(tmp_directory, (), 12)

    queries = [call["gsrsearch"].removeprefix("filetype:bitmap ") for call in server.search_calls]
    assert queries[-6:] == SCENES and set(queries[:-6]) == {"cat", "kitten"}
    with open(tmp_directory / "negatives/attribution.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["image"] for row in rows) == list_names(dataset)
    assert collections.Counter(row["query"] for row in rows) == dict.fromkeys(SCENES, 2)
    assert {(record.tags, record.is_web_image) for record in dataset.records} == {(None, True)}

    shutil.copy(tiny.ROOT / "tests/stored/config-1/fast.json", tmp_directory / "config.json")
    files.write_json(tmp_directory / "results.json", {"finished": True, "stages": []})
    assert webseg_jax.clean(tmp_directory) > 0
    forbid_requests(monkeypatch)
    fake_web.set_openverse_key()  # It reverses the order of the default sources.
    monkeypatch.setattr(crawler, "list_negative_queries", lambda _: ["lion"])  # As if WordNet were installed.
    assert run_stages(tmp_directory, (), 12).fingerprint == dataset.fingerprint


def test_search_reads_one_page_per_query_and_applies_licence_filter(fake_web, tmp_directory):
    allowed_results = make_search_results("street", 2, 500)
    other_results = [FakeSearchResult(scene, licence="by-nc") for scene in SCENES * 120]
    server = start_server(fake_web, allowed_results + other_results)
    dataset = run_stages(tmp_directory, ["commons", "openverse"], 10, ["cat"], crawl__licences="commercial")
    assert sorted(record.image.read() for record in dataset.records) == list_bodies(allowed_results)
    assert len(server.search_calls) == 1 + len(SCENES)


def test_explicit_image_is_not_stored(fake_web, tmp_directory, monkeypatch):
    def classify_images(images):
        return [image.shape[0] > image.shape[1] for image in images]

    explicit_result = FakeSearchResult("street", tiny.encode_image(make_test_image(7, (80, 60))))
    scene_results = make_scene_results(1)
    start_server(fake_web, [explicit_result, *scene_results])
    monkeypatch.setattr(ingestion, "create_explicit_filter", lambda _: classify_images)
    assert len(run_stages(tmp_directory, ["commons"], 7)) == 6
    assert read_stored_images(tmp_directory / "negatives") == list_bodies(scene_results)


def test_exceeded_quota_warns_once_and_rerun_resumes(fake_web, tmp_directory, caplog):
    server = start_server(fake_web, make_scene_results(1), daily_search_limit=3)
    assert len(run_stages(tmp_directory, ["openverse"], 6, ["cat"])) == 2
    (warning,) = list_warnings(caplog)
    assert "2 of 6" in warning and "out of quota" in warning

    server.daily_search_limit = 10
    assert len(run_stages(tmp_directory, ["openverse"], 6, ["cat"])) == 6
    assert len(list_warnings(caplog)) == 1 and len(server.search_calls) == 7
    assert [server.download_counts[result.path] for result in server.results] == [1] * 8


def test_outage_warns_once(fake_web, tmp_directory, caplog):
    server = start_server(fake_web, make_scene_results(1))
    run_stages(tmp_directory, ["commons"], 0)
    server.scripted_responses += [aiohttp.web.Response(status=503) for _ in range(10)]
    assert len(run_stages(tmp_directory, ["commons"], 6)) == 0
    (warning,) = list_warnings(caplog)
    assert "HTTP 503" in warning


def test_stalled_download_ends_at_timeout(fake_web, tmp_directory, monkeypatch, caplog):
    async def stall_response(_):
        await asyncio.Event().wait()

    start_server(fake_web, [FakeSearchResult("street", stall_response)])
    monkeypatch.setattr(crawler, "_NEGATIVE_BASE_TIMEOUT_SECONDS", 0.25)
    monkeypatch.setattr(crawler, "_NEGATIVE_TIMEOUT_SECONDS_PER_IMAGE", 0.25)
    assert len(run_stages(tmp_directory, ["commons"], 1, crawl__deadline=600)) == 0
    (warning,) = list_warnings(caplog)
    assert "timeout of 0.5 seconds" in warning


def test_existing_user_directory_is_not_modified(fake_web, tmp_directory, caplog):
    start_server(fake_web, make_scene_results(1))
    tiny.save_image(tmp_directory / "negatives/a.png", make_test_image(0))
    assert len(run_stages(tmp_directory, ["commons"], 6)) == 0
    assert os.listdir(tmp_directory / "negatives") == ["a.png"]
    assert "did not create" in list_warnings(caplog)[0]


def test_crawl_of_first_release_causes_no_search(fake_web, tmp_directory, monkeypatch, caplog):
    shutil.copytree(tiny.ROOT / "tests/stored/crawl-1", tmp_directory / "crawl")
    forbid_requests(monkeypatch)
    sources = [f"{name}:http://127.0.0.1:18099" for name in ("commons", "openverse")]
    for _ in range(2):
        dataset = run_stages(
            tmp_directory, sources, 6, ["cat", "dog"], crawl__per_class=4, crawl__expand=True
        )
        assert len(dataset) == 0
    assert not list_warnings(caplog)
