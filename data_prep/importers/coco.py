"""COCO JSON: the standard `annotations/instances_SPLIT.json`, or a file with any name and location."""

import collections
import os
from typing import Any

from etils import epath

from data_prep.datasets.class_names import build_class_list, check_class_count, match_classes
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import wrap_parse_errors
from data_prep.imaging import images, shapes
from data_prep.importers.file_discovery import FileTree, get_basename, get_parent, sample_items, strip_suffix
from data_prep.importers.image_resolver import ImageResolver
from data_prep.importers.location import DatasetLocation, extract_split, find_split
from data_prep.storage import files, object_store

_STANDARD_PREFIX = "annotations/instances_"
_REQUIRED_KEYS = (b'"images"', b'"annotations"', b'"categories"')
_MAX_SCANNED_FILES = 64
_INVALID_FORMAT = "is not in COCO's format ({}); export it again"


def matches_standard_coco(location: DatasetLocation) -> bool:
    return not location.is_file and bool(_find_standard_files(location.tree))


def read_standard_coco(location: DatasetLocation) -> Dataset:
    names_by_split = _find_standard_files(location.tree)
    prefix_matches = [split for split in names_by_split if split.startswith(location.split or "")]
    split = prefix_matches[0] if len(prefix_matches) == 1 else location.select_split(names_by_split)
    return _read_annotation_file(location.tree, names_by_split[split], split, is_whole_tree=False)


def _find_standard_files(tree: FileTree) -> dict[str, str]:
    names = (name for name in tree.list_files((".json",), "annotations") if name.startswith(_STANDARD_PREFIX))
    return {strip_suffix(name).removeprefix(_STANDARD_PREFIX): name for name in names}


def matches_coco_json(location: DatasetLocation) -> bool:
    if location.is_file:
        return (
            location.split is None
            and location.path.suffix.lower() == ".json"
            and _is_coco_file(location.path)
        )
    names_by_split = _find_files(location.tree)
    return bool(names_by_split) and (not location.split or bool(find_split(location.split, names_by_split)))


def read_coco_json(location: DatasetLocation) -> Dataset:
    tree = location.tree
    if location.is_file:
        name = location.path.name
        if tree.root.name.lower().startswith("annotation") or not tree.list_files(images.SUFFIXES):
            name = f"{tree.root.name}/{name}"
            tree = FileTree(tree.root.parent)
        split = extract_split(name) or strip_suffix(location.path.name).removeprefix("instances_")
        return _read_annotation_file(tree, name, split, is_whole_tree=False)
    names_by_split = _find_files(tree)
    split = location.select_split(names_by_split)
    is_whole_tree = len(names_by_split) == 1 and not location.split
    return _read_annotation_file(tree, names_by_split[split], split, is_whole_tree)


def _find_files(tree: FileTree) -> dict[str, str]:
    """Maps each split to its COCO file. A file whose path names no split of its own is called by its path."""
    json_names = tree.list_files((".json",))
    image_stems = set(map(strip_suffix, tree.list_files(images.SUFFIXES))) if json_names else set()
    # A file with the name of an image describes that one image.
    json_names = [name for name in json_names if image_stems.isdisjoint([name[:-5], strip_suffix(name[:-5])])]
    names_by_directory = collections.defaultdict(list)
    for name in json_names:
        names_by_directory[get_parent(name)].append(name)
    names = [
        name
        for directory_names in names_by_directory.values()
        for name in sample_items(directory_names, _MAX_SCANNED_FILES)
        if _is_coco_file(tree.root / name)
    ]
    splits = [extract_split(name) for name in names]
    return {
        split if split and splits.count(split) == 1 else strip_suffix(name): name
        for split, name in zip(splits, names, strict=True)
    }


def _is_coco_file(path: epath.Path) -> bool:
    """Returns whether a JSON file has COCO's keys. Caption and panoptic files are excluded."""
    data = path.read_bytes()
    is_captions = b'"caption"' in data and b'"category_id"' not in data
    return all(key in data for key in _REQUIRED_KEYS) and b'"segments_info"' not in data and not is_captions


def _read_annotation_file(tree: FileTree, file_name: str, split: str, is_whole_tree: bool) -> Dataset:
    """Reads `file_name`. `is_whole_tree` says that no image in `tree` belongs to another split."""
    path = tree.get_path(file_name)
    content = files.read_json(tree.root / file_name)
    resolver = ImageResolver(tree)
    directories = _list_image_directories(get_parent(file_name), split)
    with wrap_parse_errors(f"{path} {_INVALID_FORMAT}"):
        names_by_id = _get_category_names(content)
        classes = build_class_list(names_by_id.values())
        indices_by_id = dict(
            zip(names_by_id, match_classes(list(names_by_id.values()), classes), strict=True)
        )
        annotations_by_image = collections.defaultdict(list)
        for annotation in content["annotations"]:
            annotations_by_image[str(annotation["image_id"])].append(annotation)
        image_rows = {str(row["id"]): row for row in content["images"]}
        if any(image_rows[str(row["id"])]["file_name"] != row["file_name"] for row in content["images"]):
            raise ValueError("two images have the same id")
        if has_masks := any(annotation.get("segmentation") for annotation in content["annotations"]):
            check_class_count(classes)

    shapes_by_image: dict[str, list[shapes.ClassShape]] = collections.defaultdict(list)
    tags_by_image: dict[str, set[str]] = collections.defaultdict(set)
    for image_id, annotations in annotations_by_image.items():
        for annotation in annotations:
            message = f"annotation {annotation.get('id', '')} of image {image_id} in {path} {_INVALID_FORMAT}"
            with wrap_parse_errors(message):
                category_id = str(annotation["category_id"])
                tags_by_image[image_id].add(names_by_id[category_id])
                if has_masks and (geometry := _get_geometry(annotation)):
                    shapes_by_image[image_id].append((indices_by_id[category_id], *geometry))

    records = []
    image_names = set()
    with wrap_parse_errors(f"{path} {_INVALID_FORMAT}"):
        stated_shapes = {image_id: _get_stated_shape(row) for image_id, row in image_rows.items()}
        # One tool wrote the file, so one image shows that all points refer to the images after EXIF rotation.
        is_upright = any(
            stated_shape and shapes.fits_only_transposed(shapes_by_image[image_id], stated_shape)
            for image_id, stated_shape in stated_shapes.items()
        )
        for image_id, row in image_rows.items():
            reference = row["file_name"].replace("\\", "/")
            image_name = resolver.find_image(reference, file_name, directories) or reference
            image_names.add(image_name)
            mask = shapes.encode_shapes(path, shapes_by_image[image_id], stated_shapes[image_id], is_upright)
            records.append(
                Record(
                    name=reference if f"/{image_name}".endswith(f"/{reference}") else image_name,
                    image=tree.get_blob(image_name),
                    tags=tuple(sorted(tags_by_image[image_id])),
                    mask=mask if has_masks else None,
                )
            )
    reason = f"not listed in {get_basename(file_name)}"
    skipped_files = tree.list_unused_images(image_names, reason, siblings_only=not is_whole_tree)
    return Dataset(classes, tuple(records), skipped_files=skipped_files)


def _list_image_directories(annotation_directory: str, split: str) -> list[str]:
    """Returns the directories to which `file_name` may be relative, in order of precedence."""
    bases = dict.fromkeys([annotation_directory, get_parent(annotation_directory), ""])
    subdirectories = (split, f"images/{split}", f"{split}/images", "images", "")
    return [f"{base}/{subdirectory}".strip("/") for base in bases for subdirectory in subdirectories]


def _get_category_names(content: dict[str, Any]) -> dict[str, str]:
    """Maps category ids to names, in order. A parent category that no annotation uses is omitted."""
    categories = sorted(content["categories"], key=lambda category: int(category["id"]))
    used_ids = {str(annotation["category_id"]) for annotation in content["annotations"]}

    def is_parent(category: dict[str, Any]) -> bool:
        # In COCO itself, `person` is its own parent.
        return any(
            other is not category and other.get("supercategory") == category["name"] for other in categories
        )

    return {
        str(category["id"]): str(category["name"] if category["name"] is not None else "")
        for category in categories
        if str(category["id"]) in used_ids or not is_parent(category)
    }


def _get_stated_shape(image_row: dict[str, Any]) -> images.Shape | None:
    shape = int(image_row.get("height") or 0), int(image_row.get("width") or 0)
    return shape if all(shape) else None


def _get_geometry(annotation: dict[str, Any]) -> tuple[str, Any] | None:
    """Returns the kind and the geometry of an annotation. One without a segmentation gives its box."""
    segmentation = annotation.get("segmentation") or []
    if isinstance(segmentation, dict):
        return shapes.RUN_LENGTHS, segmentation
    is_flat = bool(segmentation) and not isinstance(segmentation[0], list)
    is_point_list = bool(segmentation) and not is_flat and all(len(part) == 2 for part in segmentation)
    polygons = list(map(_flatten_polygon, [segmentation] if is_flat or is_point_list else segmentation))
    if any(polygons):
        # pycocotools would read a polygon of two points as a box.
        polygons = [polygon for polygon in polygons if len(polygon) >= 6]
    elif annotation.get("bbox"):
        polygons = [shapes.make_box_polygon(*map(float, annotation["bbox"]))]
    return (shapes.POLYGONS, polygons) if any(polygons) else None


def _flatten_polygon(polygon: list[Any]) -> list[float]:
    if polygon and isinstance(polygon[0], list):
        return [float(coordinate) for point in polygon for coordinate in point]
    return list(map(float, polygon))


def read_coco_captions(root: epath.Path) -> dict[str, str]:
    """Maps each image path to its first caption in `annotations/captions_SPLIT.json`."""
    captions: dict[str, str] = {}
    annotation_directory = root / "annotations"
    for name in object_store.list_directory(annotation_directory) if annotation_directory.is_dir() else ():
        if not (name.startswith("captions_") and name.endswith(".json")):
            continue
        content = files.read_json(annotation_directory / name)
        candidates = _list_image_directories("", strip_suffix(name).removeprefix("captions_"))
        directory = next(root / candidate for candidate in candidates if (root / candidate).is_dir())
        with wrap_parse_errors(f"{annotation_directory / name} {_INVALID_FORMAT}"):
            paths = {row["id"]: os.path.join(directory, row["file_name"]) for row in content["images"]}
            captions |= {
                paths[row["image_id"]]: row["caption"].strip() for row in reversed(content["annotations"])
            }
    return captions
