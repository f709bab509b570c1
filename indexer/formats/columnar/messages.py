"""The metadata of Arrow's messages, which pyarrow gives only along with their bodies.

It is in FlatBuffers. The numbers of the tables' fields are from Arrow's Message.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from indexer.errors import damaged
from indexer.schema import Integers
from indexer.storage.stream import Stream

_CONTINUATION = b"\xff\xff\xff\xff"  # before a message's length, unless its writer is old
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3  # fields of a Message
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3  # types of header
_LENGTH, _NODES, _BUFFERS, _COMPRESSION, _VARIADIC_COUNTS = range(5)  # fields of a RecordBatch
_RECORD_BATCHES = 3  # a field of the Footer
_FILE_TAIL = struct.Struct("<i6s")


class _Table:
    """The table that the pointer at `pointer` leads to. Nonsense raises `struct.error` or such."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)
        layout = self._start - self._unpack("<i", self._start)
        count = self._unpack("<H", layout) // 2 - 2
        self._places = dict(enumerate(struct.unpack_from(f"<{count}H", data, layout + 4)))

    def has(self, field: int) -> bool:
        return bool(self._places.get(field))

    def number(self, field: int, form: str) -> int:
        return self._unpack(form, self._start + self._places[field]) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._start + self._places[field])

    def matrix(self, field: int, width: int) -> Integers:
        """A vector of structs, each as long as `width` integers of 64 bits."""
        if not self.has(field):
            return np.zeros((0, width), np.int64)
        start = self._follow(self._start + self._places[field])
        count = width * self._unpack("<I", start)
        return np.frombuffer(self._data, "<i8", count, start + 4).reshape(-1, width)

    def _follow(self, pointer: int) -> int:
        return pointer + self._unpack("<I", pointer)

    def _unpack(self, form: str, offset: int) -> int:
        return int(struct.unpack_from(form, self._data, offset)[0])


class RecordBatch(NamedTuple):
    """Where the arrays of some rows lie."""

    rows: int
    body: int
    end: int
    nodes: Integers  # the length of each array, and how many nulls it has
    buffers: Integers  # the offset of each in the shard, and its size
    extra_buffers: Integers  # of each array of views
    is_compressed: bool


class Message(NamedTuple):
    """A schema, a dictionary, a record batch, or the mark that ends a stream."""

    offset: int
    body: int
    end: int
    metadata: _Table | None

    @property
    def is_end_of_stream(self) -> bool:
        return self.metadata is None

    @property
    def is_record_batch(self) -> bool:
        return bool(self.metadata and self.metadata.number(_HEADER_TYPE, "<B") == _RECORD_BATCH)

    def as_record_batch(self) -> RecordBatch:
        if not (self.metadata and self.is_record_batch):
            raise ValueError(f"there is no record batch at {self.offset}")
        header = self.metadata.table(_HEADER)
        buffers = header.matrix(_BUFFERS, 2)
        if ((buffers < 0) | (buffers > self.end - self.body - buffers[:, ::-1])).any():
            raise ValueError(f"the record batch at {self.offset} has buffers outside it")
        return RecordBatch(
            header.number(_LENGTH, "<q"),
            self.body,
            self.end,
            header.matrix(_NODES, 2),
            buffers + np.array([self.body, 0]),
            header.matrix(_VARIADIC_COUNTS, 1)[:, 0],
            header.has(_COMPRESSION),
        )


def read(stream: Stream, offset: int) -> Message:
    head = stream.read_within(offset, min(8, max(4, stream.size - offset)), "a message")
    start = offset + (8 if head.startswith(_CONTINUATION) else 4)
    length = int.from_bytes(head[: start - offset][-4:], "little")
    if not length:
        return Message(offset, start, start, None)
    metadata = _Table(stream.read_within(start, length, "a message"))
    expected = (_DICTIONARY, _RECORD_BATCH) if offset else (_SCHEMA,)
    if metadata.number(_HEADER_TYPE, "<B") not in expected:
        raise damaged(stream.name, offset, "a message is of no type that belongs here")
    body = start + length
    end = body + metadata.number(_BODY_LENGTH, "<q")
    if not body <= end <= stream.size:
        raise damaged(
            stream.name, offset, f"truncated: a message runs past the end ({stream.size})"
        )
    return Message(offset, body, end, metadata)


def read_all(stream: Stream, offsets: list[int]) -> Iterator[Message]:
    inside = [offset for offset in offsets if 0 <= offset < stream.size]
    stream.prefetch(inside, [1] * len(inside))
    return (read(stream, offset) for offset in offsets)


def offsets_in_footer(stream: Stream) -> list[int]:
    """Of a file's record batches."""
    end = stream.size - _FILE_TAIL.size
    length, _mark = _FILE_TAIL.unpack(stream.read_within(end, _FILE_TAIL.size, "the footer"))
    footer = _Table(stream.read_within(end - length, length, "the footer"))
    offsets: list[int] = footer.matrix(_RECORD_BATCHES, 3)[:, 0].tolist()
    return offsets
