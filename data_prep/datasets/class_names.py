"""Class names: normalization, matching between two class lists, and `name=phrase` arguments."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from data_prep.errors import UserError
from data_prep.imaging.masks import VOID

BACKGROUND = "background"
MAX_CLASSES = VOID - 1

# Maps each class name to its search phrases. The first phrase is the name itself.
ClassQueries = dict[str, tuple[str, ...]]

_VOC_TO_COCO_NAMES = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
# (plural suffix pattern, singular suffix). A plural can match several rules: "leaves", "knives", "gloves".
_PLURAL_RULES = (
    (r"(?<=.[^s])s", ""),
    (r"(?:(?<=[sxzo])|(?<=[cs]h))es", ""),
    (r"(?<=.)ies", "y"),
    (r"(?<=..)ves", "f"),
    (r"(?<=..)ves", "fe"),
    (r"(?<=...)i", "us"),
    (r"(?<=...)ae", "a"),
    (r"(?<=..)ia", "ium"),
    (r"(?<=..)ia", "ion"),
    ("people", "person"),
    ("children", "child"),
    ("men", "man"),
    ("mice", "mouse"),
    ("geese", "goose"),
    ("teeth", "tooth"),
    ("feet", "foot"),
    ("oxen", "ox"),
)
# Below these limits, distinct words are often one edit apart: "car" and "cart", "house" and "horse".
_MIN_MISSPELLING_LENGTH = 5
_MIN_MISSPELLING_SIMILARITY = 0.82


@functools.lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Removes letter case, whitespace, `_` and `-`: `Potted plant` and `potted_plant` give `pottedplant`."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


@functools.lru_cache(maxsize=4096)
def _get_base_forms(normalized_name: str) -> frozenset[str]:
    """Returns the name and its possible singular forms, with VOC's names replaced by COCO's."""
    forms = {normalized_name}
    forms.update(re.sub(f"{pattern}$", suffix, normalized_name) for pattern, suffix in _PLURAL_RULES)
    return frozenset(_VOC_TO_COCO_NAMES.get(form, form) for form in forms)


def match_classes(
    source: Sequence[str], target: Sequence[str], queries: Mapping[str, Sequence[str]] | None = None
) -> list[int]:
    """Returns the index in `target` of each name in `source`, or 0 (background) if it has no match.

    In order of precedence, a source name matches:

    1. a target class with the same normalized name;
    2. a target class that is its singular, its plural, or its VOC or COCO equivalent (`sofa`, `couch`);
    3. by rule 1 or 2, a phrase in `queries[target_class]`.

    Rule 2 skips a name that `source` contains exactly, so that `glass` and `glasses` stay distinct.
    """
    source_names = [normalize_class_name(name) for name in source]
    target_names = list(enumerate(target))
    phrases = [(index, phrase) for index, name in target_names for phrase in (queries or {}).get(name, ())]
    indices: dict[str, int] = {}
    for candidates in (target_names, phrases):
        exact_indices = {normalize_class_name(name): index for index, name in reversed(candidates)}
        unclaimed_names = exact_indices.keys() - set(source_names)
        base_form_indices = {
            form: index
            for name, index in exact_indices.items()
            if name in unclaimed_names
            for form in _get_base_forms(name)
        }
        for name in source_names:
            if name in exact_indices:
                indices.setdefault(name, exact_indices[name])
            elif common_forms := _get_base_forms(name) & base_form_indices.keys():
                indices.setdefault(name, min(base_form_indices[form] for form in common_forms))
    return [indices.get(name, 0) for name in source_names]


def find_likely_misspellings(source: Sequence[str], target: Sequence[str]) -> dict[str, str]:
    """Maps each unmatched class of `source` to an unmatched class of `target` with nearly its spelling."""
    indices = match_classes(source, target)
    unmatched_targets = [name for index, name in enumerate(target) if index and index not in indices]
    return {
        name: target_name
        for name, index in zip(source, indices, strict=True)
        for target_name in unmatched_targets
        if not index and _is_likely_misspelling(normalize_class_name(name), normalize_class_name(target_name))
    }


def _is_likely_misspelling(first: str, second: str) -> bool:
    if first[:1] != second[:1] or re.findall(r"\d+", first) != re.findall(r"\d+", second):
        return False
    is_transposed = sorted(first) == sorted(second)
    differs_by_repetition = re.sub(r"(.)\1+", r"\1", first) == re.sub(r"(.)\1+", r"\1", second)
    is_similar = (
        max(len(first), len(second)) >= _MIN_MISSPELLING_LENGTH
        and difflib.SequenceMatcher(None, first, second).ratio() >= _MIN_MISSPELLING_SIMILARITY
    )
    return is_transposed or differs_by_repetition or is_similar


def build_class_list(names: Iterable[str]) -> tuple[str, ...]:
    """Returns `background`, then the first spelling of each distinct normalized name."""
    spellings = {BACKGROUND: BACKGROUND}
    for name in names:
        spellings.setdefault(normalize_class_name(name), " ".join(name.split()))
    return tuple(spellings.values())


def merge_class_lists(class_lists: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """Returns the union of several class lists. A name that matches a class of an earlier list is omitted."""
    merged: tuple[str, ...] = (BACKGROUND,)
    for names in map(list, class_lists):
        indices = match_classes(names, merged)
        new_names = [name for name, index in zip(names, indices, strict=True) if not index]
        merged = build_class_list([*merged, *new_names])
    return merged


def check_class_count(classes: Sequence[str]) -> None:
    """Raises a UserError if the indices of `classes` do not fit in a uint8 mask."""
    if len(classes) - 1 > MAX_CLASSES:
        raise UserError(
            f"there are {len(classes) - 1} classes and the limit is {MAX_CLASSES}; name those you need"
        )


def build_class_lookup_table(source: Sequence[str], target: Sequence[str]) -> np.ndarray:
    """Returns uint8 [256], which maps mask values of `source` to those of `target` by `match_classes`."""
    check_class_count(source)
    table = np.full(256, VOID, np.uint8)
    table[: len(source)] = match_classes(source, target)
    return table


def parse_class_queries(arguments: Iterable[str]) -> ClassQueries:
    """Parses arguments of the form `name` or `name=phrase,phrase`."""
    queries: ClassQueries = {}
    for argument in arguments:
        name, _, phrases = (" ".join(part.split()) for part in argument.partition("="))
        if normalize_class_name(name) in ("", BACKGROUND):
            raise UserError(f"{argument!r} cannot be a class; give a foreground class name, such as cat")
        if normalize_class_name(name) in map(normalize_class_name, queries):
            raise UserError(f"the class {name!r} is given twice; give it once")
        queries[name] = tuple(dict.fromkeys(filter(None, map(str.strip, [name, *phrases.split(",")]))))
    return queries
