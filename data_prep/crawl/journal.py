"""The SQLite state of a crawl: cached result pages, the outcome of each URL, and the stored images.

Every update is a transaction, so a crawl that is killed at any moment resumes. The table and column
names are part of the stored format.
"""

import json
import pathlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from data_prep.crawl.sources.base import SearchHit
from data_prep.errors import UserError
from data_prep.storage import files

FORMAT = 1
JOURNAL_FILE = ".journal.sqlite"
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE IF NOT EXISTS urls (url TEXT PRIMARY KEY, file TEXT, reason TEXT, retry INT, content TEXT);
    CREATE INDEX IF NOT EXISTS by_content ON urls (content);
    CREATE TABLE IF NOT EXISTS images (file TEXT PRIMARY KEY, look TEXT, height INT, width INT, hit TEXT);
    CREATE TABLE IF NOT EXISTS chosen (wish TEXT, file TEXT, query TEXT, PRIMARY KEY (wish, file));
    PRAGMA user_version = {FORMAT};
"""


class DownloadOutcome(NamedTuple):
    """The result of one URL: either `file_name` or `rejection_reason` is set."""

    file_name: str = ""
    rejection_reason: str = ""
    is_retryable: bool = False
    content_digest: str = ""


class StoredImage(NamedTuple):
    file_name: str  # Relative to the crawl directory.
    perceptual_hash: str
    height: int
    width: int
    hit: SearchHit  # The search result from which it was downloaded.


def _parse_image_row(row: tuple[Any, ...]) -> StoredImage:
    return StoredImage(row[0], row[1], row[2], row[3], SearchHit.from_json(json.loads(row[4])))


class Journal:
    """An exclusive connection to the journal of a crawl directory."""

    def __init__(self, directory: pathlib.Path) -> None:
        path = directory / JOURNAL_FILE
        self._connection = sqlite3.connect(path, timeout=1, isolation_level=None)
        try:
            self._connection.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;")
            version = self._connection.execute("PRAGMA user_version").fetchone()[0]
            files.check_format_version({"format": version}, FORMAT, files.resolve_path(path))
            self._connection.executescript(f"PRAGMA synchronous = NORMAL; {_SCHEMA}")
        except sqlite3.Error as error:
            self._connection.close()
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise UserError(f"another program has locked {path}; wait for it to end") from error
            raise UserError(f"cannot open {path} ({error}); crawl into a new directory") from error

    def close(self) -> None:
        self._connection.close()

    def get_value(self, key: str) -> Any:
        """Returns the JSON value that is stored under `key`, or None."""
        row = self._connection.execute("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def set_value(self, key: str, value: Any) -> None:
        self._connection.execute("REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))

    def get_outcome(self, url: str) -> DownloadOutcome | None:
        statement = "SELECT file, reason, retry, content FROM urls WHERE url = ?"
        row = self._connection.execute(statement, (url,)).fetchone()
        return DownloadOutcome(*row) if row else None

    def record_outcome(
        self, url: str, outcome: DownloadOutcome, new_image: StoredImage | None = None
    ) -> None:
        with self._connection:
            self._connection.execute("BEGIN")
            self._connection.execute("REPLACE INTO urls VALUES (?, ?, ?, ?, ?)", (url, *outcome))
            if new_image:
                self.add_image(new_image)

    def add_image(self, image: StoredImage) -> None:
        row = (*image[:4], json.dumps(image.hit.to_json()))
        self._connection.execute("REPLACE INTO images VALUES (?, ?, ?, ?, ?)", row)

    def count_urls_with_digest(self, content_digest: str) -> int:
        statement = "SELECT count(*) FROM urls WHERE content = ?"
        return self._connection.execute(statement, (content_digest,)).fetchone()[0]

    def invalidate_file(self, file_name: str, rejection_reason: str) -> None:
        """Rejects every URL that yielded `file_name`. The file's perceptual hash stays in the journal."""
        statement = "UPDATE urls SET file = '', reason = ? WHERE file = ?"
        self._connection.execute(statement, (rejection_reason, file_name))

    def get_image(self, file_name: str) -> StoredImage | None:
        row = self._connection.execute("SELECT * FROM images WHERE file = ?", (file_name,)).fetchone()
        return _parse_image_row(row) if row else None

    def iterate_images(self) -> Iterator[StoredImage]:
        return map(_parse_image_row, self._connection.execute("SELECT * FROM images"))

    def iterate_perceptual_hashes(self) -> Iterator[tuple[str, str]]:
        """Yields (perceptual hash, file name) pairs."""
        return self._connection.execute("SELECT look, file FROM images")

    def replace_selection(self, rows: Iterable[tuple[str, str, str]], replaced_names: Iterable[str]) -> None:
        """Deletes the selection of each of `replaced_names`, then adds (request, file, query) rows."""
        with self._connection:
            self._connection.execute("BEGIN")
            self._connection.executemany("DELETE FROM chosen WHERE wish = ?", zip(replaced_names))
            self._connection.executemany("REPLACE INTO chosen VALUES (?, ?, ?)", rows)

    def get_selected_files(self, request_name: str) -> set[str]:
        rows = self._connection.execute("SELECT file FROM chosen WHERE wish = ?", (request_name,))
        return {file_name for (file_name,) in rows}

    def list_request_names(self) -> list[str]:
        return [
            name for (name,) in self._connection.execute("SELECT DISTINCT wish FROM chosen ORDER BY wish")
        ]

    def iterate_selected_images(self) -> Iterator[tuple[StoredImage, dict[str, str]]]:
        """Yields each selected image once, with a mapping from request name to the query that found it."""
        rows = self._connection.execute(
            "SELECT images.*, json_group_object(wish, query) FROM chosen JOIN images USING (file) "
            "GROUP BY file ORDER BY file"
        )
        return ((_parse_image_row(row), json.loads(row[5])) for row in rows)
