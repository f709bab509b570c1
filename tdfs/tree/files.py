"""Files: bytes of a shard as they are, or dressed for `numpy.load` and `cat`."""

from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from indexer.codecs.dtypes import ITEM_SIZES, npy_header, numpy_dtype, to_array
from indexer.errors import StaleShardError
from indexer.reading.shards import Shard
from indexer.storage.extents import INDIRECT
from tdfs.tree import preview
from tdfs.tree.nodes import FILE_MODE, File


class StoredFile(File):
    __slots__ = ("_offset", "_row", "_shard")  # a mount holds many

    def __init__(
        self, shard: Shard, row: int, offset: int, size: int, mtime: int, mode: int = FILE_MODE
    ) -> None:
        self.mode, self.size, self.mtime = mode, size, mtime
        self._shard, self._row, self._offset = shard, row, offset

    def open(self) -> None:
        try:
            self._check()
        except StaleShardError:
            self._shard.close()  # it may only have been touched, or have been restored
            self._check()

    def read(self, offset: int, size: int) -> bytes:
        return self._shard.stream_for((self._row,)).read(self._offset + offset, size)

    def _check(self) -> None:
        stream = self._shard.stream_for((self._row,))
        stream.origin.check()
        if self._offset >= INDIRECT:  # in a directory shard, only reading checks the file
            stream.read(self._offset, min(self.size, 1))


class _DerivedFile(File):
    def __init__(self, source: File, size: int) -> None:
        super().__init__(FILE_MODE, size, source.mtime)
        self._source = source

    def open(self) -> None:
        self._source.open()


class RenderedFile(_DerivedFile):
    """A short text made from another file."""

    def __init__(self, source: File, content: bytes) -> None:
        super().__init__(source, len(content))
        self._content = content

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]


class NpyFile(_DerivedFile):
    """Raw values, which start `skip` bytes into `source`, behind a `.npy` header."""

    def __init__(self, source: File, dtype: str, shape: tuple[int, ...], skip: int = 0) -> None:
        self._dtype, self._skip = dtype, skip
        self._shown: np.dtype[Any] = numpy_dtype(dtype)
        self._header = npy_header(self._shown, shape)
        super().__init__(source, len(self._header) + prod(shape) * self._shown.itemsize)

    def read(self, offset: int, size: int) -> bytes:
        head = self._header[offset : offset + size]
        start, size = max(0, offset - len(self._header)), size - len(head)
        shown, stored = self._shown.itemsize, ITEM_SIZES[self._dtype]
        first, last = start // shown, -(-(start + size) // shown)
        raw = self._source.read(self._skip + first * stored, (last - first) * stored)
        values = raw if shown == stored else to_array(raw, self._dtype).tobytes()
        return head + values[start % shown : start % shown + size]


class PreviewFile(_DerivedFile):
    def __init__(self, source: File, dtype: str, shape: tuple[int, ...]) -> None:
        super().__init__(source, preview.size(dtype, shape))
        self._dtype, self._shape = dtype, shape

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]

    @cached_property
    def _content(self) -> bytes:
        return preview.render(self._dtype, self._shape, self._source.read)


ADDED_FILES: dict[str, type[NpyFile | PreviewFile]] = {".npy": NpyFile, ".txt": PreviewFile}
