"""Images with mask files: in two directories, or in one with a suffix such as `_mask`."""

import collections
import re
from collections.abc import Sequence

from etils import epath

from data_prep.datasets.class_names import normalize_class_name
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import format_list, require
from data_prep.imaging import images
from data_prep.imaging.mask_detection import infer_mask_encoding
from data_prep.importers import csv_labels
from data_prep.importers.class_lists import find_class_list, read_class_list
from data_prep.importers.file_discovery import FileTree, get_basename, get_parent, strip_suffix
from data_prep.importers.location import DatasetLocation, extract_split, find_split

MASK_SUFFIXES = (*images.SUFFIXES, ".mat")
# Normalized directory names, in order of precedence.
MASK_DIRECTORIES = (
    "masks mask anndir labels label annotations annotation annot anns ann gt gts groundtruth groundtruths "
    "segmentations segmentation segmentationmasks segmasks seg segs labelmaps targets target y"
).split()
_IMAGE_DIRECTORIES = (
    "images image imgdir imgs img jpegimages photos pictures frames rgb inputs input originals original x"
).split()
_MASK_WORDS = "masks?|labels?|labelids|seg|segmentation|gt|groundtruth|ann|annotation"
_MASK_AFFIX = re.compile(rf"[._ -]({_MASK_WORDS})$|(?<![^/])({_MASK_WORDS})[._ -]")
_IMAGE_AFFIX = re.compile(r"[._ -](image|img|rgb|sat)$|(?<![^/])(image|img)[._ -]")
_LAST_WORD = re.compile(r"[._ -][^/._ -]+$")
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")

_DirectoryPair = tuple[str, str]  # (image directory, mask directory)


def matches_mask_pairs(location: DatasetLocation) -> bool:
    if location.is_file:
        return False
    tree = location.tree
    if any(name.lower() in csv_labels.DEFAULT_FILE_NAMES for name in tree.names):
        return False
    if pairs_by_split := find_directory_pairs(tree):
        has_masks = not location.split or find_split(location.split, pairs_by_split) is not None
    else:
        has_masks = not location.split and bool(find_affixed_masks(tree)) and not _list_image_splits(tree)
    return has_masks and _find_class_list(tree, pairs_by_split) is not None


def read_mask_pairs(location: DatasetLocation) -> Dataset:
    tree = location.tree
    pairs_by_split = find_directory_pairs(tree)
    image_directory = mask_directory = ""
    if pairs_by_split:
        split = "" if "" in pairs_by_split and not location.split else location.select_split(pairs_by_split)
        image_directory, mask_directory = pairs_by_split[split]
        image_names = tree.list_images(image_directory)
        mask_names = tree.list_files(MASK_SUFFIXES, mask_directory)
    else:
        mask_names = find_affixed_masks(tree)
        image_names = sorted(set(tree.list_images()).difference(mask_names))
    masks_by_image = match_masks(image_names, image_directory, mask_names, mask_directory)
    prefix_length = len(image_directory) + 1 if image_directory else 0
    unmatched_names = [name[prefix_length:] for name in image_names if name not in masks_by_image]
    require(
        not unmatched_names,
        f"{tree.root / mask_directory} has no mask for {format_list(unmatched_names)}; add a PNG of the same "
        "name for each",
    )
    records = tuple(
        Record(name[prefix_length:], tree.get_blob(name), mask=tree.get_blob(masks_by_image[name]))
        for name in image_names
    )
    unused_masks = sorted(set(mask_names).difference(masks_by_image.values()))
    class_list_path = _find_class_list(tree, pairs_by_split)
    assert class_list_path is not None
    class_list = read_class_list(class_list_path)
    mask_blobs = [record.mask for record in records if record.mask]
    return Dataset(
        class_list.classes,
        records,
        mask_encoding=infer_mask_encoding(mask_blobs, len(class_list.classes), class_list.encoding),
        skipped_files=(
            *tree.list_unused_images([*image_names, *mask_names], "has no mask", image_directory),
            *(SkippedFile(name, "a mask without an image") for name in unused_masks),
        ),
    )


def _find_class_list(tree: FileTree, pairs_by_split: dict[str, _DirectoryPair]) -> epath.Path | None:
    """Also searches the sibling splits, because some exports write the class list into only one."""
    mask_directories = [tree.root / mask_directory for _, mask_directory in pairs_by_split.values()]
    directories = [tree.root, tree.root.parent, *mask_directories]
    if extract_split(tree.root.name) and (tree.root.parent / "train").is_dir():
        directories.append(tree.root.parent / "train")
    return find_class_list(directories)


def find_directory_pairs(tree: FileTree) -> dict[str, _DirectoryPair]:
    """Maps each split to its directories: `images/train`, `train_images`, or `train` with `train_masks`.

    The key "" is a pair of top-level directories that names no split.
    """
    directories_by_split: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for directory in sorted(
        {name.partition("/")[0] for name in tree.list_files(MASK_SUFFIXES) if "/" in name}
    ):
        split = extract_split(re.sub("annot$", "_annot", directory)) or ""
        directories_by_split[split][normalize_class_name(directory.replace(split, ""))] = directory
    pairs_by_split = {}
    for split, directories in directories_by_split.items():
        image_directory = next(
            (directories[name] for name in (*_IMAGE_DIRECTORIES, "") if name in directories), None
        )
        mask_directory = next((directories[name] for name in MASK_DIRECTORIES if name in directories), None)
        if image_directory and mask_directory:
            pairs_by_split[split] = image_directory, mask_directory
    if "" in pairs_by_split:
        image_directory, mask_directory = pairs_by_split[""]
        for split in (get_basename(name) for name in tree.directories if get_parent(name) == image_directory):
            if f"{mask_directory}/{split}" in tree.directories:
                pairs_by_split[split] = f"{image_directory}/{split}", f"{mask_directory}/{split}"
    return pairs_by_split


def _list_image_splits(tree: FileTree) -> list[str]:
    return [name for name in tree.directories if not get_parent(name) and extract_split(name) == name]


def find_affixed_masks(tree: FileTree) -> list[str]:
    """Returns the files such as `a_mask.png` that have an image such as `a.jpg` in the same directory."""
    names = tree.list_files(images.SUFFIXES)
    mask_names = [name for name in names if _MASK_AFFIX.search(strip_suffix(name).lower())]
    if not mask_names:
        return []
    image_names = sorted(set(names).difference(mask_names))
    return mask_names if match_masks(image_names, "", mask_names, "") else []


def match_masks(
    image_names: Sequence[str], image_directory: str, mask_names: Sequence[str], mask_directory: str
) -> dict[str, str]:
    """Maps each image to the mask that has the same path relative to its directory.

    The extension and the letter case may differ, and either name may have an affix such as `_mask`.
    """
    exact_masks: dict[str, str] = {}
    affixed_masks: dict[str, str] = {}
    suffixed_masks = collections.defaultdict(list)
    for name in sorted(mask_names, key=lambda name: name.lower().endswith(_LOSSY_SUFFIXES)):
        stem = strip_suffix(name.removeprefix(f"{mask_directory}/"))
        exact_masks.setdefault(stem, name)
        affixed_masks.setdefault(_MASK_AFFIX.sub("", stem.lower()), name)
        suffixed_masks[_LAST_WORD.sub("", stem.lower())].append(name)
    masks_by_image = {}
    for name in image_names:
        relative_name = name.removeprefix(f"{image_directory}/")
        stem = strip_suffix(relative_name)
        keys = (relative_name.lower(), stem.lower(), _IMAGE_AFFIX.sub("", stem.lower()))
        mask_name = exact_masks.get(relative_name) or exact_masks.get(stem)
        if mask_name := mask_name or next((affixed_masks[key] for key in keys if key in affixed_masks), None):
            masks_by_image[name] = mask_name
    used_masks = set(masks_by_image.values())
    for name in image_names:
        # Any other suffix, such as `_L`, is accepted if it is unambiguous.
        candidates = suffixed_masks.get(strip_suffix(name.removeprefix(f"{image_directory}/")).lower(), [])
        if name not in masks_by_image and len(candidates) == 1 and candidates[0] not in used_masks:
            masks_by_image[name] = candidates[0]
    return masks_by_image
