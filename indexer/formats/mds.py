"""MDS shards, as mosaicml-streaming and `TensorDict.to_mds` write them.

The `index.json` beside them, their manifest, says which of them count.
"""

import glob
import hashlib
import json
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from indexer import limits
from indexer.errors import SourceError, damaged, reason
from indexer.formats.base import Contents, Format, Records, ScanStream
from indexer.layout import Encoding, Field, Integers, Part, Record
from indexer.names import Split
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream

_COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")
_ROWS_PER_READ = 4096
_PLAUSIBLE_HEADER_BYTES = range(60, 1 << 20)

MANIFEST = "index.json"


class Mds(Format):
    name = "mds"
    suffixes = (".mds",)

    def recognises(self, head: bytes) -> bool:
        if len(head) < 16:
            return False
        samples, *offsets = struct.unpack_from(f"<{len(head) // 4}I", head)
        table_end, offsets = 4 * (samples + 2), offsets[: samples + 1]
        return (
            offsets[0] - table_end in _PLAUSIBLE_HEADER_BYTES
            and offsets == sorted(offsets)
            and head[table_end : table_end + 1] in (b"{", b"")
        )

    def scan(self, stream: ScanStream, split: Split) -> Contents:
        samples, bounds = _sample_bounds(stream)
        names, encodings, sizes = _columns(stream, samples, int(bounds[0]))
        contents = Contents(samples, base_mtime=stream.origin.stamp.mtime_ns // 10**9)
        # `header` marks the columns whose length is written before each row.
        layout = contents.add_layout(
            tuple(
                Part(Field((name,), Encoding.MDS, encoding), header=4 if size is None else 0)
                for name, encoding, size in zip(names, encodings, sizes, strict=True)
            )
        )
        if samples:
            counts = np.full(samples, len(names))
            contents.add_records(
                Records(0, np.full(samples, layout), counts, _spans(stream, bounds, sizes))
            )
        return contents

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        sizes = zip(record.layout, record.spans[1::2], strict=True)
        lengths = [size for part, size in sizes if part.header]
        start, end = record.spans[0] - 4 * len(lengths), sum(record.spans[-2:])
        found = stream.read_many([4 + 4 * record.row, start], [8, 4 * len(lengths)])
        return b"".join(found) == struct.pack(f"<{2 + len(lengths)}I", start, end, *lengths)

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        listed = entry_of(stream.name)
        hashes = listed[1].get("hashes") if listed else None
        for algorithm, expected in hashes.items() if isinstance(hashes, dict) else ():
            if digest := _hasher(algorithm):
                for chunk in stream.origin.chunks(0, stream.origin.size):
                    digest.update(chunk)
                if digest.hexdigest() != expected:
                    yield f"fails the {algorithm} hash in {MANIFEST}"
                return

    def listed_shards(self, path: str, names: set[str]) -> list[str] | None:
        if MANIFEST not in names:
            return None
        return listed_paths(path, any(".mds" in name for name in names))


def _sample_bounds(stream: Stream) -> tuple[int, Integers]:
    samples = int.from_bytes(stream.read_within(0, 4, "the sample count"), "little")
    table = stream.read_within(4, 4 * (samples + 1), "the table of offsets")
    bounds = np.frombuffer(table, "<u4").astype(np.int64)
    if bounds[-1] != stream.size:
        cause = f"truncated or damaged: the shard should have {bounds[-1]} bytes"
        raise damaged(stream.name, stream.size, cause)
    steps = np.diff(bounds, prepend=4 + len(table))
    if (steps < 0).any():
        raise damaged(stream.name, 4 + 4 * int(np.argmax(steps < 0)), "damaged table of offsets")
    return samples, bounds


def _columns(stream: Stream, samples: int, end: int) -> list[list[Any]]:
    start = 4 * (samples + 2)
    try:
        header = json.loads(stream.read(start, min(end - start, limits.METADATA_BYTES)))
        columns = names, encodings, sizes = [header[key] for key in _COLUMN_KEYS]
        is_sound = (
            all(isinstance(column, list) for column in columns)
            and 0 < len(set(names)) == len(names) == len(encodings) == len(sizes)
            and all(isinstance(text, str) for text in names + encodings)
            and all(size is None or (type(size) is int and 0 <= size < 1 << 32) for size in sizes)
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise damaged(stream.name, start, "damaged description of the MDS columns")
    if listed := entry_of(stream.name):
        expected = [listed[0].get(key) for key in ("samples", *_COLUMN_KEYS)]
        if expected != [samples, *columns]:
            raise damaged(stream.name, start, f"its rows or columns differ from {MANIFEST}")
    return columns


def _spans(stream: Stream, bounds: Integers, fixed_sizes: list[int | None]) -> Integers:
    starts, room = bounds[:-1], np.diff(bounds)
    variable = [column for column, size in enumerate(fixed_sizes) if size is None]
    prefix = 4 * len(variable)
    _require_filled(stream, bounds, room >= prefix + sum(filter(None, fixed_sizes)))
    sizes = np.tile([size or 0 for size in fixed_sizes], (len(starts), 1))
    for first in range(0, len(starts) if variable else 0, _ROWS_PER_READ):
        chosen = starts[first : first + _ROWS_PER_READ].tolist()
        lengths = np.frombuffer(b"".join(stream.read_many(chosen, [prefix] * len(chosen))), "<u4")
        sizes[first : first + _ROWS_PER_READ, variable] = lengths.reshape(len(chosen), -1)
    _require_filled(stream, bounds, prefix + sizes.sum(axis=1) == room)
    offsets = starts[:, None] + prefix + np.cumsum(sizes, axis=1) - sizes
    return np.stack([offsets, sizes], axis=2).reshape(-1, 2)


def _require_filled(stream: Stream, bounds: Integers, holds: Any) -> None:
    if not holds.all():
        row = int(np.argmin(holds))
        raise damaged(stream.name, int(bounds[row]), f"the columns of row {row} do not fill it")


def _hasher(algorithm: str) -> Any:
    if algorithm.startswith("xxh"):
        import xxhash

        return getattr(xxhash, algorithm)() if algorithm in xxhash.algorithms_available else None
    is_usable = algorithm in hashlib.algorithms_available and not algorithm.startswith("shake")
    return hashlib.new(algorithm) if is_usable else None


def listed_paths(folder: str, has_shards: bool) -> list[str] | None:
    """The file to read for each listed shard; None if the file is some other `index.json`."""
    try:
        entries = _entries(folder)
    except (OSError, ValueError) as error:
        if not has_shards:
            return None
        raise SourceError(f"{os.path.join(folder, MANIFEST)}: {reason(error)}") from None
    _require_mds(os.path.join(folder, MANIFEST), entries)
    return [_stored_file(folder, entry) for entry in entries]


def file_names(location: str, manifest: bytes) -> list[list[str]]:
    """For each listed shard, the files that it may be in."""
    try:
        entries = _parse(manifest)
    except ValueError as error:
        raise SourceError(f"{location}: {error}") from None
    _require_mds(location, entries)
    return [[file["basename"] for file in _files(entry)] for entry in entries]


def entry_of(shard: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """What the manifest beside a shard says of the shard, and of this file of it."""
    folder, name = os.path.split(shard)
    try:
        return _by_file_name(folder, _version(folder)).get(name)
    except (OSError, ValueError):
        return None


def _require_mds(location: str, entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        if entry["format"] != "mds":
            raise SourceError(
                f"{location}: lists shards of streaming's {entry['format']!r} format; "
                "only 'mds' is read"
            )


def _files(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Uncompressed first: streaming inflates shards beside their compressed form."""
    return [file for file in (entry["raw_data"], entry.get("zip_data")) if file]


def _stored_file(folder: str, entry: dict[str, Any]) -> str:
    names: list[str] = [file["basename"] for file in _files(entry)]
    for name in names:
        if os.path.exists(os.path.join(folder, name)):
            return os.path.normpath(os.path.join(folder, name))
    # `merge_index` keeps only the last folder of a deeper path.
    for name in names:
        if "/" in name:
            pattern = os.path.join(glob.escape(folder), "**", glob.escape(name))
            if len(matches := glob.glob(pattern, recursive=True)) == 1:
                return matches[0]
    return os.path.join(folder, names[-1])


def _version(folder: str) -> tuple[int, int]:
    status = os.stat(os.path.join(folder, MANIFEST))
    return status.st_size, status.st_ctime_ns


@lru_cache(4)
def _by_file_name(
    folder: str, _version: tuple[int, int]
) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    return {file["basename"]: (entry, file) for entry in _entries(folder) for file in _files(entry)}


def _entries(folder: str) -> list[dict[str, Any]]:
    if _version(folder)[0] > limits.METADATA_BYTES:
        raise ValueError(f"over the limit of {limits.METADATA_BYTES} bytes")
    with open(os.path.join(folder, MANIFEST), "rb") as file:
        return _parse(file.read())


def _parse(raw: bytes) -> list[dict[str, Any]]:
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(raw)
        entries: list[dict[str, Any]] = manifest["shards"]
        if manifest["version"] == 2 and isinstance(entries, list) and all(map(_is_sound, entries)):
            return entries
    raise ValueError("not an MDS index of version 2")


def _is_sound(entry: dict[str, Any]) -> bool:
    names = [file["basename"] for file in _files(entry)]
    return "format" in entry and bool(names) and all("\0" not in name + "" for name in names)
