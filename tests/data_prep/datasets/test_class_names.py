import pytest

from data_prep.datasets.class_names import (
    build_class_list,
    build_class_lookup_table,
    find_likely_misspellings,
    match_classes,
    merge_class_lists,
    parse_class_queries,
)
from data_prep.errors import UserError


@pytest.mark.parametrize(
    "pair",
    "dog/dogs bus/buses puppy/puppies person/People leaf/leaves knife/knives horse/horses sheep/Sheep "
    "mouse/mice potted_plant/Potted-Plants sofa/couches tv/tvmonitors nucleus/nuclei tomato/tomatoes".split(),
)
def test_match_classes_matches_plurals_and_equivalent_names(pair):
    first, second = pair.split("/")
    assert match_classes([first], build_class_list(["other", second])) == [2]
    assert match_classes([second], build_class_list(["other", first])) == [2]


@pytest.mark.parametrize("pair", "car/cares bas/bass cat/car plan/planes".split())
def test_match_classes_rejects_different_words(pair):
    first, second = pair.split("/")
    assert match_classes([first], build_class_list([second])) == [0]


def test_match_classes_keeps_two_classes_of_one_list_distinct():
    both = build_class_list(["glass", "glasses", "sofa", "couch"])
    assert match_classes(both, both) == [0, 1, 2, 3, 4]
    assert match_classes(both, build_class_list(["couch", "glass"])) == [0, 2, 0, 0, 1]
    assert merge_class_lists([both, ["Glasses", "sofas", "cup"]]) == (*both, "cup")


def test_match_classes_prefers_class_names_to_phrases():
    queries = parse_class_queries(["cat", "dog=puppy,cats"])
    assert match_classes(["puppies", "dog", "cats", "cow"], build_class_list(queries), queries) == [
        2,
        2,
        1,
        0,
    ]


def test_build_class_lookup_table_maps_unmatched_class_to_background():
    table = build_class_lookup_table(build_class_list(["cow", "dogs"]), build_class_list(["dog"]))
    assert table[[0, 1, 2, 3, 255]].tolist() == [0, 0, 1, 255, 255]


@pytest.mark.parametrize("pair", "dgo/dog dogg/dog bycicle/bicycle persn/person aeroplan/aeroplane".split())
def test_find_likely_misspellings_reports_typing_errors(pair):
    typed, expected = pair.split("/")
    assert find_likely_misspellings(build_class_list([typed]), build_class_list([expected])) == {
        typed: expected
    }


@pytest.mark.parametrize("pair", "cat/car goat/boat house/horse crow/cow grade1/grade2 dogs/dog".split())
def test_find_likely_misspellings_accepts_different_words(pair):
    first, second = pair.split("/")
    assert not find_likely_misspellings(build_class_list([first]), build_class_list([second]))


def test_find_likely_misspellings_ignores_matched_classes():
    assert not find_likely_misspellings(build_class_list(["bear", "beard"]), build_class_list(["bear"]))


@pytest.mark.parametrize("arguments", [["background"], ["=cat"], ["cat", "Cat"]])
def test_parse_class_queries_rejects_invalid_names(arguments):
    with pytest.raises(UserError):
        parse_class_queries(arguments)
