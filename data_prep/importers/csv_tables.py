"""Splits a CSV or TSV file into a header and rows."""

import csv
import dataclasses
import io
from collections.abc import Callable, Iterable

from etils import epath

from data_prep.datasets.class_names import normalize_class_name
from data_prep.errors import UserError
from data_prep.storage import files

SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_END_MARKER = "end of file"

Row = list[str]


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of a table, without surrounding whitespace. No row is shorter than `header`."""

    path: epath.Path
    header: Row
    rows: list[Row]
    separator: str


def find_column(header: Row, names: Iterable[str]) -> int | None:
    """Returns the index of the first of the normalized `names` that occurs in `header`."""
    normalized_header = [normalize_class_name(cell) for cell in header]
    return next((normalized_header.index(name) for name in names if name in normalized_header), None)


def read_table(path: epath.Path, is_header: Callable[[Row], bool]) -> Table | None:
    """Returns the table below the first row that satisfies `is_header` with any separator, or None."""
    text = files.read_text(path)
    for separator in _SEPARATORS:
        # The reader accepts an unclosed quote. The quoted cell then includes the marker.
        lines = io.StringIO(f"{text}\n{_END_MARKER}", newline=None)
        try:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            *rows, last_row = ([cell.strip() for cell in row] for row in reader)
        except csv.Error as error:
            raise UserError(f"{path} is not a table ({error}); check for an unclosed quote") from error
        for index, header in enumerate(rows):
            if sum(map(bool, header)) > 1 and is_header(header):
                if last_row != [_END_MARKER]:
                    raise build_quote_error(path, last_row[-1])
                body = (row for row in rows[index + 1 :] if row != header and any(row))
                return Table(path, header, [row + [""] * (len(header) - len(row)) for row in body], separator)
    return None


def build_quote_error(path: epath.Path, cell: str) -> UserError:
    """Returns the error for a `cell` that starts with a quote and continues over the next rows."""
    first_line = cell.partition("\n")[0][:60]
    return UserError(f"{path} has an unclosed quote before {first_line!r}; close or remove the quote")
