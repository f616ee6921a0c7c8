"""PASCAL VOC and exports in its layout, with the extra masks of SBD (Hariharan et al. 2011)."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

import numpy as np

from data_prep.datasets.class_names import build_class_list, normalize_class_name
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, capture_user_error, format_list, require
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images
from data_prep.imaging.mask_decoding import MaskEncoding, decode_mask
from data_prep.imaging.mask_detection import infer_mask_encoding
from data_prep.imaging.masks import VOID
from data_prep.importers.class_lists import ClassList, find_class_list, read_class_list
from data_prep.importers.file_discovery import FileTree, get_basename, read_lines, sample_items, strip_suffix
from data_prep.importers.location import DatasetLocation, SplitError, find_split
from data_prep.importers.mask_pairs import MASK_SUFFIXES, match_masks
from data_prep.storage import object_store
from data_prep.storage.files import Blob

CLASSES = build_class_list(
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor".split()
)
_SBD_DIRECTORIES = ("SegmentationClassAug", "SBD/cls", "SBD/dataset/cls", "benchmark_RELEASE/dataset/cls")
_MASK_DIRECTORIES = ("SegmentationClassPNG", "SegmentationClass")
_YEAR_DIRECTORY = re.compile(r"((?:VOCdevkit/)?VOC20[^/]*)/JPEGImages")
_VOC_2007_ID = re.compile(r"\d{6}")
_VOC_2012_ID = re.compile(r"20[01]\d_\d{6}")
_AUGMENTED_SPLIT = "train_aug"
_SAMPLE_MASK_COUNT = 8


def matches_voc(location: DatasetLocation) -> bool:
    if location.is_file:
        return False
    tree = location.tree
    if not tree.find_directory("JPEGImages"):
        return any(map(_YEAR_DIRECTORY.fullmatch, tree.directories))
    has_annotations = tree.find_directory(*_MASK_DIRECTORIES) or _index_by_id(tree, "Annotations", (".xml",))
    return bool(tree.find_directory("ImageSets") or (has_annotations and not location.split))


def read_voc_dataset(location: DatasetLocation) -> Dataset:
    tree = _find_root(location)
    image_directory = tree.find_directory("JPEGImages") or ""
    image_names = tree.list_images(image_directory)
    names_by_id = {strip_suffix(name[len(image_directory) + 1 :]): name for name in image_names}
    xml_blobs = _index_by_id(tree, "Annotations", (".xml",))
    sbd_masks = _find_sbd_masks(tree)
    mask_blobs = sbd_masks.copy()
    if mask_directory := tree.find_directory(*_MASK_DIRECTORIES):
        mask_names = tree.list_files(MASK_SUFFIXES, mask_directory)
        pairs = match_masks(image_names, image_directory, mask_names, mask_directory)
        mask_blobs |= {
            image_id: tree.get_blob(pairs[name]) for image_id, name in names_by_id.items() if name in pairs
        }

    list_names = _find_image_sets(tree)
    if list_names or location.split:
        image_ids = _read_split_ids(location, tree, list_names, names_by_id, sbd_masks)
        id_lists = (_read_ids(tree, name, names_by_id) for name in _get_plain_lists(list_names).values())
        used_ids = set(image_ids).union(*id_lists)
        skip_reason = "not in any list of ImageSets"
    else:
        used_ids = set(mask_blobs or xml_blobs or names_by_id)
        image_ids = [image_id for image_id in names_by_id if image_id in used_ids]
        skip_reason = "has no mask" if mask_blobs else "has no XML file"
    used_names = [name for image_id, name in names_by_id.items() if image_id in used_ids]
    skipped_files = tree.list_unused_images(used_names, skip_reason, image_directory)

    annotated_image_ids = [image_id for image_id in image_ids if image_id in xml_blobs]
    tag_lists = process_group.flat_map_shards(
        _read_tag_lists, [xml_blobs[image_id] for image_id in annotated_image_ids]
    )
    tags_by_id = dict(zip(annotated_image_ids, map(tuple, tag_lists), strict=True))
    records = []
    for image_id in image_ids:
        name = names_by_id.get(image_id, f"{image_directory}/{image_id}.jpg")
        records.append(
            Record(
                get_basename(name), tree.get_blob(name), tags_by_id.get(image_id), mask_blobs.get(image_id)
            )
        )

    class_list = _get_class_list(tree, records)
    return Dataset(
        class_list.classes, tuple(records), mask_encoding=class_list.encoding, skipped_files=skipped_files
    )


def _get_class_list(tree: FileTree, records: list[Record]) -> ClassList:
    if (path := find_class_list([tree.root])) is None:
        return ClassList(_infer_classes(tree, records), MaskEncoding())
    class_list = read_class_list(path)
    mask_blobs = [record.mask for record in records if record.mask]
    return ClassList(
        class_list.classes, infer_mask_encoding(mask_blobs, len(class_list.classes), class_list.encoding)
    )


def _find_root(location: DatasetLocation) -> FileTree:
    """Returns the tree of the directory that has `JPEGImages`: DATA itself, or the one year inside it."""
    tree = location.tree
    if tree.find_directory("JPEGImages"):
        return tree
    years = sorted(match[1] for match in map(_YEAR_DIRECTORY.fullmatch, tree.directories) if match)
    require(len(years) == 1, f"{location.path} holds {format_list(years)}; give one of them")
    return tree.get_subtree(years[0])


def _index_by_id(tree: FileTree, directory_name: str, suffixes: tuple[str, ...]) -> dict[str, Blob]:
    if (directory := tree.find_directory(directory_name)) is None:
        return {}
    return {
        strip_suffix(name[len(directory) + 1 :]): tree.get_blob(name)
        for name in tree.list_files(suffixes, directory)
    }


def _find_sbd_masks(tree: FileTree) -> dict[str, Blob]:
    bases = (tree.root, tree.root.parent, tree.root.parent.parent)
    for directory in (base / name for base in bases for name in _SBD_DIRECTORIES):
        if directory.is_dir():
            sbd_tree = FileTree(directory)
            return {
                strip_suffix(name): sbd_tree.get_blob(name) for name in sbd_tree.list_files((".png", ".mat"))
            }
    return {}


def _find_image_sets(tree: FileTree) -> dict[str, str]:
    """Maps `Main/train` and `train` to list files. For the short name, `Segmentation` precedes `Main`."""
    if (directory := tree.find_directory("ImageSets")) is None:
        return {}
    splits = {
        strip_suffix(name[len(directory) + 1 :]): name for name in tree.list_files((".txt",), directory)
    }
    ordered_splits = sorted(
        splits, key=lambda split: (split.startswith("Segmentation/"), split.startswith("Main/"))
    )
    return splits | {get_basename(split): splits[split] for split in ordered_splits}


def _get_plain_lists(list_names: dict[str, str]) -> dict[str, str]:
    """Returns the lists by their short names, without VOC's per-class lists and those of other tasks."""
    short_names = {split: name for split, name in list_names.items() if "/" not in split}
    plain_lists = {
        split: name
        for split, name in short_names.items()
        if "/Segmentation/" in name or ("_" not in split and not re.search("/(Layout|Action)/", name))
    }
    return plain_lists or short_names


def _read_split_ids(
    location: DatasetLocation,
    tree: FileTree,
    list_names: dict[str, str],
    names_by_id: dict[str, str],
    sbd_masks: dict[str, Blob],
) -> list[str]:
    def read_split(split: str) -> list[str]:
        if (name := find_split(split, list_names)) is None:
            raise SplitError(DatasetLocation(location.path, split, tree), _get_plain_lists(list_names))
        return _read_ids(tree, list_names[name], names_by_id)

    if location.split != _AUGMENTED_SPLIT or _AUGMENTED_SPLIT in list_names:
        return read_split(location.split or location.select_split(_get_plain_lists(list_names)))
    require(
        bool(sbd_masks),
        f"@train_aug needs SBD; unpack its benchmark_RELEASE directory in or beside {tree.root}",
    )
    return sorted({*read_split("train"), *sbd_masks} - set(read_split("val")))


def _read_ids(tree: FileTree, list_name: str, names_by_id: dict[str, str]) -> list[str]:
    """Reads lines of `ID`, `ID FLAG` or `IMAGE_PATH MASK_PATH`. The flag -1 marks a class as absent."""
    image_ids = []
    for line in read_lines(tree.root / list_name):
        if line not in names_by_id:
            if match := re.fullmatch(r"(.+?)(?:\s+\d+)?\s+(-?\d+)", line):
                if match[2] == "-1":
                    continue
                line = match[1]
            line = line.replace("\\", "/")
            if "JPEGImages/" in line:
                line = line.partition("JPEGImages/")[2].partition(" ")[0]
            if line.lower().endswith(images.SUFFIXES):
                line = strip_suffix(line)
        image_ids.append(line)
    return list(dict.fromkeys(image_ids))


def _read_tag_lists(blobs: Sequence[Blob]) -> Iterable[list[str]]:
    if blobs and (thread_count := object_store.get_io_thread_count(blobs[0].path)):
        return thread_map(_read_object_names, blobs, thread_count)
    return map(_read_object_names, blobs)


def _read_object_names(blob: Blob) -> list[str]:
    """Returns the classes of all objects in an XML file, including those marked `difficult`."""
    try:
        elements = ElementTree.fromstring(blob.read()).findall("object/name")
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{blob.path} is not valid XML ({error}); restore the file") from error
    return sorted({element.text.strip() for element in elements if element.text})


def _infer_classes(tree: FileTree, records: list[Record]) -> tuple[str, ...]:
    """Returns VOC's classes for VOC itself, and else the tags. Masks of another dataset are an error."""
    tags = sorted({tag for record in records for tag in record.tags or ()})
    has_voc_tags = all(normalize_class_name(tag) in CLASSES for tag in tags)
    image_ids = [strip_suffix(record.name) for record in records]
    has_2012_ids = all(map(_VOC_2012_ID.fullmatch, image_ids))
    has_2007_ids = all(map(_VOC_2007_ID.fullmatch, image_ids))
    masked_records = sample_items([record for record in records if record.mask], _SAMPLE_MASK_COUNT)
    if not masked_records:
        return CLASSES if has_voc_tags and (has_2012_ids or has_2007_ids) else build_class_list(tags)
    if has_voc_tags and (has_2012_ids or _uses_voc_indices(masked_records, has_2007_ids)):
        return CLASSES
    raise UserError(
        f"{tree.root} is not PASCAL VOC itself, and has no class list for its masks; add a classes.txt that "
        "names the mask values, with `background` first"
    )


def _uses_voc_indices(records: list[Record], has_voc_ids: bool) -> bool:
    """Returns whether most masks agree with their XML tags or, without tags, have VOC's void outlines."""
    votes = []
    for record in records:
        assert record.mask is not None
        mask = capture_user_error(decode_mask, record.mask, len(CLASSES), MaskEncoding())
        if isinstance(mask, UserError):
            continue
        values = set(np.unique(mask).tolist()) - {0}
        if record.tags:
            votes.append(any(CLASSES.index(normalize_class_name(tag)) in values for tag in record.tags))
        elif has_voc_ids:
            votes.append(VOID in values)
    return 2 * sum(votes) > len(votes)
