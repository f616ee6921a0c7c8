import pytest

from data_prep.crawl.mirror import open_local_mirror
from data_prep.storage import files, object_store
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests.support import fake_object_store
from tests.support.fake_downloads import make_search_results
from tests.support.fake_web import run_crawl


@pytest.fixture
def crawl_directory(tmp_directory, monkeypatch):
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "first-host"))
    return fake_object_store.create_bucket(tmp_directory / "objects", monkeypatch) / "crawl"


def list_images(directory):
    return sorted(name for name in object_store.list_file_sizes(directory) if "/" in name)


def test_mirror_keeps_deletions_and_changes_of_other_hosts(
    fake_web, crawl_directory, tmp_directory, monkeypatch
):
    server = fake_web.start_server(
        make_search_results("cat", 4) + make_search_results("dog", 2, first_seed=4)
    )
    run_crawl(crawl_directory, per_class=2)
    deleted_name = list_images(crawl_directory)[0]
    (crawl_directory / deleted_name).unlink()
    run_crawl(crawl_directory, per_class=2)
    with monkeypatch.context() as patch:
        patch.setenv("WEBSEG_CACHE", str(tmp_directory / "second-host"))
        run_crawl(crawl_directory, "dog", per_class=2)
    run_crawl(crawl_directory, per_class=2)
    manifest_names = [row["image"] for row in files.read_jsonl(crawl_directory / "manifest.jsonl")]
    assert manifest_names == list_images(crawl_directory)
    assert len(manifest_names) == 4 and deleted_name not in manifest_names
    assert all(server.download_counts[result.path] <= 1 for result in server.results)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_mirror_keeps_work_of_killed_process_unless_crawl_is_deleted(crawl_directory, is_deleted):
    claim_output_directory(crawl_directory, OutputKind.CRAWL)
    with open_local_mirror(crawl_directory) as mirror:
        pass
    files.write_bytes(mirror / "cat" / "a.jpg", b"not uploaded")
    if is_deleted:
        crawl_directory.rmtree()
        claim_output_directory(crawl_directory, OutputKind.CRAWL)
    with open_local_mirror(crawl_directory):
        pass
    assert list_images(crawl_directory) == ([] if is_deleted else ["cat/a.jpg"])
