"""Label tables: a column of images, with columns of tags or one 0/1 column per class."""

import collections
import re

from etils import epath

from data_prep.datasets.class_names import build_class_list, normalize_class_name
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, capture_user_error, format_list, require
from data_prep.imaging import images
from data_prep.importers import csv_tables, tag_columns
from data_prep.importers.csv_tables import Row, Table
from data_prep.importers.file_discovery import get_parent, sample_items, strip_suffix
from data_prep.importers.image_resolver import ImageResolver
from data_prep.importers.location import DatasetLocation, extract_split, find_split, get_canonical_split

DEFAULT_FILE_NAMES = ("labels.csv", "labels.tsv")
# The file name of a table, after removing the name of a split and all separators.
_TABLE_NAME = re.compile(r"(image|img)?(labels?|tags|classes|metadata|annotations?|data|groundtruth)?")
_IMAGE_COLUMNS = (
    "image images imagepath imagename imagefile imagefilename filename filenames fname filepath file path "
    "photo picture img imgname imgpath imageid name id"
).split()
_SPLIT_COLUMNS = "split subset set partition usage stage dataset datasets".split()
_SAMPLE_ROW_COUNT = 20


def matches_table(location: DatasetLocation) -> bool:
    if location.is_file:
        return location.path.suffix.lower() in csv_tables.SUFFIXES
    names_by_split = _find_tables(location)
    if location.split is None or find_split(location.split, names_by_split) is not None:
        return bool(names_by_split)
    table = _read_label_table(location.path / names_by_split[""]) if "" in names_by_split else None
    return table is not None and _find_split_column(table) is not None


def _find_tables(location: DatasetLocation) -> dict[str, str]:
    """Maps each split to the top-level table that is named after it, and "" to a table of no one split."""
    names_by_split: dict[str, str] = {}
    names = [name for name in location.tree.list_files(csv_tables.SUFFIXES) if not get_parent(name)]
    for name in sorted(names, key=lambda name: name.lower() not in DEFAULT_FILE_NAMES):
        split = extract_split(name) or ""
        has_table_name = _TABLE_NAME.fullmatch(normalize_class_name(strip_suffix(name).replace(split, "")))
        if split not in names_by_split and (
            name.lower() in DEFAULT_FILE_NAMES or (has_table_name and is_label_table(location, name))
        ):
            names_by_split[split] = name
    return names_by_split


def is_label_table(location: DatasetLocation, name: str) -> bool:
    """Returns whether the file `name` has a label column and refers to images, or is empty."""
    path = location.tree.root / name
    if isinstance(table := capture_user_error(_read_label_table, path), UserError):
        # The error is reported when the table is read, unless the file has no image column at all.
        first_line = path.read_bytes().partition(b"\n")[0].decode("ascii", "ignore")
        return _is_header(re.split(r'[,;\t|"]', first_line.replace("\0", "")))
    if table is None or not table.rows:  # A failed export has no rows, or no header either.
        return table is not None or not path.read_bytes()
    image_column = _find_image_column(table)
    resolver = ImageResolver(location.tree)
    references = sample_items([row[image_column] for row in table.rows], _SAMPLE_ROW_COUNT)
    label_columns = tag_columns.list_label_columns(table, [image_column, _find_split_column(table)])
    return tag_columns.has_labels(table, label_columns) and any(
        reference.lower().endswith(images.SUFFIXES)
        or capture_user_error(resolver.find_image, reference, name, (get_parent(name),))
        for reference in references
    )


def _is_header(row: Row) -> bool:
    return csv_tables.find_column(row, _IMAGE_COLUMNS) is not None


def _read_label_table(path: epath.Path) -> Table | None:
    return csv_tables.read_table(path, _is_header)


def _find_image_column(table: Table) -> int:
    return csv_tables.find_column(table.header, _IMAGE_COLUMNS) or 0


def _find_split_column(table: Table) -> int | None:
    column = csv_tables.find_column(table.header, _SPLIT_COLUMNS)
    if column is None or tag_columns.is_flag_column(table, column):
        return None
    has_split_names = any(get_canonical_split(row[column]) for row in table.rows)
    return column if has_split_names or normalize_class_name(table.header[column]) == "split" else None


def read_csv_dataset(location: DatasetLocation) -> Dataset:
    table_name = location.path.name
    file_split = ""
    if not location.is_file:
        names_by_split = _find_tables(location)
        if "" not in names_by_split or find_split(location.split or "", names_by_split):
            file_split = location.select_split(names_by_split)
        table_name = names_by_split[file_split]
    table = _read_label_table(location.tree.root / table_name)
    if table is None:
        raise UserError(
            f"{location.tree.root / table_name} has no header that names its image column; "
            "start it with `image,labels`"
        )
    require(bool(table.rows), f"{table.path} has no rows; export it again")
    image_column = _find_image_column(table)
    split_column = _find_split_column(table)
    resolver = ImageResolver(location.tree)
    _check_multiline_cells(table, image_column, resolver)
    label_columns = tag_columns.list_label_columns(table, [image_column, split_column])
    tags_by_row = tag_columns.extract_tags(table, label_columns)
    row_splits = [file_split if split_column is None else row[split_column].lower() for row in table.rows]
    selected_split = location.select_split(set(row_splits)) if location.split and not file_split else None

    tags_by_image: dict[str, list[str]] = collections.defaultdict(list)
    listed_names = set()
    for row, tags, row_split in zip(table.rows, tags_by_row, row_splits, strict=True):
        if not (reference := row[image_column]):
            if tags:
                raise UserError(
                    f"{table.path} has tags without an image in the row {format_list(row)}; name the image"
                )
            continue
        name = resolver.find_image(reference, table_name, ("", row_split)) or reference.replace("\\", "/")
        listed_names.add(name)
        if selected_split in (None, row_split):
            tags_by_image[name] += tags
    return Dataset(
        _list_classes(table, label_columns, tags_by_row),
        tuple(
            Record(name, location.tree.get_blob(name), tuple(tags)) for name, tags in tags_by_image.items()
        ),
        skipped_files=location.tree.list_unused_images(
            listed_names, f"not listed in {table_name}", siblings_only=location.is_file or bool(file_split)
        ),
    )


def _list_classes(table: Table, label_columns: list[int], tags_by_row: list[list[str]]) -> tuple[str, ...]:
    """Returns the classes of all splits in alphabetical order, each in its most frequent spelling.

    0/1 columns keep their order, except in `labels.csv`, whose class indices existing models rely on.
    """
    tags = [tag for tag, _ in collections.Counter(tag for tags in tags_by_row for tag in tags).most_common()]
    if table.path.name.lower() not in DEFAULT_FILE_NAMES and tag_columns.has_flag_columns(
        table, label_columns
    ):
        return build_class_list(sorted(tags, key=table.header.index))
    return build_class_list(sorted(tags, key=normalize_class_name))


def _check_multiline_cells(table: Table, image_column: int, resolver: ImageResolver) -> None:
    """Raises a UserError if a cell contains later rows, as when one unclosed quote is closed by another."""
    for cell in (cell for row in table.rows for cell in row if "\n" in cell):
        for line in cell.split("\n")[1:]:
            cells = line.split(table.separator)
            if len(cells) > max(image_column, 1) and resolver.find_image(
                cells[image_column].strip(' "'), table.path.name
            ):
                raise csv_tables.build_quote_error(table.path, cell)
