"""Detects annotation files and masks in a directory that no importer reads."""

import collections
import re

from data_prep.errors import capture_user_error
from data_prep.imaging import images
from data_prep.imaging.mask_detection import has_mask_content
from data_prep.importers import csv_labels, csv_tables
from data_prep.importers.file_discovery import FileTree, get_basename, get_parent, sample_items, strip_suffix
from data_prep.importers.location import DatasetLocation
from data_prep.storage.files import Blob

_SAMPLE_FILE_COUNT = 24
_SAMPLE_MASK_COUNT = 4
_MAX_SCANNED_GROUPS = 64
_HEADER_BYTES = 1 << 20
_JSON_PATTERN = re.compile(
    rb'"(annotations?|shapes|regions|objects|segmentation|polygon|points|bbox|labels?|tags|categories)"\s*:'
)
# The content that identifies a file of each extension as an annotation file.
_CONTENT_PATTERNS = {
    ".json": _JSON_PATTERN,
    ".jsonl": _JSON_PATTERN,
    ".ndjson": _JSON_PATTERN,
    ".geojson": re.compile(b"coordinates"),
    ".xml": re.compile(rb"<[Aa]nnotations?[\s>]"),
    ".txt": re.compile(rb"(?m)^\d+( +[-+\d.e]+){4,}\s*$|^\S+\.(?i:jpe?g|png)( +[\d,.]+)+\s*$"),
    ".yaml": re.compile(rb"(?m)^names\s*:"),
    ".yml": re.compile(rb"(?m)^names\s*:"),
}
_ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".nii", ".nii.gz", ".nrrd", ".roi")
_SPREADSHEET_NAME = re.compile(r"(?i)(label|tag|class|annotation)[^/]*\.(xlsx?|ods)$")
_NON_ANNOTATION_NAME = re.compile(r"captions[^/]*\.jsonl?$|attribution\.csv$|(^|/)predictions\.csv$")
_MASK_WORD = re.compile(
    r"(?i)(?<![a-z])((mask|label|seg|ann|annotation|trimap|target)s?(?![a-z])|segmentation|gt|ground.?truth)"
)
_SEPARATOR = re.compile(r"[._ -]")


def find_annotation_file(location: DatasetLocation) -> str | None:
    """Returns the name of a file that annotates images, from a sample of each extension; or None."""
    tree = location.tree
    image_stems = {strip_suffix(get_basename(name)) for name in tree.list_files(images.SUFFIXES)}
    names_by_suffix = collections.defaultdict(list)
    for name in tree.names:
        if not (name.lower().endswith(images.SUFFIXES) or _NON_ANNOTATION_NAME.search(name)):
            names_by_suffix[name[len(strip_suffix(name)) :].lower()].append(name)
    for suffix, names in names_by_suffix.items():
        for name in sample_items(names, _SAMPLE_FILE_COUNT):
            if suffix in _CONTENT_PATTERNS:
                is_annotation = _has_annotation_content(tree, name, suffix)
            elif suffix in csv_tables.SUFFIXES:
                is_annotation = csv_labels.is_label_table(location, name)
            elif name.lower().endswith(_ARRAY_SUFFIXES):
                is_annotation = not image_stems.isdisjoint(_list_stem_prefixes(name))
            else:
                is_annotation = bool(_SPREADSHEET_NAME.search(name))
            if is_annotation:
                return name
    return None


def _has_annotation_content(tree: FileTree, name: str, suffix: str) -> bool:
    header = Blob(tree.get_path(name), size=_HEADER_BYTES).read()
    # In a large COCO file, the list of images can fill the header.
    is_coco_prefix = len(header) == _HEADER_BYTES and b'"file_name"' in header and suffix == ".json"
    is_failed_export = not header and suffix == ".json"
    return is_coco_prefix or is_failed_export or bool(_CONTENT_PATTERNS[suffix].search(header))


def _list_stem_prefixes(name: str) -> list[str]:
    """Returns `a_1_mask`, `a_1` and `a` for `x/a_1_mask.png`."""
    stem = strip_suffix(get_basename(name))
    return [stem, *(stem[: match.start()] for match in reversed(list(_SEPARATOR.finditer(stem))))]


def find_masks(tree: FileTree, image_names: list[str]) -> list[str]:
    """Returns those of `image_names` that are masks of others, as judged from a sample of each group.

    A mask consists of uniform regions, and has the shape and nearly the name of an image that does not.
    """
    keys = [_get_pairing_key(name) for name in image_names]
    names_by_key = collections.defaultdict(list)
    for name, key in zip(image_names, keys, strict=True):
        names_by_key[key].append(name)
    # A group is the files of one directory with the same extension and the same words in their names.
    groups: dict[tuple[str, str], list[tuple[str, str]]] = collections.defaultdict(list)
    for name, key in zip(image_names, keys, strict=True):
        if len(names_by_key[key]) > 1 or (key := _find_prefix_key(name, names_by_key)):
            ending = re.sub(r"^.*\d", "", get_basename(name).removeprefix(key))
            groups[get_parent(name), ending].append((name, key))
    # Among unnamed groups, only lossless files are examined.
    named_groups = [group for group in groups if _MASK_WORD.search(" ".join(group))]
    other_groups = [group for group in groups if not group[1].lower().endswith((".jpg", ".jpeg"))]
    mask_names = []
    for group in list(dict.fromkeys(named_groups + other_groups))[:_MAX_SCANNED_GROUPS]:
        if all(
            _is_mask_of_any(tree, name, names_by_key[key][:_SAMPLE_MASK_COUNT])
            for name, key in sample_items(groups[group], _SAMPLE_MASK_COUNT)
        ):
            mask_names += [name for name, _ in groups[group]]
    return mask_names


def _get_pairing_key(name: str) -> str:
    """Returns the stem without a prefix such as `mask_`, and without the words after its last digit."""
    stem = strip_suffix(get_basename(name))
    return re.sub(r"^(mask|label|seg|gt|image|img)[._ -]?|(?<=\d)[._ -]\D*$", "", stem)


def _find_prefix_key(name: str, names_by_key: dict[str, list[str]]) -> str:
    """Returns the key of another image whose stem is a prefix of that of `name`, or ""."""
    return next(
        (prefix for prefix in _list_stem_prefixes(name)[1:] if names_by_key.get(prefix, [name]) != [name]), ""
    )


def _is_mask_of_any(tree: FileTree, name: str, partner_names: list[str]) -> bool:
    blob = tree.get_blob(name)
    if not has_mask_content(blob):
        return False
    if _MASK_WORD.search(name) and not all(map(_MASK_WORD.search, partner_names)):
        return True
    shape = images.read_image_shape(blob)
    return any(
        capture_user_error(images.read_image_shape, partner) == shape and not has_mask_content(partner)
        for partner in map(tree.get_blob, partner_names)
    )
