import csv
import pathlib

from data_prep.crawl.sources import open_source
from data_prep.importers import import_dataset
from data_prep.storage import files
from tests.support.fake_downloads import (
    FakeSearchResult,
    encode_image,
    make_search_results,
    make_test_image,
)
from tests.support.fake_web import run_crawl


def test_preview_shows_queries_and_deleted_file_is_not_restored(fake_web, tmp_directory, monkeypatch):
    expansions = {"dog": ["German shepherd"], "pallet": None}
    monkeypatch.setattr("data_prep.language.queries.expand_query", lambda name, _: expansions[name])
    server = fake_web.start_server(
        make_search_results("dog", 18)
        + make_search_results("German shepherd", 5, first_seed=40)
        + make_search_results("pallet", 3, first_seed=50)
    )
    summary = run_crawl(tmp_directory, ["dog", "pallet"], preview=True, expand=True)
    assert (summary["dog"]["images"], summary["dog"]["queries"]) == (20, ["dog", "German shepherd"])
    assert (summary["pallet"]["queries"], summary["pallet"]["ambiguous"]) == (["pallet"], True)
    page = (tmp_directory / "preview.html").read_text()
    assert page.count("<img") == 23 and "<b>german shepherd</b>" in page and "not endorsed" in page

    (deleted_path,) = (tmp_directory / "dog").glob(f"{files.hash_bytes(server.results[0].body)}.*")
    deleted_path.unlink()
    assert len(open_source(f"folder:{tmp_directory}").build_dataset({"dog": ("dog",)})) == 19
    server.add_results([FakeSearchResult("dog", encode_image(make_test_image(0, (90, 120))))])
    assert run_crawl(tmp_directory, "dog", "commons")["dog"]["left_out"] == {"deleted by the user": 2}
    assert not deleted_path.exists()
    assert len(import_dataset(tmp_directory)) == 17 + 3


def test_outputs_escape_untrusted_text(fake_web, tmp_directory):
    class_name = '../<script>"cat" !!x'
    server = fake_web.start_server(make_search_results("script cat x", 1, creator="=HYPERLINK(1)"))
    run_crawl(tmp_directory, class_name, ["commons", "searxng"], preview=True)
    assert [path.name for path in pathlib.Path(tmp_directory).glob("[!.]*/")] == ["script_cat_x"]
    assert "<script" not in (tmp_directory / "preview.html").read_text()
    assert not server.violations
    with open(tmp_directory / "attribution.csv", encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["creator"] == "'=HYPERLINK(1)"
