"""Samples to pack, read from a folder of files that are grouped as a tar's would be."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from indexer import (
    MAX_FIELD_BYTES,
    MAX_PATH_DEPTH,
    Field,
    Integers,
    Kind,
    SortedFiles,
    SourceError,
    Split,
    reason,
    split_path,
)
from tdfs.writing.pack import StoredSamples
from tdfs.writing.target import RefusedSampleError, Sample


class LooseFiles:
    """Keys are in natural order. The listing is kept in a temporary database, not in memory.

    `output` is the folder that the shards go to, which is not packed.
    """

    def __init__(self, folder: Path, stored: StoredSamples, *, split: Split, output: Path) -> None:
        self._folder, self._stored, self._output = folder, stored, output
        self._left_out: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._listing = SortedFiles()
        try:
            paths = self._walk("", (folder.resolve(),))
            self._listing.fill(str(folder), (split_path(path, split) for path in paths))
        except OSError as error:
            raise SourceError(f"{error.filename}: cannot list: {reason(error)}") from None

    def __len__(self) -> int:
        return len(self._listing)

    def read(self, positions: Integers) -> Iterator[Sample]:
        for number in positions.tolist():
            key = self._listing.key(number)
            suffixes = self._listing.suffixes(key)
            fields = tuple(Field((suffix[1:],), Kind.FILE) for suffix in suffixes)
            data = [_read(self._folder / f"{key}{suffix}") for suffix in suffixes]
            try:
                yield self._stored.sample(fields, data, key=key, number=number)
            except RefusedSampleError as error:
                raise self.blame(number, error) from None

    def blame(self, number: int, error: RefusedSampleError) -> RefusedSampleError:
        key = self._listing.key(number)
        return error.about(f"{self._folder}: sample {key!r}", shard=None, key=key)

    def undotted(self, key: str) -> str:
        return key

    def left_out(self) -> list[str]:
        return [
            f"{what}: {count:,}, such as {self._examples[what]}"
            for what, count in self._left_out.items()
        ]

    def close(self) -> None:
        self._listing.close()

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
                elif path.count("/") >= MAX_PATH_DEPTH:
                    raise SourceError(
                        f"{self._folder}: the path {path} is deeper than the limit of "
                        f"{MAX_PATH_DEPTH} names"
                    )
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


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_FIELD_BYTES:
            raise SourceError(f"{path}: it is over the limit of {MAX_FIELD_BYTES} bytes")
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path}: cannot read: {reason(error)}") from None
