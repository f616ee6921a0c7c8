"""The text functions that need WordNet."""

import pytest

from data_prep.datasets.class_names import parse_class_queries
from data_prep.importers import voc
from data_prep.language import wordnet
from data_prep.language.queries import expand_query, list_negative_queries
from data_prep.language.similarity import (
    CaptionFilterSettings,
    are_captions_similar,
    compute_noun_similarity,
    extract_nouns,
)
from data_prep.language.tags import CaptionTagger

# From Figure 2 of the supplement of Liu 2024.
PAPER_EXAMPLES = {
    "a man sitting on a small plane": "aeroplane person",
    "a bicycle parked next to a red car": "bicycle car",
    "a boat with a bunch of birds on it": "bird boat",
    "a cat laying on a chair with a cat on top of it": "cat chair",
    "a chair with a flower pot sitting on top of it": "chair pottedplant",
    "a cow is being held by a person": "cow person",
    "a dining table with chairs": "chair diningtable",
    "a dog laying on the ground next to a car": "car dog",
    "a man riding a horse with a cow": "cow horse person",
    "a man is sitting on a motorcycle with a dog": "dog motorbike person",
    "a cat is sitting in a pot with a flower in it": "cat pottedplant",
    "a sheep and a bird are standing in a field": "bird sheep",
}
EDGE_CASES = {
    "a train car": "train",
    "a train, car and bus": "bus car train",
    "two hot dogs": "",
    "Buses, couches and BABIES": "bus person sofa",
    "a sports car at a bus stop": "car",
    "a carpet in training": "",
}


@pytest.mark.parametrize(("caption", "expected_tags"), (PAPER_EXAMPLES | EDGE_CASES).items())
def test_caption_tagger_finds_voc_classes(caption, expected_tags):
    assert CaptionTagger(dict.fromkeys(voc.CLASSES[1:], ()))(caption) == tuple(expected_tags.split())


def test_caption_tagger_uses_phrases_and_wordnet_for_other_classes():
    tagger = CaptionTagger({"truck": (), "pallet": ("skid",), "goose": (), "car": (), "gizmo-9": ()})
    assert tagger("geese beside a tow truck and skids") == ("truck", "pallet", "goose")
    assert tagger("a fire engine and a Gizmo 9") == ("truck", "gizmo-9")
    assert tagger("a painter's palette in a train car") == ()


def test_expand_query_expands_only_unambiguous_names():
    assert "German shepherd" in expand_query("dog", ("dog",))
    assert "automobile" in expand_query("Cars", ("Cars",))
    assert [expand_query(name, (name,)) for name in ("pallet", "mouse", "crane")] == [None] * 3
    assert expand_query("gizmo-9", ("gizmo-9",)) == expand_query("person", ("person",)) == []


def test_disambiguate_sense_uses_phrases():
    synset = wordnet.disambiguate_sense("crane", ("crane", "whooping crane"))
    assert synset.definition().startswith("large long-necked")


@pytest.mark.parametrize(
    ("first", "second", "expected_released", "expected_weighted"),
    [
        ("bird", "sofa", 1.0, 0.05),
        ("dog", "airplane", 0.78, 0.02),
        ("dog", "cat", 0.97, 0.6),
        ("bird", "flamingo", 0.63, 0.66),
    ],
)
def test_compute_noun_similarity_matches_independent_implementation(
    first, second, expected_released, expected_weighted
):
    assert compute_noun_similarity(first, second, "released") == pytest.approx(expected_released, abs=0.011)
    assert compute_noun_similarity(first, second, "weighted") == pytest.approx(expected_weighted, abs=0.011)


def test_are_captions_similar_compares_first_nouns():
    assert extract_nouns("two brown ducks standing on a dining table") == ("duck", "dining table")
    assert are_captions_similar("a girl on a bed", "men in a field")
    captions = ("a lamp, a window and a dog", "a puppy")
    assert not are_captions_similar(*captions)
    assert are_captions_similar(*captions, CaptionFilterSettings(nouns=0))
    assert not are_captions_similar("", "a bird")
    assert not are_captions_similar("a sofa", "a bird")
    assert are_captions_similar("a sofa", "a bird", CaptionFilterSettings(descriptor="released"))


@pytest.mark.parametrize(
    ("class_arguments", "expected_queries", "unexpected_queries"),
    [
        (["sheep"], {"cattle", "antelope", "goat", "street", "living room", "landscape"}, set()),
        (["cat"], {"dog"}, {"big cat", "lion"}),
        (["sheep", "car"], {"cattle", "truck"}, set()),
        (["sheep", "caprine animal"], {"antelope"}, {"goat"}),  # A synonym.
        (["car", "pickup"], set(), {"truck"}),  # A hypernym.
        (["sheep", "bovine"], {"goat"}, {"cattle"}),  # A hyponym.
        (["horse"], set(), {"wild ass", "domestic ass"}),
        (["bus"], {"train"}, {"local"}),
    ],
)
def test_negative_queries_have_siblings_unrelated_to_every_class(
    class_arguments, expected_queries, unexpected_queries
):
    queries = list_negative_queries(parse_class_queries(class_arguments))
    assert len(set(queries)) == len(queries) == 6
    assert expected_queries <= set(queries) and unexpected_queries.isdisjoint(queries)


@pytest.mark.parametrize("name", ["person", "teacher", "hand", "part_a7"])
def test_negative_queries_of_person_or_unknown_name_are_scenes(name):
    expected_queries = ["street", "living room", "landscape", "kitchen", "garden", "beach"]
    assert list_negative_queries({name: (name,)}) == expected_queries


def test_negative_queries_omit_scene_that_is_a_class():
    queries = list_negative_queries(parse_class_queries(["Streets", "a7=living_room"]))
    assert "landscape" in queries and {"street", "living room"}.isdisjoint(queries)
