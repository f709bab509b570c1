"""Files grouped by key and sorted on disk, for listings that are too long for memory."""

import re
import sqlite3
from collections.abc import Iterable

from indexer.errors import SourceError
from indexer.names import to_bytes, to_text

_DIGITS = re.compile(r"[0-9]+")


class SortedFiles:
    """The distinct keys of some files in natural order, each with its files' suffixes."""

    def __init__(self) -> None:
        import sqlite_utils

        self._db = sqlite_utils.Database(sqlite3.connect(""), execute_plugins=False)

    def fill(self, folder: str, files: Iterable[tuple[str, str]]) -> None:
        """From the key and suffix of each file in `folder`."""
        table = self._db.create_table("files", {"rank": bytes, "key": bytes, "suffix": bytes})
        rows = ((_natural_rank(key), to_bytes(key), to_bytes(suffix)) for key, suffix in files)
        try:
            self._db.conn.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)
            table.create_index(["key"])
            self._db.execute(
                "CREATE TABLE samples AS SELECT key FROM files GROUP BY key ORDER BY rank, key"
            )
        except sqlite3.Error as error:
            cause = f"cannot keep a list of its files in the temporary folder (TMPDIR): {error}"
            raise SourceError(f"{folder}: {cause}") from None

    def __len__(self) -> int:
        return int(self._db.table("samples").count)

    def key(self, number: int) -> str:
        found = self._db.execute("SELECT key FROM samples WHERE rowid = ?", [number + 1])
        return to_text(found.fetchone()[0])

    def suffixes(self, key: str) -> list[str]:
        found = self._db.execute("SELECT suffix FROM files WHERE key = ?", [to_bytes(key)])
        return sorted(to_text(suffix) for (suffix,) in found)

    def close(self) -> None:
        self._db.close()


def _natural_rank(key: str) -> bytes:
    """Sorts as bytes: a number's length comes before its digits."""

    def with_length(match: re.Match[str]) -> str:
        digits = match[0].lstrip("0")
        return f"{len(digits):03}{digits}"

    return to_bytes(_DIGITS.sub(with_length, key).replace("/", "\0"))
