"""Opening indexes of formats 1 and 2. Nothing else in tdfs knows of them.

`open_catalog` rewrites such an index in today's format, which needs none of its shards. Formats 1
and 2 lack some things that only a shard can tell, so those shards are marked, and `with_scans`
completes them once they can be reached. Each step writes a new build and renames it into place, or
into the cache if the index cannot be replaced. A step that fails leaves the index as it was.
"""

import json
import os
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from indexer.database import scans
from indexer.database.catalog import Catalog
from indexer.database.connection import DamagedIndexError, Database, OlderIndexError, fork_gate
from indexer.database.entries import folder_of_shards
from indexer.database.key_join import TableWriter
from indexer.database.records import SEAL_MODULUS
from indexer.database.rows import ROW_BITS, ROW_MASK, Attached, ShardRow, extent_seal
from indexer.database.scans import Scanned
from indexer.database.workspace import Workspace
from indexer.database.writer import IndexWriter
from indexer.errors import (
    IndexFileError,
    RemoteError,
    ShardError,
    TdfsError,
    TdfsWarning,
    reason,
    stale,
)
from indexer.formats.detect import open_and_scan
from indexer.formats.offset_tables import Ring
from indexer.names import SIDE_FOLDER, split_in
from indexer.options import BuildOptions
from indexer.records import layout_id, seal
from indexer.storage import locations
from indexer.storage.cache import cache_folder
from indexer.storage.locations import Access
from indexer.storage.opening import open_whole
from indexer.storage.stream import thread_map
from indexer.units import counted

# The columns of `shard_files` that a shard's seal covered, in order.
_FORMAT_1_COLUMNS = (
    "name, location, format, samples, members, size, mtime_ns, version, fingerprint, "
    "inflated_size, base_mtime, has_sample_records, grid_layout, grid, oddities, error"
)
_FORMAT_2_COLUMNS = f"{_FORMAT_1_COLUMNS}, scanner, is_copy, value_kinds, split_parts, inside, ring"
# Format 2 kept a span for each of their values. Today they have readers, which need another scan.
_READ_BY_READERS = ("parquet", "arrow", "tfrecord")
_KEYED = ("tar", "zip")
_DUMP_KEYS = ("storage_metadata", "storage/storage_metadata")  # only a replay buffer has these
# Format 2 stored their names. Format 1 stored the words, as today's does.
_ODDITIES = {
    "NO_SAMPLES": "shards with no samples",
    "INFLATED_INTO_CACHE": (
        "shards that are inflated into the disk cache when read (see `tdfs cache`)"
    ),
    "HASHES_IN_DOUBT": (
        "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"
    ),
    "NO_END_MARK": "tars with no end mark, which may have been cut short",
    "ZERO_TAIL": (
        "tars that end in a long run of zeros, as an unfinished download does, "
        "and may have been cut short"
    ),
    "JOINED_TARS": "tars joined onto another with cat, read as well",
    "DATA_AFTER_END": "tars with other data after their end, ignored",
    "NO_END_OF_STREAM": "Arrow streams with no end mark, which may have been cut short",
    "DATA_AFTER_STREAM": "Arrow streams with other data after their end, ignored",
    "FILES_ELSEWHERE": "images or audio files that are not in their shard, and are given as paths",
    "BROKEN_HARD_LINKS": "hard links to a missing member, left out",
    "BROKEN_SYMLINKS": "symbolic links to no file of their shard, in no sample",
    "METADATA_FILES": "files under __MACOSX/ or __meta__/, in no sample",
    "DOT_FILES": "dot files, in no sample",
    "DOT_FOLDER_FILES": "files in dot folders, in no sample",
    "DOTLESS_FILES": "files with no dot in their name, in no sample",
    "UNMATCHED_FILES": "files that --key does not match, in no sample",
    "SCATTERED_SAMPLES": "samples whose members are not adjacent",
    "REPEATED_KEYS": "samples that repeat a key of their shard",
    "LOST_KEYS": "keys that tensordict saved without their dtype and shape",
}


def open_catalog(path: Path, folder: str | None = None) -> Catalog:
    """The build that is at a path now, whichever released format it has."""
    with suppress(OlderIndexError):
        return Catalog(path, folder=folder)

    def convert(copy: Path | None, workspace: Workspace) -> Catalog:
        with suppress(IndexFileError):  # another process may have done it meanwhile
            return Catalog(path, folder=folder, copy=copy)
        with closing(_OldIndex(path)) as old:
            if old.version > 2:
                return Catalog(path, folder=folder)
            with _next_build(workspace, old, "converted") as new:
                old.write_into(new, folder or folder_of_shards(old))
                if not copy and not folder:
                    old.keep()
        return Catalog(path, new.build_id, folder, copy)

    with closing(_OldIndex(path)) as original:
        return _where_possible(original, convert)


def with_scans(catalog: Catalog, location: Callable[[ShardRow], str], access: Access) -> Catalog:
    """The index with what its upgrade could only get from the shards, as far as they can be read.

    `location` says where a shard is now. Without its scan a shard keeps its keys and columns.
    """
    if not catalog.shards_where("awaits_scan"):
        return catalog
    path, folder = catalog.path, catalog.given_folder

    def complete(copy: Path | None, workspace: Workspace) -> Catalog:
        current = catalog
        with suppress(IndexFileError):  # another process may have done it meanwhile
            current = Catalog(path, folder=folder, copy=copy)
        found = _scan_again(current, location, access)
        if not found:
            return current
        with _next_build(workspace, current.database, sorted(found)) as new:
            _write_scans(new, current, found)
        return Catalog(path, new.build_id, folder, copy)

    return _where_possible(catalog.database, complete)


# Replacing the index


def _where_possible(index: Database, work: Callable[[Path | None, Workspace], Catalog]) -> Catalog:
    """With the lock of the index itself, or else with that of its copy in the cache."""
    path = index.path
    name = f"{seal([str(path.resolve()), index.build_id]):x}"
    cached = index.copy or cache_folder() / "indexes" / name / "upgraded.sqlite"
    # A link leads to a file that is not ours to change, as in a Hugging Face cache.
    is_replaceable = os.access(path, os.W_OK) and not path.is_symlink() and not cached.exists()
    for copy in [None, cached] if is_replaceable else [cached]:
        try:
            workspace = Workspace(copy or path)
            with workspace.locked():
                return work(copy, workspace)
        except (OSError, sqlite3.Error) as error:
            cause = reason(error)
    raise IndexFileError(
        f"an older tdfs wrote the index, and it cannot be upgraded there or in the cache ({cause})",
        index=path,
        remedy="Set TDFS_CACHE_DIR to a folder with room for it.",
    )


@contextmanager
def _next_build(workspace: Workspace, last: Database, change: object) -> Iterator[IndexWriter]:
    """Its id follows from the last one, so that machines which each upgrade a copy agree."""
    settings = dict(last.rows("SELECT name, value FROM settings"))
    with last.parsing("its options"):
        options = BuildOptions(**json.loads(settings["options"]))
    kept = {name: settings[name] for name in ["part"] if name in settings}
    draft, build_id = workspace.new_draft(), f"{seal([last.build_id, change]):016x}"
    try:
        with closing(IndexWriter(draft, options, build_id)) as new, fork_gate():
            yield new
            new.set(**kept, **({} if last.is_original() else {"home": None}))
            new.finish(is_intact=not isinstance(last, _OldIndex) or last.is_intact())
        workspace.publish(draft, build_id, last if workspace.index.exists() else None)
    finally:
        workspace.discard(draft)


# The first step


class _OldIndex(Database):
    oldest_format = 1

    @property
    def version(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def keep(self) -> None:
        """Under a name that no refresh removes, for whoever goes back to an older tdfs."""
        with suppress(OSError):  # the file system may have no hard links
            kept = self.path.parent / SIDE_FOLDER / f"{self.path.name}.format-{self.version}"
            kept.unlink(missing_ok=True)
            kept.hardlink_to(self.path)

    def is_intact(self) -> bool:
        """Damage stays as plain as it was, so that the next refresh mends it."""
        try:
            self.check_intact() if self.version == 2 else self.check_pages(deep=False)
        except DamagedIndexError:
            return False
        return True

    def write_into(self, new: IndexWriter, folder: str) -> None:
        """Shards and attached rows keep their ids, so no value can go to another sample."""
        shards = {shard: self._entry(shard, row, folder) for shard, row in self._shard_rows()}
        new.start()
        new.db.create_function("resealed", 7, _resealed)
        with new.reading(self):
            for shard, row in shards.items():
                new.add_entry(shard, row)
                (_copy_keys if row.has_reader else _copy_offsets)(new, shard, row)
                for (digests,) in self.rows("SELECT digests FROM hashes WHERE shard = ?", shard):
                    new.add_blobs(shard, {scans.HASHES: digests})
            new.rows("INSERT INTO main.parts SELECT * FROM donor.parts")
            new.rows("INSERT INTO main.column_values SELECT * FROM donor.column_values")
            for table in self._tables():
                writer = TableWriter(new, table.id)
                writer.create(table.columns)
                for name in (f"attached_{table.id}", f"matches_{table.id}"):
                    new.rows(f"INSERT INTO main.{name} SELECT * FROM donor.{name}")
                writer.index_values()
            if self.version == 2:
                new.rows("INSERT INTO main.attached_tables SELECT * FROM donor.attached_tables")

    def _tables(self) -> list[Attached]:
        rows = self.rows("SELECT description FROM attached_tables") if self.version == 2 else []
        with self.parsing("a table's description"):
            return [Attached.from_json(text) for (text,) in rows]

    def _shard_rows(self) -> list[tuple[int, dict[str, Any]]]:
        is_first = self.version == 1
        names, order = (_FORMAT_1_COLUMNS, "id") if is_first else (_FORMAT_2_COLUMNS, "position")
        query = f"SELECT id, seal, {names} FROM shard_files ORDER BY {order}"
        shards = []
        for shard, sealed, *values in self.rows(query):
            if _old_seal(values) != sealed:
                raise self.damaged(f"the entry of shard {shard} fails its checksum")
            shards.append((shard, dict(zip(names.split(", "), values, strict=True))))
        counts = [row["samples"] for _, row in shards] + [s for s, _ in shards if not is_first]
        stored = self.rows("SELECT value FROM settings WHERE name = 'counts_seal'")
        if stored != [(_old_seal(counts),)]:
            raise self.damaged("its sample counts fail their checksum")
        return shards

    def _entry(self, shard: int, values: dict[str, Any], folder: str) -> ShardRow:
        is_from_format_1 = values.pop("scanner", 1) == 1
        row = ShardRow(**values, declared_split=split_in(values["name"]))
        oddities = {_ODDITIES.get(name, name): n for name, n in json.loads(row.oddities).items()}
        row = row._replace(oddities=json.dumps(oddities), has_keys=int(row.format in _KEYED))
        if row.format in _READ_BY_READERS:
            keyed = "SELECT count(key) FROM records WHERE id = ?"
            ((has_keys,),) = self.rows(keyed, shard << ROW_BITS)
            row = row._replace(grid_layout=None, grid=None, has_sample_records=has_keys)
            return row._replace(has_keys=has_keys, has_reader=1, awaits_scan=1)
        if not is_from_format_1:
            return row
        # Dot folders then held samples, and paths had any depth. No replay buffer's ring was kept.
        dumps = "SELECT count(*) > 0 FROM records WHERE id BETWEEN ? AND ? AND key IN (?, ?)"
        is_dump = row.format == "tensordict" and self.rows(dumps, *_ids(shard), *_DUMP_KEYS)[0][0]
        version = _version_today(row.version, locations.join(folder, row.location))
        return row._replace(version=version, is_reproducible=0, awaits_scan=int(is_dump))


def _version_today(version: str, location: str) -> str:
    """A version that is empty makes the shard a copy, whose headers are checked as it is read."""
    if not locations.is_local(location):
        return "" if location.startswith(("gs://", "gcs://")) else version  # an etag, no generation
    if version.count(":") > 1:
        return version
    # It was a file's inode and change time, or a folder's change time, with no attributes.
    with suppress(TdfsError):
        today = open_whole(location, {}, Access()).stamp.version
        inode, changed, _ = today.split(":")
        if version in (f"{inode}:{changed}", changed):
            return today
    return f"{version}:unknown" if ":" in version else ""


def _copy_offsets(new: IndexWriter, shard: int, _row: ShardRow) -> None:
    records = "SELECT * FROM donor.records WHERE id BETWEEN ? AND ?"
    new.rows(f"INSERT INTO main.records {records}", *_ids(shard))
    new.rows("INSERT INTO main.layout_uses SELECT * FROM donor.layout_uses WHERE shard = ?", shard)
    extent = "start, size, method, offset, length, detail"
    extents = f"SELECT shard, {extent}, resealed({extent}, seal) FROM donor.extents WHERE shard = ?"
    new.rows(f"INSERT INTO main.extents {extents}", shard)


def _copy_keys(new: IndexWriter, shard: int, row: ShardRow) -> None:
    """Into records with no parts, whose spans are just their seal."""
    if row.has_keys:
        bare = layout_id(())
        sealed = f"((id & {ROW_MASK}) + {bare % SEAL_MODULUS}) % {SEAL_MODULUS}"
        new.rows(
            "INSERT INTO main.records (id, layout, spans, key, alias, folder, size) "
            f"SELECT id, {bare}, {sealed}, key, alias, folder, 0 FROM donor.records "
            "WHERE id BETWEEN ? AND ?",
            *_ids(shard),
        )
        new.rows("INSERT INTO main.layout_uses VALUES (?, ?, ?)", shard, bare, row.samples)


def _ids(shard: int) -> tuple[int, int]:
    return shard << ROW_BITS, shard << ROW_BITS | ROW_MASK


def _old_seal(values: Any) -> int:
    return zlib.crc32(json.dumps(values, default=bytes.hex).encode())


def _resealed(*extent: Any) -> int:
    """An extent that fails its old seal fails its new one."""
    return extent_seal(extent[:-1]) if _old_seal(extent[:-1]) == extent[-1] else 0


# The second step


def _scan_again(
    catalog: Catalog, location: Callable[[ShardRow], str], access: Access
) -> dict[int, Scanned]:
    """By the shard's number. It warns of those that cannot be read, or have changed."""
    waiting = catalog.shards_where("awaits_scan")
    failures: list[TdfsError] = []

    def scan(row: ShardRow) -> Scanned | None:
        if any(isinstance(failure, RemoteError) for failure in failures[-1:]):
            return None  # each would wait for the store in vain
        try:
            return _rescanned(row, location(row), catalog.options, access)
        except TdfsError as error:
            failures.append(error)
            return None

    is_remote = any(locations.is_url(location(row)) for row in waiting.values())
    results = thread_map(scan, list(waiting.values()), when=is_remote)
    found = {number: one for number, one in zip(waiting, results, strict=True) if one}
    if failures:
        warnings.warn(
            f"{catalog.path}: an older tdfs indexed {counted(len(waiting) - len(found), 'shard')} "
            f"that must be scanned again before anything but keys and columns is known of them, "
            f"and that failed. {failures[0]}",
            TdfsWarning,
            stacklevel=1,
        )
    return found


def _rescanned(row: ShardRow, location: str, options: BuildOptions, access: Access) -> Scanned:
    """Its entry keeps its stamp, and its samples their keys and columns."""
    origin = open_whole(location, row.part_stamps, access, row.stamp)
    changed = stale(location, "the shard has changed since it was indexed")
    if (origin.stamp.size, origin.stamp.fingerprint) != (row.size, row.fingerprint):
        raise changed
    row = row._replace(awaits_scan=0)
    if not row.has_reader:
        ring = json.dumps(Ring(1, 0))  # what format 1 took a dump to be if nothing said otherwise
        with suppress(ShardError):
            today = Scanned.of(row, open_and_scan(origin, access, options)[2], []).row
            ring = (today.samples == row.samples and today.ring) or ring
        return Scanned(row._replace(ring=ring))
    shard_format, stream, scan = open_and_scan(origin, access, options)
    origin.check()
    if (shard_format.name, scan.samples) != (row.format, row.samples):
        raise changed
    scanned = Scanned.of(row, scan, stream.extents)
    scanned.row = row._replace(scan=scanned.row.scan, inflated_size=stream.inflated_size)
    return scanned


def _write_scans(new: IndexWriter, last: Catalog, found: dict[int, Scanned]) -> None:
    new.start_as_copy(last.database)
    for number, row in enumerate(last.shards()):
        shard, scanned = last.id_of(number), found.get(number, Scanned(row))
        new.add_entry(shard, scanned.row)
        new.add_extents(shard, scanned.extents)
        new.add_blobs(shard, scanned.blobs)
