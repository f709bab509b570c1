"""Reading the image: its metadata from the cache, and its files' bytes from the tree."""

import hashlib
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from itertools import groupby
from operator import add, itemgetter

from indexer import Cache, HeldFile
from indexer.errors import MountError, reason
from indexer.names import IMAGE_NAME
from indexer.units import format_size
from tdfs.mounting.files import Files, as_file, blocks_in, read_exactly
from tdfs.mounting.kernel import metadata
from tdfs.mounting.kernel.erofs import BLOCK
from tdfs.mounting.kernel.linux import PACKED_NAME, reports_short_reads
from tdfs.mounting.kernel.metadata import CONTENTS, ROWS_IN_GROUP, TABLE_ROW, Contents, Plan, Table
from tdfs.mounting.nodes import FILE_MODE, File, FixedDirectory
from tdfs.mounting.protocol import MOST_PAGES
from tdfs.mounting.tree import Tree

_LARGEST_PACKED = 256 << 10  # beyond that, one more copy costs more than reading ahead saves
_WORD = array("I").itemsize


def image_files(tree: Tree, *, is_private: bool) -> Files:
    """A folder with a file for each of EROFS's two devices, which `metadata` describes.

    Older kernels fill in zeros, and report no error, when a read of a device ends early. It does
    so if it is answered in parts and a later one fails. There, no read may have parts.
    """
    largest_packed = _LARGEST_PACKED if reports_short_reads() else metadata.PAGE  # each is a part
    kept = _KeptMetadata(tree, Plan((os.getuid(), os.getgid()), is_private, largest_packed))
    contents, folder = kept.contents, FixedDirectory(0)
    folder.add([IMAGE_NAME], _Device(tree, kept, contents.main, contents.files_offset, False))
    folder.add([PACKED_NAME], _Device(tree, kept, contents.packed, 0, True))
    return Files(folder)


class _KeptMetadata:
    """Written once for a build. Each part is checked as it is read, and rewritten if damaged."""

    def __init__(self, tree: Tree, plan: Plan) -> None:
        self._key, self._lock = _cache_key(tree, plan), threading.Lock()
        self._write = partial(metadata.write_metadata, tree, plan)
        self._file = self._hold()
        self.contents = Contents.unpack(self.read(self._file.size - CONTENTS.size, CONTENTS.size))

    def read(self, offset: int, size: int) -> bytes:
        file = self._file
        try:
            return file.read_many((offset,), (size,))[0]
        except OSError:
            with self._lock:
                if self._file is file:
                    self._file = self._hold()
        return self._file.read_many((offset,), (size,))[0]

    def _hold(self) -> HeldFile:
        try:
            return Cache().hold(self._key, self._write)
        except OSError as error:
            cause = f"cannot keep the image in the cache or in TMPDIR: {reason(error)}"
            raise MountError(cause) from None


def _cache_key(tree: Tree, plan: Plan) -> str:
    """All that the metadata follows from."""
    chosen = "all" if tree.chosen is None else hashlib.sha256(tree.chosen.words.data).hexdigest()
    shown = tree.snapshot.build_id, tree.snapshot.is_remote, tree.view, chosen
    return f"erofs {version('tdfs')} {metadata.VERSION} {metadata.PAGE} {shown} {plan}"


class _Device(File):
    """The first `start` bytes of the metadata, and then the files of one table."""

    def __init__(
        self, tree: Tree, kept: _KeptMetadata, table: Table, start: int, is_cached: bool
    ) -> None:
        super().__init__(FILE_MODE, start + table.blocks * BLOCK, 0)
        self._kept, self._table, self._start, self.is_cached = kept, table, start, is_cached
        self._members, self._by_path = tree.snapshot.members, Files(tree.top)
        self._refuses_parts = not (is_cached or reports_short_reads())
        rows_end, groups = (
            table.offset + table.rows * TABLE_ROW.size,
            -(-table.rows // ROWS_IN_GROUP),
        )
        self._group_starts = array("I", kept.read(rows_end, groups * _WORD))

    def read(self, offset: int, size: int) -> bytes:
        """All of the range, or an error. Between files there are zeros."""
        if size >= MOST_PAGES * metadata.PAGE and self._refuses_parts:
            cause = f"this kernel cannot safely be given {format_size(size)} or more in one read"
            raise MountError(cause, remedy="Use neither MADV_HUGEPAGE nor a larger read-ahead.")
        head = b""
        if offset < self._start:
            head = self._kept.read(offset, min(size, self._start - offset))
            if len(head) == size:
                return head
        return head + self._files(offset + len(head) - self._start, size - len(head))

    def _files(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        view = memoryview(data)  # which, unlike `data`, refuses a piece of the wrong size
        for shard, overlaps in groupby(self._overlaps(offset, offset + size), itemgetter(0)):
            _, rows, places, skips, sizes, targets = zip(*overlaps, strict=True)
            if shard >= 0:
                offsets = list(map(add, places, skips))
                pieces = self._members.read_many(shard, rows, offsets, sizes)
            else:
                pieces = list(map(partial(self._generated, shard), rows, places, skips, sizes))
            for target, length, piece in zip(targets, sizes, pieces, strict=True):
                view[target : target + length] = piece
        return data

    def _overlaps(self, start: int, end: int) -> Iterator[tuple[int, ...]]:
        """Each file's place, then the offset and size of its part, and where in the range it is."""
        for block, shard, row, offset, size in self._rows(start // BLOCK, blocks_in(end)):
            low, high = max(block * BLOCK, start), min(block * BLOCK + size, end)
            if low < high:
                yield shard, row, offset, low - block * BLOCK, high - low, low - start

    def _rows(self, first_block: int, end_block: int) -> Iterator[tuple[int, ...]]:
        first = max(bisect_right(self._group_starts, first_block) - 1, 0) * ROWS_IN_GROUP
        end = min(bisect_left(self._group_starts, end_block) * ROWS_IN_GROUP, self._table.rows)
        width = TABLE_ROW.size
        rows = self._kept.read(self._table.offset + first * width, (end - first) * width)
        blocks = memoryview(rows).cast("I")[:: width // _WORD]
        first, end = max(bisect_right(blocks, first_block) - 1, 0), bisect_left(blocks, end_block)
        return TABLE_ROW.iter_unpack(rows[first * width : end * width])

    def _generated(self, kind: int, length: int, text_offset: int, offset: int, size: int) -> bytes:
        text = self._kept.read(self._kept.contents.texts_offset + text_offset, length)
        if kind == metadata.LINK:
            return text[offset : offset + size]
        file = as_file(self._by_path[text])
        file.open()
        return read_exactly(file, text, offset, size)
