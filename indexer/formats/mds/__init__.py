"""MDS shards, as mosaicml-streaming and `TensorDict.to_mds` write them.

The `index.json` beside them, their manifest, says which of them count.
"""

import hashlib
import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import xxhash

from indexer.decoders.registry import register_decoder
from indexer.decoders.signatures import is_lfs_pointer
from indexer.errors import ShardError, SourceError, StaleShardError, damaged
from indexer.formats import other_formats
from indexer.formats.base import NotAManifestError, ScanStream, read_side_file
from indexer.formats.mds.decoders import MdsColumns
from indexer.formats.offset_tables import OffsetFormat, OffsetScan, Records
from indexer.limits import MAX_METADATA_BYTES
from indexer.names import NEW_EPISODE, NEW_EPISODE_NOTE
from indexer.options import BuildOptions
from indexer.records import Part, Record
from indexer.schema import Field, Integers, Kind
from indexer.storage.extents import ShardStream
from indexer.storage.listing import SourcePath
from indexer.storage.locations import PIPE
from indexer.storage.stream import Origin, Stamp, Stream

MDS_MANIFEST = "index.json"
MAX_MDS_HEADER_BYTES = (1 << 20) - 1
_COLUMN_KEYS = ("column_names", "column_encodings", "column_sizes")
_ROWS_PER_READ = 4096
_PLAUSIBLE_HEADER_BYTES = range(60, MAX_MDS_HEADER_BYTES + 1)

_DEEPEST_MERGE = 8

_Entry: TypeAlias = dict[str, Any]
# Every shard's scan asks the same manifest, which may list a million.
_last_manifest: dict[tuple[str, Stamp], dict[str, tuple[_Entry, _Entry]]] = {}

register_decoder(MdsColumns)


class Mds(OffsetFormat):
    """A table of offsets, a description of the columns, and then the rows."""

    name = "mds"
    label = "MDS"
    suffixes = (".mds",)
    manifest = MDS_MANIFEST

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

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan:
        samples, bounds = _sample_bounds(stream)
        header = _header(stream, samples, int(bounds[0]))
        names, encodings, sizes = (header[key] for key in _COLUMN_KEYS)
        contents = OffsetScan(samples, base_mtime=stream.origin.stamp.mtime_ns // 10**9)
        if NEW_EPISODE in header:
            contents.oddities[NEW_EPISODE_NOTE] += 1
        # `header` marks the columns whose length is written before each row.
        layout = contents.add_layout(
            tuple(
                Part(Field((name,), Kind.MDS, encoding), header=4 if size is None else 0)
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
        listed = _manifest_entry(stream.path)
        hashes = listed[1].get("hashes") if listed else None
        for algorithm, expected in hashes.items() if isinstance(hashes, dict) else ():
            if digest := _hasher(algorithm):
                for chunk in stream.origin.chunks(0, stream.origin.size):
                    digest.update(chunk)
                if digest.hexdigest() != expected:
                    yield f"fails the {algorithm} hash in {MDS_MANIFEST}"
                return

    def claim(self, folder: SourcePath, options: BuildOptions) -> list[SourcePath]:
        manifest = folder / MDS_MANIFEST
        try:
            entries = _manifest_entries(manifest.open())
        except (ValueError, ShardError) as error:
            cause = error.cause if isinstance(error, ShardError) else error
            raise NotAManifestError(f"{manifest.location}: {cause}") from None
        for kind in {entry["format"] for entry in entries} - {"mds"}:
            raise SourceError(
                f"{manifest.location}: lists shards of streaming's {kind!r} format; "
                "only 'mds' is read"
            )
        return [_stored_file(folder, [f["basename"] for f in _files(entry)]) for entry in entries]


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


def _header(stream: ScanStream, samples: int, end: int) -> Any:
    start = 4 * (samples + 2)
    try:
        header = json.loads(stream.read(start, min(end - start, MAX_METADATA_BYTES)))
        columns = names, encodings, sizes = [header[key] for key in _COLUMN_KEYS]
        is_valid = (
            all(isinstance(column, list) for column in columns)
            and 0 < len(set(names)) == len(names) == len(encodings) == len(sizes)
            and all(isinstance(text, str) for text in names + encodings)
            and all(size is None or (type(size) is int and 0 <= size < 1 << 32) for size in sizes)
        )
    except (ValueError, LookupError, TypeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise damaged(stream.name, start, "damaged description of the MDS columns")
    if listed := _manifest_entry(stream.path):
        expected = [listed[0].get(key) for key in ("samples", *_COLUMN_KEYS)]
        if expected != [samples, *columns]:
            cause = f"at offset {start}: its rows or columns differ from {MDS_MANIFEST}"
            raise ShardError(cause, shard=stream.name)  # either may be the one out of date
    return header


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
        return getattr(xxhash, algorithm)() if algorithm in xxhash.algorithms_available else None
    is_usable = algorithm in hashlib.algorithms_available and not algorithm.startswith("shake")
    return hashlib.new(algorithm) if is_usable else None


def _manifest_entries(manifest: Origin) -> list[_Entry]:
    text = read_side_file(manifest)
    if is_lfs_pointer(text):
        raise ValueError(other_formats.about_lfs_pointer(manifest.name))
    entries: list[_Entry] = parse_mds_manifest(text)["shards"]
    return entries


def parse_mds_manifest(text: bytes) -> dict[str, Any]:
    """Raises `ValueError` unless each of its `shards` has a format and names its files."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        parsed: dict[str, Any] = json.loads(text)
        entries = parsed["shards"]
        if parsed["version"] == 2 and isinstance(entries, list) and all(map(_is_valid, entries)):
            return parsed
    raise ValueError("not an MDS index of version 2")


def _is_valid(entry: _Entry) -> bool:
    names = [file["basename"] for file in _files(entry)]
    has_names = bool(names) and all(isinstance(name, str) and "\0" not in name for name in names)
    return has_names and isinstance(entry["format"], str)


def _files(entry: _Entry) -> list[_Entry]:
    """Uncompressed first: streaming inflates shards beside their compressed form."""
    return [file for file in (entry["raw_data"], entry.get("zip_data")) if file]


def _stored_file(folder: SourcePath, names: list[str]) -> SourcePath:
    """The file to read for a shard that may be under any of these names."""
    for name in names:
        if (folder / name).exists():
            return folder / name
    # `merge_index` keeps only the last folder of a deeper path.
    for name in filter(lambda name: "/" in name, names):
        deeper = [below / name for below in _folders_below(folder) if (below / name).exists()]
        if len(deeper) == 1:
            return deeper[0]
    return folder / names[-1]


def _folders_below(folder: SourcePath, depth: int = 0) -> Iterator[SourcePath]:
    for child in folder.children() if depth < _DEEPEST_MERGE else ():
        if child.is_folder and not child.name.startswith("."):
            yield child
            yield from _folders_below(child, depth + 1)


def _manifest_entry(shard: SourcePath) -> tuple[_Entry, _Entry] | None:
    """What the manifest beside a shard says of the shard, and of this file of it."""
    if shard.location.startswith(PIPE):
        return None
    try:
        manifest = (shard.parent / MDS_MANIFEST).open()
        version = manifest.name, manifest.stamp
        by_name = _last_manifest.get(version)
        if by_name is None:
            entries = _manifest_entries(manifest)
            by_name = {
                file["basename"]: (entry, file) for entry in entries for file in _files(entry)
            }
            _last_manifest.clear()
            _last_manifest[version] = by_name
    except (ValueError, ShardError, SourceError, StaleShardError):
        return None  # a shard describes itself, so it needs none
    return by_name.get(shard.name)
