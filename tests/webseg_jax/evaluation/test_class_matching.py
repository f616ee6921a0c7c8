import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError
from data_prep.storage.files import Blob
from webseg_jax.evaluation.class_matching import parse_class_map, rename_to_model_classes


def rename_classes(dataset_classes, model_classes, class_map, queries=None):
    """Returns the renamed foreground classes. Class lists are space-separated, without background."""
    records = tuple(Record(name, Blob(""), (name,)) for name in dataset_classes.split())
    dataset = Dataset(("background", *dataset_classes.split()), records)
    renamed = rename_to_model_classes(dataset, ("background", *model_classes.split()), class_map, queries)
    assert [record.tags for record in renamed.records] == [(name,) for name in renamed.classes[1:]]
    return " ".join(renamed.classes[1:])


@pytest.mark.parametrize(
    ("dataset_classes", "model_classes", "class_map", "expected"),
    [
        ("dog Sofa zebra", "dogs couch", {}, "dogs couch zebra"),
        ("cat bicycle", "cat bicylce", {"bicycle": "bicylce"}, "cat bicylce"),
        ("cat bicycle", "cat bicylce", {"bicycle": "background"}, "cat bicycle"),
        ("cat dog", "cat dog", {"dog": "background"}, "cat background"),
        ("dogs puppy", "dog", {"puppy": "dog"}, "dog dog"),
        ("cat dog", "cat dog", {"cat": "dog", "dog": "cat"}, "dog cat"),
        ("cat horse", "cat car house", {}, "cat horse"),
    ],
)
def test_rename_to_model_classes_applies_names_and_map(dataset_classes, model_classes, class_map, expected):
    assert rename_classes(dataset_classes, model_classes, class_map) == expected


def test_rename_to_model_classes_matches_query_phrases():
    assert rename_classes("puppies cat", "dog", {}, queries={"dog": ("dog", "puppy")}) == "dog cat"


@pytest.mark.parametrize(
    ("model_classes", "class_map", "expected_message"),
    [
        ("cat dgo", {}, '--class-map "dog=dgo"'),
        ("zebra", {}, "the data has the classes cat, dog and the model zebra"),
        ("cat hound", {"hound": "dog"}, "the data has no class 'hound'"),
        ("cat hound", {"dog": "hond"}, "the model has no class 'hond'; did you mean 'hound'"),
        ("cat hound", {"background": "hound"}, "cannot map background"),
    ],
)
def test_rename_to_model_classes_rejects_invalid_names(model_classes, class_map, expected_message):
    with pytest.raises(UserError, match=expected_message):
        rename_classes("cat dog", model_classes, class_map)


def test_parse_class_map_strips_whitespace():
    assert parse_class_map(["potted plant = plant", "puppy=dog"]) == {"potted plant": "plant", "puppy": "dog"}


@pytest.mark.parametrize("arguments", [["dog"], ["dog="], ["=dog"], ["dog=cat", "dog=cow"]])
def test_parse_class_map_rejects_malformed_arguments(arguments):
    with pytest.raises(UserError, match="--class-map"):
        parse_class_map(arguments)
