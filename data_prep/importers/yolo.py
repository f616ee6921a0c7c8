"""YOLO: one text file of normalized polygons or boxes per image, and a `data.yaml` of class names."""

import re
from typing import Any

import yaml
from etils import epath

from data_prep.datasets.class_names import build_class_list, check_class_count, match_classes
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import UserError, require, wrap_parse_errors
from data_prep.execution.parallel import thread_map
from data_prep.imaging import shapes
from data_prep.importers.file_discovery import (
    FileTree,
    find_child_ignoring_case,
    get_parent,
    read_lines,
    strip_suffix,
)
from data_prep.importers.image_resolver import ImageResolver
from data_prep.importers.location import DatasetLocation, find_split, get_canonical_split
from data_prep.storage import files, object_store

_CONFIG_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_NAMES_KEY = re.compile(rb"(^|[\r\n,])\W*names\W*:")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_MAX_COORDINATE = 1.5  # Exported points can lie slightly outside of the image.

_Object = tuple[int, list[float]]  # (class id, coordinates)


def matches_yolo(location: DatasetLocation) -> bool:
    if location.is_file:
        return location.path.suffix.lower() in _CONFIG_SUFFIXES
    if not location.tree.list_files((".txt",)):
        return False
    if location.split:
        return _find_config(location.tree.root) is not None
    if location.tree.list_files((".txt",), "labels") and location.tree.find_directory("images"):
        return _find_names_file(location.tree.root) is not None
    return _find_config(location.tree.root) is not None


def _find_config(directory: epath.Path) -> epath.Path | None:
    """Returns the YAML file in `directory` that has class names; `data.yaml` takes precedence."""
    names = sorted(object_store.list_directory(directory), key=lambda name: (name != "data.yaml", name))
    paths = (directory / name for name in names if name.lower().endswith(_CONFIG_SUFFIXES) and name[0] != ".")
    return next((path for path in paths if not path.is_dir() and _NAMES_KEY.search(path.read_bytes())), None)


def _find_names_file(directory: epath.Path) -> epath.Path | None:
    """Also searches the parent if `directory` is that of one split."""
    path = _find_config(directory) or find_child_ignoring_case(directory, _NAME_FILES)
    return _find_config(directory.parent) if path is None and get_canonical_split(directory.name) else path


def _read_config(path: epath.Path) -> tuple[dict[int, str], dict[str, Any]]:
    """Returns the class name of each id, and all settings."""
    if path.suffix.lower() not in _CONFIG_SUFFIXES:
        return dict(enumerate(read_lines(path))), {}
    try:
        # BaseLoader constructs only strings, so the class names `no` and `007` are preserved.
        config = yaml.load(files.read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({' '.join(str(error).split())}); correct it") from error
    with wrap_parse_errors(f"{path} has no valid `names` ({{}}); list the class names under that key"):
        names = config["names"]
        items = enumerate(names) if isinstance(names, list) else names.items()
        return dict(sorted((int(class_id), name.strip()) for class_id, name in items)), config


def read_yolo_dataset(location: DatasetLocation) -> Dataset:
    tree = location.tree
    config_path = location.path if location.is_file else _find_names_file(tree.root)
    assert config_path is not None
    names_by_id, config = _read_config(config_path)
    classes = build_class_list(names_by_id.values())
    indices_by_id = dict(zip(names_by_id, match_classes(list(names_by_id.values()), classes), strict=True))
    if config_path.parent != tree.root:  # The paths in the file do not start at DATA.
        config = {key: value for key, value in config.items() if key not in _SPLIT_KEYS}
    elif location.is_file and (root := tree.root / str(config.get("path", ""))).is_dir():
        tree = FileTree(files.resolve_path(root))
    image_names = _list_split_images(DatasetLocation(location.path, location.split, tree), config)
    label_names = _find_label_names(tree, image_names)
    require(
        any(label_names) or not image_names,
        f"{location.path} has no label file for its images; put `labels/NAME.txt` beside `images/NAME.jpg`",
    )

    def read_objects(label_name: str | None) -> list[_Object]:
        # In YOLO's convention, an image without a label file has no objects.
        return (
            _read_label_file(tree.root / label_name, names_by_id, "kpt_shape" in config) if label_name else []
        )

    objects_by_image = list(
        thread_map(read_objects, label_names, object_store.get_io_thread_count(tree.root))
    )
    if has_masks := any(len(coordinates) > 4 for objects in objects_by_image for _, coordinates in objects):
        check_class_count(classes)
    records = []
    for image_name, label_name, objects in zip(image_names, label_names, objects_by_image, strict=True):
        class_shapes = (
            (indices_by_id[class_id], shapes.RELATIVE_POLYGONS, [_convert_to_polygon(coordinates)])
            for class_id, coordinates in objects
        )
        mask = (
            shapes.encode_shapes(tree.get_path(label_name or image_name), class_shapes) if has_masks else None
        )
        tags = tuple(sorted({names_by_id[class_id] for class_id, _ in objects}))
        records.append(Record(image_name, tree.get_blob(image_name), tags, mask))
    return Dataset(classes, tuple(records), skipped_files=_list_unused_labels(tree, label_names))


def _list_split_images(location: DatasetLocation, config: dict[str, Any]) -> list[str]:
    tree = location.tree
    sources_by_split = {}
    for split in _SPLIT_KEYS:
        paths = config.get(split) or []
        matches = [_find_source(tree, str(path)) for path in (paths if isinstance(paths, list) else [paths])]
        # Exports often list a split that they do not contain.
        if sources := list(filter(None, matches)):
            require(
                all(matches), f"{tree.root} lacks one of the `{split}` paths {paths}; correct the YAML file"
            )
            sources_by_split[split] = sources
        elif (directory := tree.find_directory(f"images/{split}", f"{split}/images")) and not find_split(
            split, sources_by_split
        ):
            sources_by_split[split] = [directory]
    if not location.split and len(set(map(tuple, sources_by_split.values()))) <= 1:
        sources = next(iter(sources_by_split.values()), [tree.find_directory("images") or ""])
    else:
        sources = sources_by_split[location.select_split(sources_by_split)]
    return [name for source in sources for name in _list_source_images(tree, source)]


def _find_source(tree: FileTree, path: str) -> str | None:
    """Returns the directory or list file that the longest trailing part of `path` names, or None.

    Exported paths start with `../` or with the directory of another machine.
    """
    parts = path.replace("\\", "/").strip("/").split("/")
    candidates = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((name for name in candidates if name in tree.directories or name in tree.names), None)


def _list_source_images(tree: FileTree, source: str) -> list[str]:
    if not source.lower().endswith(".txt"):
        return tree.list_images(source)
    resolver = ImageResolver(tree)
    lines = read_lines(tree.root / source)
    return [resolver.find_image(line, source, (get_parent(source), "")) or line for line in lines]


def _find_label_names(tree: FileTree, image_names: list[str]) -> list[str | None]:
    """Returns the label file of each image: the last `images` of its path becomes `labels`."""
    text_names = {name.lower(): name for name in tree.list_files((".txt",))}
    label_names = []
    for image_name in image_names:
        adjacent_name = f"{strip_suffix(image_name)}.txt".lower()
        standard_name = "/labels/".join(f"/{adjacent_name}".rsplit("/images/", 1))[1:]
        label_names.append(text_names.get(standard_name) or text_names.get(adjacent_name))
    return label_names


def _list_unused_labels(tree: FileTree, label_names: list[str | None]) -> tuple[SkippedFile, ...]:
    used_names = set(filter(None, label_names))
    directories = set(map(get_parent, used_names))
    return tuple(
        SkippedFile(name, "a label file without an image in this split")
        for name in tree.list_files((".txt",))
        if get_parent(name) in directories and name not in used_names and not name.endswith(_NAME_FILES)
    )


def _read_label_file(path: epath.Path, names_by_id: dict[int, str], has_keypoints: bool) -> list[_Object]:
    objects = []
    for line in read_lines(path):
        hint = (
            "write a class id of `names`, then a box or at least three points, in fractions of the image size"
        )
        with wrap_parse_errors(f"{path} has the invalid line {line[:60]!r}; {hint}"):
            class_id, *coordinates = map(float, line.split()[: 5 if has_keypoints else None])
            is_in_range = all(abs(coordinate) <= _MAX_COORDINATE for coordinate in coordinates)
            if class_id not in names_by_id or len(coordinates) < 4 or len(coordinates) % 2 or not is_in_range:
                raise ValueError(line)
        objects.append((int(class_id), coordinates))
    return objects


def _convert_to_polygon(coordinates: list[float]) -> list[float]:
    if len(coordinates) > 4:
        return coordinates
    centre_x, centre_y, width, height = coordinates
    return shapes.make_box_polygon(centre_x - width / 2, centre_y - height / 2, width, height)
