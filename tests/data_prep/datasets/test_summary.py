from data_prep.datasets.summary import format_summary_line
from data_prep.importers import import_dataset
from tests.support.dataset_files import write_images


def test_format_summary_line_names_layout_classes_and_skipped_files(tmp_directory):
    write_images(tmp_directory, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg", "cover.jpg")
    assert format_summary_line("pets", import_dataset(tmp_directory)).startswith(
        "pets: layout class-directories; 3 images; classes cat (2), dog (1); skipped cover.jpg"
    )
