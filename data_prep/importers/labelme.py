"""labelme: one JSON file of shapes per image."""

from typing import Any

from data_prep.datasets.class_names import (
    build_class_list,
    check_class_count,
    match_classes,
    normalize_class_name,
)
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import UserError, wrap_parse_errors
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, shapes
from data_prep.imaging.masks import VOID
from data_prep.importers.file_discovery import get_parent, sample_items, strip_suffix
from data_prep.importers.image_resolver import ImageResolver
from data_prep.importers.location import DatasetLocation, SplitError, get_canonical_split
from data_prep.storage import files, object_store
from data_prep.storage.files import Blob

_IGNORE_LABEL = "__ignore__"
_SAMPLE_FILE_COUNT = 8
_HEADER_BYTES = 4096
_INVALID_FORMAT = "is not in labelme's format ({}); save it again in labelme"


def matches_labelme(location: DatasetLocation) -> bool:
    if location.is_file or location.split:
        return False
    names = sample_items(location.tree.list_files((".json",)), _SAMPLE_FILE_COUNT)
    return any(_is_labelme_file(location.tree.get_path(name)) for name in names)


def _is_labelme_file(path: str) -> bool:
    if b'"shapes"' not in (header := Blob(path, size=_HEADER_BYTES).read()) and b'"imageData"' not in header:
        return False
    data = Blob(path).read()
    return b'"shapes"' in data and b'"imagePath"' in data


def read_labelme_dataset(location: DatasetLocation) -> Dataset:
    tree = location.tree
    json_names = tree.list_files((".json",))
    splits = {name.partition("/")[0] for name in json_names}
    if len(splits) > 1 and all(map(get_canonical_split, splits)):
        raise SplitError(location, splits)

    def read_document(name: str) -> dict[str, Any] | None:
        document = files.read_json(tree.root / name)
        if not (isinstance(document, dict) and "shapes" in document):
            return None
        document.pop("imageData", None)  # A base64 copy of the image.
        return document

    results = thread_map(read_document, json_names, object_store.get_io_thread_count(tree.root))
    documents = {name: document for name, document in zip(json_names, results, strict=True) if document}
    has_masks = any(document["shapes"] for document in documents.values())
    tags_by_name = {
        name: _get_tags(tree.get_path(name), document, has_masks) for name, document in documents.items()
    }
    labels = sorted({tag for tags in tags_by_name.values() for tag in tags})
    classes = build_class_list(sorted(labels, key=normalize_class_name))
    check_class_count(classes)
    indices_by_label = dict(zip(labels, match_classes(labels, classes), strict=True)) | {_IGNORE_LABEL: VOID}

    resolver = ImageResolver(tree)
    images_by_stem = {strip_suffix(name): name for name in tree.list_images()}
    records = {}
    skipped_files = []
    for name, document in documents.items():
        path = tree.get_path(name)
        with wrap_parse_errors(f"{path} {_INVALID_FORMAT}"):
            # `imagePath` is stale if both files were renamed.
            image_name = images_by_stem.get(strip_suffix(name)) or resolver.find_image(
                document["imagePath"], name, (get_parent(name),)
            )
            class_shapes = [
                (indices_by_label[row["label"]], *_get_geometry(row)) for row in document["shapes"]
            ]
            mask = shapes.encode_shapes(path, class_shapes, _get_stated_shape(document))
        if image_name is None:
            skipped_files.append(SkippedFile(name, f"its image {document['imagePath']} is missing"))
        elif image_name in records:
            raise UserError(f"{path} is the second annotation file of {image_name}; remove one of them")
        else:
            records[image_name] = Record(
                image_name, tree.get_blob(image_name), tags_by_name[name], mask if has_masks else None
            )
    skipped_files += tree.list_unused_images(records, "has no labelme JSON file")
    return Dataset(classes, tuple(records.values()), skipped_files=tuple(skipped_files))


def _get_tags(path: str, document: dict[str, Any], has_masks: bool) -> tuple[str, ...]:
    """Returns the labels of the shapes or, in a dataset without shapes, the image flags that are set."""
    with wrap_parse_errors(f"{path} {_INVALID_FORMAT}"):
        if has_masks:
            labels = {row["label"] for row in document["shapes"]}
        else:
            labels = {label for label, is_set in (document.get("flags") or {}).items() if is_set}
        return tuple(sorted(labels - {_IGNORE_LABEL}, key=normalize_class_name))


def _get_geometry(row: dict[str, Any]) -> tuple[str, Any]:
    kind = row.get("shape_type") or "polygon"
    points = [[float(x), float(y)] for x, y in row["points"]]
    if kind == "mask":
        return shapes.BITMAP, {"points": points, "mask": row["mask"]}
    return kind, points


def _get_stated_shape(document: dict[str, Any]) -> images.Shape | None:
    shape = int(document.get("imageHeight") or 0), int(document.get("imageWidth") or 0)
    return shape if all(shape) else None
