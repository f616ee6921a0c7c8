"""Extracts tags from the columns of a label table."""

import collections
import re
from collections.abc import Sequence

from data_prep.datasets.class_names import normalize_class_name
from data_prep.errors import UserError, format_list, require
from data_prep.importers.csv_tables import Row, Table, find_column

_TAG_COLUMN = re.compile(
    r"(primary|secondary|first|second|third|main|other|extra)?(labels?|tags?|class(es)?)(names?)?#?\.?\d*"
)
_CATEGORY_COLUMN = re.compile(r"categor(y|ies)(names?)?\d*")
_METADATA_COLUMN = re.compile(
    r"(remark|note|comment|caption|description|prompt)s?|text|title|id|index|unnamed:0|url|source|licen[cs]e|"
    r"author|creator|photographer|camera|lens|width|height|size|latitude|longitude|date\w*|time\w*"
)
_MASK_COLUMNS = "encodedpixels rle rlemask segmentation maskpath maskfile".split()
_FLAG_VALUES = dict.fromkeys(("true", "yes", "x"), 1.0) | dict.fromkeys(("false", "no", ""), 0.0)
_TAG_SEPARATOR = re.compile(r"[;,|\n]")
_MIN_REUSED_WORD_FRACTION = 2 / 3


def _parse_number(cell: str) -> float | None:
    try:
        return float(_FLAG_VALUES.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return None


def _parse_flag(cell: str) -> float | None:
    """Returns 0 or 1 for any spelling of them, and None for another value."""
    number = _parse_number(cell)
    return number if number in (0, 1) else None


def is_flag_column(table: Table, column: int) -> bool:
    """Returns whether at least half of the non-empty cells are 0 or 1."""
    flags = [_parse_flag(row[column]) for row in table.rows if row[column]]
    return 2 * flags.count(None) <= len(flags)


def _is_numeric_column(table: Table, column: int) -> bool:
    return all(_parse_number(row[column]) is not None for row in table.rows)


def list_label_columns(table: Table, excluded_columns: Sequence[int | None]) -> list[int]:
    """Returns the columns that may hold labels. A column of 0 and 1 is a class, whatever its name."""

    def is_metadata(column: int) -> bool:
        flags = [_parse_flag(row[column]) for row in table.rows]
        is_class = any(flags) and None not in flags
        return bool(_METADATA_COLUMN.fullmatch(normalize_class_name(table.header[column]))) and not is_class

    return [
        column
        for column, name in enumerate(table.header)
        if name and column not in excluded_columns and not is_metadata(column)
    ]


def has_labels(table: Table, label_columns: list[int]) -> bool:
    """Returns whether any of `label_columns` holds more than measurements."""
    return bool(_find_tag_columns(table, label_columns)) or any(
        is_flag_column(table, column) or not _is_numeric_column(table, column) for column in label_columns
    )


def _find_tag_columns(table: Table, label_columns: list[int]) -> list[int]:
    """Returns the columns with names such as `labels`, `tag 2` or `class`."""
    for pattern in (_TAG_COLUMN, _CATEGORY_COLUMN):
        columns = [
            column
            for column in label_columns
            if pattern.fullmatch(normalize_class_name(table.header[column]))
        ]
        # `class1` with 0 and 1 is a class, and a numeric `label` beside a `class` repeats its information.
        columns = [
            column
            for column in columns
            if not (table.header[column][-1].isdigit() and is_flag_column(table, column))
        ]
        if columns:
            return [column for column in columns if not _is_numeric_column(table, column)] or columns[:1]
    return []


def has_flag_columns(table: Table, label_columns: list[int]) -> bool:
    """Returns whether the table has one 0/1 column per class."""
    return not _find_tag_columns(table, label_columns) and all(
        is_flag_column(table, column) for column in label_columns
    )


def extract_tags(table: Table, label_columns: list[int]) -> list[list[str]]:
    """Returns the tags of each row."""
    column_names = format_list(table.header)
    require(bool(label_columns), f"{table.path} has only the columns {column_names}; add one called `labels`")
    if has_flag_columns(table, label_columns):
        return [_extract_flagged_classes(table, row, label_columns) for row in table.rows]
    tag_columns = _find_tag_columns(table, label_columns)
    if not tag_columns and (len(label_columns) > 1 or find_column(table.header, _MASK_COLUMNS) is not None):
        raise UserError(
            f"{table.path} has the columns {column_names}; call the one with the tags `labels`, "
            "or give each class a column of 0 and 1"
        )
    tags_by_column = [_extract_column_tags(table, column) for column in tag_columns or label_columns]
    return [[tag for tags in row_tags for tag in tags] for row_tags in zip(*tags_by_column, strict=True)]


def _extract_flagged_classes(table: Table, row: Row, columns: list[int]) -> list[str]:
    for column in columns:
        if _parse_flag(row[column]) is None:
            raise UserError(
                f"{table.path} has {row[column]!r} under {table.header[column]} in the row "
                f"{format_list(row)}; write 0 or 1 there, or call a column of class names `labels`"
            )
    return [table.header[column] for column in columns if _parse_flag(row[column])]


def _extract_column_tags(table: Table, column: int) -> list[list[str]]:
    # Unquoted tags with the table's own separator continue in the unnamed columns that follow.
    end_column = next((index for index, name in enumerate(table.header) if name and index > column), None)
    if end_column is not None:
        for row in table.rows:
            if any(row[len(table.header) :]):
                raise UserError(
                    f"{table.path} has more cells than columns in the row {format_list(row)}; quote its tags"
                )
    cells = [";".join(filter(None, row[column:end_column])) for row in table.rows]
    separator = re.compile(r"\s+") if _is_space_separated(table, set(cells)) else _TAG_SEPARATOR
    return [
        [tag for part in separator.split(cell) if (tag := part.strip().strip("[]'\"").strip())]
        for cell in cells
    ]


def _is_space_separated(table: Table, cells: set[str]) -> bool:
    """Distinguishes `cat dog`, two tags, from `potted plant`, one tag, by how the words recur in `cells`."""
    if any(_TAG_SEPARATOR.search(cell) for cell in cells):
        return False
    word_lists = {tuple(cell.casefold().split()) for cell in cells if cell}
    phrases = [words for words in word_lists if len(words) > 1]
    if not phrases:
        return False
    cell_counts = collections.Counter(word for words in word_lists for word in set(words))
    phrase_words = {word for words in phrases for word in words}
    reused_words = {word for word in phrase_words if cell_counts[word] > 1}
    if any("_" in word for word in reused_words):
        return True
    combinations = [words for words in phrases if all((word,) in word_lists for word in words)]
    has_varying_lengths = len(set(map(len, word_lists))) > 1
    if len(reused_words) >= (_MIN_REUSED_WORD_FRACTION if combinations else 1) * len(phrase_words):
        return has_varying_lengths
    if 2 * len(combinations) >= len(phrases):
        raise UserError(
            f"{' '.join(min(combinations))!r} in {table.path} may be one tag or several; separate tags with "
            "`;`, and join the words of one tag with `_`"
        )
    return False
