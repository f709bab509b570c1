"""TensorDict shards: memmap directories, and `.tdz` files, which are zips of them."""

import json
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from indexer.decoders.registry import register_decoder
from indexer.errors import ShardError, SourceError
from indexer.formats.archive import Listing, Unpacked
from indexer.formats.base import ScanStream, read_side_file
from indexer.formats.grouping import add_files
from indexer.formats.offset_tables import Grid, OffsetScan, Records
from indexer.formats.tensordict import replay
from indexer.formats.tensordict.decoders import DECODERS, LEAF_SUFFIX, META
from indexer.formats.tensordict.meta import MetaReader, is_tensordict_meta
from indexer.formats.tensordict.saved import Cell, Cells
from indexer.formats.zip import Zip, ZipArchive, ZipEntry, read_directory
from indexer.names import NEW_EPISODE, NEW_EPISODE_NOTE, to_bytes
from indexer.options import BuildOptions
from indexer.records import Part
from indexer.schema import Field
from indexer.storage.extents import FILE
from indexer.storage.listing import SourcePath
from indexer.storage.local import LocalFolder

_LARGEST_SNIFFED_META = 16 << 20

for _decoder in DECODERS:
    register_decoder(_decoder)


class TensorDictFormat(Zip):
    """A sample is one element of the first batch dimension."""

    name = "tensordict"
    label = "TensorDict"
    suffixes = (".tdz",)
    has_keys = False
    samples_have_headers = False

    def claim(self, folder: SourcePath, options: BuildOptions) -> list[SourcePath] | None:
        return [folder] if self._is_shard(folder) else None

    def why_unfinished(self, location: str) -> str | None:
        """A nested key's folder looks like a shard until the `meta.json` above it is copied."""
        above = Path(location).parent
        is_nested = Path(location).is_dir() and any(above.glob(f"*{LEAF_SUFFIX}"))
        if is_nested and not (above / META).exists():
            return f"the TensorDict around it has no {META} yet"
        return None

    def _is_shard(self, folder: SourcePath) -> bool:
        if not (folder / META).exists():
            return not folder.is_remote and replay.is_storage_without_meta(folder)
        try:
            meta = json.loads(read_side_file((folder / META).open(), _LARGEST_SNIFFED_META))
            is_shard = is_tensordict_meta(meta)
        except (ShardError, ValueError, RecursionError):
            is_shard = any(
                child.name.endswith(LEAF_SUFFIX) or (child / META).exists()
                for child in folder.children()
            )
        if is_shard and folder.is_remote:
            raise SourceError(
                "a memmap directory is read only from a local file system; save it as a .tdz",
                shard=folder.location,
            )
        return is_shard

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan | None:
        is_promised = stream.name.endswith(self.suffixes)
        is_marked = False
        if isinstance(stream.origin, LocalFolder):
            replay.refuse_unread_folder(stream)
            unpacked = Unpacked(_list_folder(stream, stream.origin))
            reader, top = MetaReader(stream, unpacked, lambda _: True), ""
        else:
            directory = read_directory(stream)
            if META.encode() not in directory.data and not is_promised:
                return None
            is_marked = directory.data.endswith(NEW_EPISODE.encode())  # the last member's comment
            archive = ZipArchive(stream, directory)
            unpacked = Unpacked(archive.listing)
            reader, top = MetaReader(stream, unpacked, archive.passes_crc), _top_folder(unpacked)
            has_leaves = any(path.endswith(LEAF_SUFFIX) for path in unpacked.paths)
            if not _describes_tensordict(reader, top) and not (is_promised and has_leaves):
                return None
            replay.refuse_whole_dump(reader, top)
        if reader.has(top + replay.METADATA):
            root, rows, ring = replay.read_storage(reader, top, stream)
            contents = _contents(list(root.by_row(())), rows)
            contents.ring = ring
        else:
            root, rows = reader.read_root(top), None
            cells = root.by_row(()) if root.batch else root.whole(())
            contents = _contents(list(cells), root.batch[0] if root.batch else 1)
        if is_marked:
            contents.oddities[NEW_EPISODE_NOTE] += 1
        shown = root.leaf_files(rows)
        add_files(contents, unpacked, options.split, dict(shown))
        return contents

    def checksum_failures(self, stream: ScanStream) -> Iterator[str]:
        if not isinstance(stream.origin, LocalFolder):
            yield from super().checksum_failures(stream)

    def may_have_stale_crc(self, entry: ZipEntry) -> bool:
        """`memmap_like` writes zeros, and their CRC stays when the values are filled in."""
        checksum, zeros = 0, bytes(1 << 20)
        for start in range(0, entry.size, len(zeros)):
            checksum = zlib.crc32(zeros[: entry.size - start], checksum)
        return entry.name.endswith(LEAF_SUFFIX) and checksum == entry.crc


def _list_folder(stream: ScanStream, folder: LocalFolder) -> Listing:
    listing = Listing()
    for path, status in folder.files():
        offset = stream.add_extent(status.st_size, FILE, 0, 0, to_bytes(path))
        mode = stat.S_IFREG | status.st_mode & 0o777
        listing.add(path, offset, status.st_size, mode, int(status.st_mtime))
    return listing


def _top_folder(unpacked: Unpacked) -> str:
    """The folder that `zip -r` put everything in, if it did."""
    tops = {path.partition("/")[0] for path in unpacked.visible} - {"__MACOSX"}
    return f"{tops.pop()}/" if len(tops) == 1 and META not in tops else ""


def _describes_tensordict(reader: MetaReader, top: str) -> bool:
    try:
        return is_tensordict_meta(reader.read_json(top + META)[0])
    except ShardError:
        return False


def _contents(columns: list[Cells], samples: int) -> OffsetScan:
    contents = OffsetScan(samples)
    if regular := [column for column in columns if isinstance(column, Cell)]:
        fields, starts, sizes, strides = map(list, zip(*regular, strict=True))
        layout = contents.add_layout(tuple(map(Part, fields)))
        contents.grid = Grid(layout, starts, strides, sizes)
        contents.samples_by_layout[layout] = samples
    varying = [column for column in columns if not isinstance(column, Cell)]
    if varying and samples:
        _add_rows(contents, [[c for column in varying for c in column[r]] for r in range(samples)])
    return contents


def _add_rows(contents: OffsetScan, rows: list[list[Cell]]) -> None:
    known: dict[tuple[Field, ...], int] = {}
    layouts = []
    for cells in rows:
        fields = tuple(cell.field for cell in cells)
        if fields not in known:
            known[fields] = contents.add_layout(tuple(map(Part, fields)))
        layouts.append(known[fields])
    counts = np.array([len(cells) for cells in rows])
    spans = np.array([(cell.offset, cell.size) for cells in rows for cell in cells])
    contents.add_records(Records(0, np.array(layouts), counts, spans))
