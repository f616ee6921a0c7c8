"""Reads the files that name the values or colours of masks: `classes.txt`, `labelmap.txt` and others."""

import dataclasses
import re
from collections.abc import Iterable

from etils import epath

from data_prep.datasets.class_names import (
    BACKGROUND,
    build_class_list,
    check_class_count,
    normalize_class_name,
)
from data_prep.errors import UserError, require, wrap_parse_errors
from data_prep.imaging.mask_decoding import MaskEncoding
from data_prep.imaging.masks import VOID
from data_prep.importers.csv_tables import Row, find_column, read_table
from data_prep.importers.file_discovery import read_lines
from data_prep.storage import object_store

FILE_NAMES = (
    "classes.txt labelmap.txt label_map.txt class_names.txt label_names.txt label_colors.txt labels.txt "
    "_classes.csv classes.csv class_dict.csv"
).split()
_NAME_COLUMNS = "class classname name label labelname classnames".split()
_VALUE_COLUMNS = "pixelvalue value classid id index".split()
_COLOUR_COLUMNS = (("r", "red"), ("g", "green"), ("b", "blue"))
_BACKGROUND_NAMES = (BACKGROUND, "bg", "unlabeled", "unlabelled")
_VOID_NAMES = ("ignore", "ignored", "void")
_COLOUR = r"(?P<key>\d+[\s,]+\d+[\s,]+\d+)"
_LINE_PATTERNS = (
    rf"(?P<name>[^:]+):\s*{_COLOUR}\s*(:.*)?",  # CVAT and Datumaro: `cat:128,0,0::`
    rf"{_COLOUR}\s+(?P<name>.+)",  # CamVid: `128 0 0 cat`
    r"(?P<key>\d+)[\s:,;=]+(?P<name>.+)",  # `1 cat`
)

_Entry = tuple[str, tuple[int, ...]]  # (name, (value,)) or (name, (red, green, blue))


@dataclasses.dataclass(frozen=True)
class ClassList:
    classes: tuple[str, ...]  # `background` first.
    encoding: MaskEncoding


def find_class_list(directories: Iterable[epath.Path]) -> epath.Path | None:
    """Returns the first class list in `directories`. A CSV file of image labels is not one."""
    for directory in directories:
        entries = {entry.lower(): entry for entry in object_store.list_directory(directory)}
        for path in (directory / entries[name] for name in FILE_NAMES if name in entries):
            if path.suffix.lower() == ".txt" or read_table(path, _is_header):
                return path
    return None


def read_class_list(path: epath.Path) -> ClassList:
    """Reads one name per line in the order of the mask values, or names with explicit values or colours."""
    if path.suffix.lower() == ".csv":
        return _build_class_list(path, _read_csv_entries(path))
    lines = [line for line in read_lines(path) if not line.startswith("#")]
    require(bool(lines), f"{path} is empty; write one class name per line, with `background` first")
    for pattern in _LINE_PATTERNS:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if len(matches) == len(lines):
            entries = [
                (match["name"], tuple(map(int, re.findall(r"\d+", match["key"])))) for match in matches
            ]
            return _build_class_list(path, entries)
        if matches and pattern == _LINE_PATTERNS[0]:
            line = next(line for line in lines if not re.fullmatch(pattern, line))
            raise UserError(f"{path} has the invalid line {line!r}; write it as `name:R,G,B`")
    return _parse_plain_list(path, lines)


def _parse_plain_list(path: epath.Path, names: list[str]) -> ClassList:
    if names[0] == "__ignore__":  # labelme gives it the value -1.
        names = names[1:]
    normalized_names = [normalize_class_name(name) for name in names]
    if BACKGROUND not in normalized_names:
        if names and normalized_names[0] in _BACKGROUND_NAMES:
            names = [BACKGROUND, *names[1:]]
        elif len(names) == 1:
            names = [BACKGROUND, *names]
        else:
            raise UserError(f"{path} must start with the line `background`, which names mask value 0")
    elif normalized_names[0] != BACKGROUND:
        return _build_class_list(path, [(name, (value,)) for value, name in enumerate(names)])
    classes = build_class_list(names)
    require(len(classes) == len(names), f"{path} names a class twice; give each mask value its own name")
    check_class_count(classes)
    return ClassList(classes, MaskEncoding())


def _find_key_columns(header: Row) -> list[int]:
    """Returns the three colour columns, the value column, or []."""
    colour_columns = [
        column for names in _COLOUR_COLUMNS if (column := find_column(header, names)) is not None
    ]
    value_column = find_column(header, _VALUE_COLUMNS)
    return colour_columns if len(colour_columns) == 3 else [] if value_column is None else [value_column]


def _is_header(row: Row) -> bool:
    return find_column(row, _NAME_COLUMNS) is not None and bool(_find_key_columns(row))


def _read_csv_entries(path: epath.Path) -> list[_Entry]:
    table = read_table(path, _is_header)
    assert table is not None
    name_column = find_column(table.header, _NAME_COLUMNS) or 0
    key_columns = _find_key_columns(table.header)
    with wrap_parse_errors(f"{path} has a pixel value that is not an integer ({{}}); correct it"):
        return [
            (row[name_column], tuple(_parse_integer(row[column]) for column in key_columns))
            for row in table.rows
        ]


def _parse_integer(cell: str) -> int:
    """Also accepts the forms that spreadsheets write, such as `1,0` and `1.0E+00`."""
    number = float(cell.replace(",", "."))
    if not number.is_integer():
        raise ValueError(cell)
    return int(number)


def _build_class_list(path: epath.Path, entries: list[_Entry]) -> ClassList:
    """Builds the class list and the encoding of entries that have explicit values or colours."""
    keys = [key for _, key in entries]
    require(bool(entries) and all(name for name, _ in entries), f"{path} lacks a class name; add it")
    require(
        max(map(max, keys)) <= 255 and min(map(min, keys)) >= 0,
        f"{path} has a value outside of 0 to 255; correct it",
    )
    require(len(set(keys)) == len(keys), f"{path} lists a value or colour twice; give each class its own")
    is_colour_list = len(keys[0]) == 3
    if not is_colour_list:
        entries = sorted(entries, key=lambda entry: entry[1])
    names = [
        BACKGROUND if not any(key) and normalize_class_name(name) in _BACKGROUND_NAMES else name
        for name, key in entries
    ]
    classes = build_class_list(name for name in names if normalize_class_name(name) not in _VOID_NAMES)
    check_class_count(classes)
    class_indices = {normalize_class_name(name): index for index, name in enumerate(classes)}
    indices_by_key = {
        key: class_indices.get(normalize_class_name(name), VOID)
        for name, (_, key) in zip(names, entries, strict=True)
    }
    if 0 not in indices_by_key.values():
        indices_by_key.setdefault((0,) * len(keys[0]), 0)
    if is_colour_list:
        return ClassList(classes, MaskEncoding(colours=tuple(indices_by_key.items())))
    values = tuple((key[0], index) for key, index in indices_by_key.items())
    is_identity = all(value == index for value, index in values)
    return ClassList(classes, MaskEncoding(values=() if is_identity else values))
