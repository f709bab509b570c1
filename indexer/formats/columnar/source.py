"""What Parquet and Arrow files have in common: groups of rows, which pyarrow decodes.

A group is a row group of Parquet, or a record batch of Arrow.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from indexer.errors import DamagedShardError, ShardError, TdfsError, reason, stale
from indexer.formats.columnar.leaves import Leaf, leaves_of
from indexer.schema import Integers
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream, StreamFile

# Numbers and offsets are taken to be this large when decoded, however few bytes store them.
DECODED_ITEM_BYTES = 8


class LeafSummary(NamedTuple):
    """What a file says of a leaf in all its groups."""

    count: int | None  # of the rows that are not null, if that is certain
    decoded_bytes: int  # an estimate
    is_in_place: bool  # whether its values are read where they lie


class Summary(NamedTuple):
    """What a file says of itself."""

    group_rows: list[int]
    leaves: list[LeafSummary]
    files_elsewhere: int  # at least so many have a path and no bytes
    oddities: Counter[str]
    arrays: dict[str, Integers]  # that it wants back when it is opened again


class Source(ABC):
    """An open Parquet or Arrow file. Several threads may read from it at once."""

    locates_by_group: bool  # whether finding a group's large values means reading them all
    held_bytes: int  # about how much memory it takes

    def __init__(self, stream: ShardStream, schema: Any) -> None:
        self.stream, self.leaves = stream, leaves_of(schema)

    @abstractmethod
    def summary(self) -> Summary:
        """From metadata alone."""

    @abstractmethod
    def read(
        self, leaves: Sequence[Leaf], in_place: Sequence[bool], group_rows: dict[int, int]
    ) -> Iterator[list[Any]]:
        """Some rows at a time, an array for each leaf in the form that `arrays.py` describes.

        `group_rows` has the numbers of the groups, and the rows that the index says each has.
        """

    def decode_all(self) -> None:
        group_rows = dict(enumerate(self.summary().group_rows))
        for _arrays in self.read(self.leaves, [False] * len(self.leaves), group_rows):
            pass


class ShardFile(StreamFile):
    """A stream as pyarrow wants it. As a context, it raises the stream's error for pyarrow's."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._failure: TdfsError | None = None

    def __exit__(self, *_: object) -> None:
        if self._failure:
            raise self._failure from None

    def read(self, size: int | None = -1) -> Any:
        left = max(0, self._stream.size - self._position) if self._position >= 0 else 0
        size = left if size is None or size < 0 else min(size, left)
        try:
            data = self._read(self._position, size) if size else b""
        except TdfsError as error:
            self._failure = error
            raise
        self._position += size
        return data

    def _read(self, offset: int, size: int) -> Any:
        return self._stream.read(offset, size)


@contextmanager
def named_errors(stream: Stream, label: str) -> Iterator[None]:
    """Makes any error of pyarrow, or of a parser that met nonsense, name the shard."""
    try:
        yield
    except (TdfsError, Warning):
        raise
    except Exception as error:  # noqa: BLE001
        is_sound = isinstance(error, pa.ArrowNotImplementedError | MemoryError)
        cause = f"cannot be read as {label}: {' '.join(reason(error).split())}"
        raise (ShardError if is_sound else DamagedShardError)(cause, shard=stream.name) from None


def not_as_indexed(stream: Stream, what: str) -> TdfsError:
    return stale(stream.name, f"its {what} are no longer those that were indexed")
