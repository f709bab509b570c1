"""What Parquet and Arrow have in common: groups of rows, read by pyarrow from a shard's stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from indexer.errors import DamagedShardError, ShardError, TdfsError, reason
from indexer.formats.columnar.flatten import Cells
from indexer.formats.columnar.leaves import Leaf
from indexer.oddities import Oddity
from indexer.schema import Integers
from indexer.storage.snappy import Segment
from indexer.storage.stream import Stream, StreamFile


class InPlace(NamedTuple):
    """Where the cells of one leaf of a group lie, so that they need no decoding."""

    offsets: Integers  # of each row, in the shard or else in what `segments` give
    header: int = 0  # bytes before each cell that hold its length
    segments: Sequence[Segment] = ()


class RowGroup(ABC):
    """A Parquet row group, or an Arrow record batch."""

    rows: int
    offset: int = 0  # where to go on reading a stream to get this group next, if that will do

    @abstractmethod
    def arrays(self, leaf: Leaf) -> Iterable[Any]:
        """The leaf's values, in one Arrow array or several."""

    @abstractmethod
    def locate(self, leaf: Leaf, cells: list[Cells]) -> InPlace | None:
        """For the cells of the arrays that were asked for last."""


class RowSource(ABC):
    """An open Parquet or Arrow file."""

    schema: Any

    @abstractmethod
    def groups(self) -> Iterator[RowGroup]: ...

    @abstractmethod
    def arrays(self, leaf: Leaf, groups: range, offset: int) -> Iterator[Any]:
        """One leaf of some groups, the first of which has this `offset`."""

    def oddities(self) -> list[Oddity]:
        """Known once all the groups have been read."""
        return []


class LentFile(StreamFile):
    """A stream as pyarrow wants it. As a context, it makes pyarrow's errors name the shard.

    It keeps what pyarrow has read since `forget`, so that values can be found there.
    """

    def __init__(self, stream: Stream, label: str, *, is_scan: bool) -> None:
        super().__init__(stream)
        self.stream, self._label, self._is_scan = stream, label, is_scan
        self._kept: list[tuple[int, bytes | bytearray]] = []
        self._failure: TdfsError | None = None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.forget()
        if not isinstance(error, Exception) or isinstance(error, TdfsError):
            return
        if self._failure:  # which pyarrow has wrapped in an error of its own
            raise self._failure from None
        is_sound = isinstance(error, pa.ArrowNotImplementedError | MemoryError)
        cause = f"cannot be read as {self._label}: {' '.join(reason(error).split())}"
        raise (ShardError if is_sound else DamagedShardError)(cause, shard=self.stream.name)

    def read(self, size: int | None = -1) -> Any:
        left = max(0, self.stream.size - self._position) if self._position >= 0 else 0
        size = left if size is None or size < 0 else min(size, left)
        try:
            data = self._read(self._position, size)
        except TdfsError as error:
            self._failure = error
            raise
        self._position += size
        return data

    def forget(self) -> None:
        self._kept.clear()

    def kept(self, offset: int, size: int) -> memoryview | None:
        """These bytes of the shard, if pyarrow has read them in one piece."""
        for start, data in self._kept:
            if start <= offset and offset + size <= start + len(data):
                return memoryview(data)[offset - start : offset - start + size]
        return None

    def offset_of(self, values: np.ndarray[Any, Any]) -> int | None:
        """Where these bytes are in the shard, if pyarrow gave them without copying them."""
        for start, data in self._kept:
            distance = values.ctypes.data - np.frombuffer(data, np.uint8).ctypes.data
            if 0 <= distance <= len(data) - values.nbytes:
                return start + distance
        return None

    def _read(self, offset: int, size: int) -> bytes | bytearray:
        if not size:
            return b""
        if not self._is_scan:
            return self.stream.read(offset, size)
        data = bytearray(size)
        del data[self.stream.quick_reader()(memoryview(data), offset) :]
        self._kept.append((offset, data))
        return data
