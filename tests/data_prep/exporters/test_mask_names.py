import os

from hypothesis import given
from hypothesis import strategies as st

from data_prep.datasets.dataset import Record
from data_prep.exporters.mask_names import assign_mask_names
from data_prep.storage.files import Blob


def make_records(names):
    return [Record(name, Blob(f"/data/{name}")) for name in names]


def test_assign_mask_names_uses_path_only_for_shared_stems():
    records = make_records(["a.png", "A.bmp", "sub/a.png", "a_png.png", "sub/b.jpg"])
    assert assign_mask_names(records) == ["a_png_2", "A_bmp", "sub_a_png", "a_png", "b"]


def test_assign_mask_names_numbers_tiff_pages():
    records = [Record("a.tif", Blob("/data/a.tif")), Record("a.tif#2", Blob("/data/a.tif", page_index=1))]
    assert assign_mask_names(records) == ["a", "a_page2"]


def test_assign_mask_names_limits_length_in_bytes():
    names = assign_mask_names(make_records([f"{'猫' * 80}/{directory}/a.jpg" for directory in "xy"]))
    assert max(len(os.fsencode(name)) for name in names) <= 200


@given(st.lists(st.sampled_from(["a.jpg", "A.jpg", "a/a.jpg", "a_jpg.png", "a_jpg_2.png", "a_a_jpg.png"])))
def test_assign_mask_names_returns_distinct_names_ignoring_case(image_names):
    names = assign_mask_names(make_records(image_names))
    assert len({name.casefold() for name in names}) == len(image_names)
