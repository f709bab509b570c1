"""Samples to pack, read from a folder of files that are grouped as a tar's would be."""

import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from indexer import limits
from indexer.errors import SourceError, reason
from indexer.layout import Encoding, Field, Integers
from indexer.names import Split, split_path, to_bytes, to_text
from tdfs.writing.pack import StoredSamples
from tdfs.writing.target import RefusedSampleError, Sample

_DIGITS = re.compile(r"[0-9]+")


class LooseFiles:
    """Keys are in natural order. The listing is kept in a temporary database, not in memory.

    `output` is the folder that the shards go to, which is not packed.
    """

    def __init__(self, folder: Path, stored: StoredSamples, *, split: Split, output: Path) -> None:
        self._folder, self._stored, self._split, self._output = folder, stored, split, output
        self._left_out: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._listing = sqlite3.connect("")
        try:
            self._list()
        except OSError as error:
            raise SourceError(f"{error.filename}: cannot list: {reason(error)}") from None
        except sqlite3.Error as error:
            raise SourceError(f"{folder}: cannot keep a list of its files: {error}") from None

    def __len__(self) -> int:
        return int(self._listing.execute("SELECT count(*) FROM samples").fetchone()[0])

    def read(self, positions: Integers) -> Iterator[Sample]:
        for number in positions.tolist():
            key = self._key(number)
            found = self._listing.execute("SELECT suffix FROM files WHERE key = ?", [to_bytes(key)])
            suffixes = sorted(to_text(suffix) for (suffix,) in found)
            fields = tuple(Field((suffix[1:],), Encoding.FILE) for suffix in suffixes)
            data = [_read(self._folder / f"{key}{suffix}") for suffix in suffixes]
            yield self._stored.sample(fields, data, key=key, number=number)

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        key = self._key(number)
        return error.about(f"{self._folder}: sample {key!r}", shard=None, key=key)

    def left_out(self) -> list[str]:
        return [
            f"{what}: {count:,}, such as {self._examples[what]}"
            for what, count in self._left_out.items()
        ]

    def close(self) -> None:
        self._listing.close()

    def _key(self, number: int) -> str:
        query = "SELECT key FROM samples WHERE rowid = ?"
        return to_text(self._listing.execute(query, [number + 1]).fetchone()[0])

    def _list(self) -> None:
        self._listing.execute("CREATE TABLE files (rank, key, suffix)")
        files = (
            split_path(path, self._split) for path in self._walk("", (self._folder.resolve(),))
        )
        self._listing.executemany(
            "INSERT INTO files VALUES (?, ?, ?)",
            ((_natural_rank(key), to_bytes(key), to_bytes(suffix)) for key, suffix in files),
        )
        self._listing.executescript(
            """
            CREATE INDEX files_by_key ON files (key);
            CREATE TABLE samples AS SELECT key FROM files GROUP BY key ORDER BY rank, key;
            """
        )

    def _walk(self, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        with os.scandir(self._folder / prefix) as entries:
            for entry in entries:
                path = prefix + entry.name
                real = Path(entry).resolve() if entry.is_dir() else None
                if real == self._output:
                    continue
                if cause := _why_left_out(entry, prefix, real, ancestors):
                    self._left_out[cause] += 1
                    self._examples[cause] = min(path, self._examples.get(cause, path))
                elif real:
                    yield from self._walk(f"{path}/", (*ancestors, real))
                else:
                    yield path


def _why_left_out(
    entry: os.DirEntry[str], prefix: str, real_folder: Path | None, ancestors: tuple[Path, ...]
) -> str | None:
    if entry.name.startswith("."):
        return "dot files and dot folders"
    if real_folder:
        if entry.name == "__MACOSX" or (not prefix and re.fullmatch("__.*__", entry.name)):
            return "folders named __MACOSX or __NAME__"
        leads_up = any(ancestor.is_relative_to(real_folder) for ancestor in ancestors)
        return "links to a folder above them" if leads_up else None
    if not entry.is_file():
        return "broken links and special files"
    return None if "." in entry.name else "files with no dot in their name"


def _natural_rank(key: str) -> bytes:
    """Sorts as bytes: a number's length comes before its digits."""

    def with_length(match: re.Match[str]) -> str:
        digits = match[0].lstrip("0")
        return f"{len(digits):03}{digits}"

    return to_bytes(_DIGITS.sub(with_length, key).replace("/", "\0"))


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > limits.FIELD_BYTES:
            raise SourceError(f"{path}: it is over the limit of {limits.FIELD_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path}: cannot read: {reason(error)}") from None
