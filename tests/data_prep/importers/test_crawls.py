from data_prep.datasets.manifest import save_rows
from data_prep.importers import import_dataset
from data_prep.importers.crawls import read_crawl_dataset
from tests.support.dataset_files import get_skipped, get_tags, write_images


def test_read_crawl_dataset_follows_moved_deleted_and_added_files(tmp_directory):
    unchanged, moved, deleted, unselected = (f"{digit * 32}.jpg" for digit in "0123")
    names = [f"cat/{name}" for name in (unchanged, moved, deleted)]
    rows = [{"name": name, "image": name, "tags": ["cat"], "web": True} for name in names]
    save_rows(tmp_directory, ("background", "cat", "St. Bernard"), rows)
    write_images(tmp_directory, names[0], f"st_bernard/{moved}", f"cat/{unselected}", "background/added.jpg")
    for dataset in (read_crawl_dataset(tmp_directory), import_dataset(tmp_directory)):
        assert get_tags(dataset) == {
            names[0]: ["cat"],
            f"st_bernard/{moved}": ["St. Bernard"],
            "background/added.jpg": [],
        }
        assert get_skipped(dataset).keys() == {names[2], f"cat/{unselected}"}
