"""Files: bytes of a shard as they are, or as a codec shows them."""

from indexer.codecs import Content
from indexer.errors import StaleShardError
from indexer.reading.shards import Shard
from indexer.storage.extents import INDIRECT
from tdfs.tree.nodes import FILE_MODE, File


class StoredFile(File):
    """A span of a shard."""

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


class DerivedFile(File):
    """What a codec makes of a stored file, such as a tensor behind a `.npy` header."""

    __slots__ = ("_content", "_source")

    def __init__(self, source: File, content: Content) -> None:
        super().__init__(FILE_MODE, content.size, source.mtime)
        self._source, self._content = source, content

    def open(self) -> None:
        self._source.open()

    def read(self, offset: int, size: int) -> bytes:
        return self._content.read(offset, size)
