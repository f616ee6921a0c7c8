import pytest

from data_prep.crawl.licence_filter import filter_by_licence
from data_prep.crawl.sources import open_source
from data_prep.datasets.class_names import parse_class_queries
from data_prep.errors import UserError
from data_prep.importers import import_dataset
from data_prep.storage import files
from tests.support.fake_downloads import encode_image, make_search_results, make_test_image
from tests.support.fake_web import list_bodies, read_manifest_rows, read_stored_images, run_crawl


def write_images(directory, names):
    for seed, name in enumerate(names):
        files.write_bytes(directory / name, encode_image(make_test_image(seed)))


def test_directory_source_matches_equivalent_names_and_phrases(tmp_directory):
    names = ["sofa/0.jpg", "Puppies/1.jpg", "dogs/2.jpg", "background/3.jpg", "cat/4.jpg"]
    write_images(tmp_directory / "web", names)
    spec = f"folder:{tmp_directory / 'web'}"
    dataset = open_source(spec).build_dataset(parse_class_queries(["couch", "dog=puppy"]))
    assert {record.name: record.tags for record in dataset.records} == {
        "sofa/0.jpg": ("couch",),
        "Puppies/1.jpg": ("dog",),
        "dogs/2.jpg": ("dog",),
        "background/3.jpg": ("background",),
    }
    summary = run_crawl(tmp_directory / "crawl", ["couch", "dog=puppy"], spec)
    assert (summary["couch"]["images"], summary["dog"]["images"]) == (1, 2)


def test_directory_source_matches_sentences_against_captions(tmp_directory):
    captions = {
        "web/a/0.jpg": "two cats on a sofa",
        "web/a/1.jpg": "a cat in a tree",
        "web/b/2.jpg": "a sofa",
    }
    write_images(tmp_directory, captions)
    rows = ({"image": name, "caption": caption} for name, caption in captions.items())
    files.write_jsonl(tmp_directory / "captions.jsonl", rows)
    spec = f"folder:{tmp_directory / 'web'}"
    dataset = open_source(spec).build_dataset({"cat": ("cat", "the sofa with a cat")})
    assert [record.name for record in dataset.records] == ["a/0.jpg"]
    run_crawl(tmp_directory / "crawl", "cat=a cat asleep on the sofa", spec)
    assert len(read_manifest_rows(tmp_directory / "crawl")) == 2


def test_licences_filter_a_crawl_directory_by_its_manifest(fake_web, tmp_directory):
    commercial = make_search_results("cat", 2)
    fake_web.start_server(commercial + make_search_results("cat", 3, first_seed=2, licence="by-nc"))
    run_crawl(tmp_directory / "all")
    spec = f"folder:{tmp_directory / 'all'}"
    for dataset in (
        open_source(spec, ["commercial"]).build_dataset({"cat": ("cat",)}),
        filter_by_licence(import_dataset(tmp_directory / "all"), ["commercial"]),
    ):
        assert sorted(record.image.read() for record in dataset.records) == list_bodies(commercial)
    run_crawl(tmp_directory / "commercial", sources=spec, licences=("commercial",))
    assert read_stored_images(tmp_directory / "commercial") == list_bodies(commercial)
    rows = read_manifest_rows(tmp_directory / "commercial")
    assert {(row["creator"], row["licence"]) for row in rows} == {("Ana", "by")}


def test_licences_refuse_a_directory_without_licence_data(tmp_directory):
    write_images(tmp_directory, ["cat/0.jpg"])
    with pytest.raises(UserError, match="omit --licence"):
        open_source(f"folder:{tmp_directory}", ["commercial"])
    assert len(filter_by_licence(import_dataset(tmp_directory), ["commercial"])) == 1
