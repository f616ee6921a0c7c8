import pathlib

from data_prep.arguments import as_list


def test_as_list_wraps_single_values():
    for value in ("cat", pathlib.Path("a.jpg"), 1.0):
        assert as_list(value) == [value]


def test_as_list_consumes_iterators():
    assert as_list(iter(("a", "b"))) == as_list(("a", "b")) == ["a", "b"]
