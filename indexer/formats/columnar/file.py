"""What Parquet and Arrow files have in common: groups of rows, which pyarrow decodes.

A group is a row group of Parquet, or a record batch of Arrow. The index keeps a few numbers for
each group and each field, and nothing for each row.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from indexer.errors import DamagedShardError, ShardError, TdfsError, reason, stale
from indexer.formats.base import Scan, check_row_count, json_array
from indexer.formats.columnar.leaves import Leaf
from indexer.formats.columnar.partitions import partitions_of
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Stream, StreamFile

# Numbers and offsets are taken to be this large when decoded, however few bytes store them.
DECODED_ITEM_BYTES = 8

_FILES_ELSEWHERE = "images or audio files that are not in their shard, and are given as paths"


class LeafSummary(NamedTuple):
    """What a file's metadata says of a leaf in all its groups."""

    present: int | None  # how many rows are not null, if that is certain
    decoded_bytes: int  # an estimate
    is_in_place: bool  # whether its values are read where they lie
    files_elsewhere: int  # at least so many have a path and no bytes


class ColumnarFile(ABC):
    """An open Parquet or Arrow file. Several threads may read from it at once."""

    label: str
    locates_by_group: bool  # whether finding a group's large values means reading them all
    held_bytes: int  # about how much memory it takes
    leaves: list[Leaf]

    def __init__(self, stream: ShardStream, scan: Scan | None = None) -> None:
        self.stream = stream
        self._oddities = Counter[str]()
        self._kept: dict[str, NDArray[Any]] = {}  # what it wants back when it is opened again

    @abstractmethod
    def summary(self) -> tuple[list[int], list[LeafSummary]]:
        """The rows of each group, and each leaf, from metadata alone."""

    @abstractmethod
    def read(
        self, leaves: Sequence[Leaf], in_place: Sequence[bool], group_rows: dict[int, int]
    ) -> Iterator[list[Any]]:
        """Some rows at a time, an array for each leaf in the form that `cached_arrays` has.

        `group_rows` has the numbers of the groups, and the rows that the index says each has.
        """

    def scan(self, *, locate: bool) -> Scan:
        """Its fields are the leaves, as in the array `leaves`, and then the partitions."""
        (group_rows, summaries), shard = self.summary(), self.stream.name
        if min(group_rows, default=0) < 0:
            raise DamagedShardError("a group has a negative number of rows", shard=shard)
        starts = list(accumulate(group_rows, initial=0))
        check_row_count(shard, rows := starts[-1])
        scan = Scan(rows, oddities=self._oddities)
        for leaf, (count, _, _, elsewhere) in zip(self.leaves, summaries, strict=True):
            # A dictionary may itself hold nulls, and older writers did not count those of its rows.
            is_counted = 0 <= (count or 0) <= rows and not pa.types.is_dictionary(leaf.type)
            scan.fields[leaf.field] = count if is_counted else None
            scan.classes |= {name: own for name, own in leaf.classes.items() if own}
            if elsewhere > 0:
                scan.oddities[_FILES_ELSEWHERE] += elsewhere
        if locate:
            self.keep_places([at for at, found in enumerate(summaries) if found.is_in_place])
        taken = {field.name[0] for field in scan.fields}
        partitions = {f: value for f, value in partitions_of(shard) if f.name[0] not in taken}
        scan.fields |= dict.fromkeys(partitions, rows)
        leaves = [(found.decoded_bytes // max(1, rows), found.is_in_place) for found in summaries]
        scan.arrays = {
            "starts": np.array(starts, np.int32),
            "leaves": np.array(leaves, np.int64),
            "partitions": json_array(list(partitions.values())),
            **self._kept,
        }
        return scan

    def keep_places(self, leaves: list[int]) -> None:  # noqa: B027
        """Finds the values of these leaves for the index, if that is work worth saving."""

    def decode_all(self) -> None:
        group_rows = dict(enumerate(self.summary()[0]))
        for _arrays in self.read(self.leaves, [False] * len(self.leaves), group_rows):
            pass

    @classmethod
    @contextmanager
    def named_errors(cls, stream: Stream) -> Iterator[None]:
        """For those of pyarrow, or of a parser that met nonsense."""
        try:
            yield
        except (TdfsError, MemoryError, Warning):
            raise
        except Exception as error:  # noqa: BLE001
            kind = ShardError if isinstance(error, NotImplementedError) else DamagedShardError
            cause = f"cannot be read as {cls.label}: {' '.join(reason(error).split())}"
            raise kind(cause, shard=stream.name) from None

    def not_as_indexed(self, what: str) -> TdfsError:
        return stale(self.stream.name, f"its {what} are no longer those that were indexed")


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
