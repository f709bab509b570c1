"""Where the values lie in a `tf.Example` or `SequenceExample`, which protobuf cannot tell.

    Example          1: Features
    SequenceExample  1: Features, 2: FeatureLists
    Features         1: entries of {1: name, 2: Feature}
    FeatureLists     1: entries of {1: name, 2: {1: a Feature for each step}}
    Feature          one of 1: bytes, 2: floats, 3: integers, each of them {1: values}

Protobuf passes over fields that it does not know, so nearly any message would pass for an Example.
Here those raise `NotAnExampleError`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Span: TypeAlias = tuple[int, int]  # a start and an end

BYTES, FLOATS, INTEGERS = "bytes", "float32", "int64"

# A tag is a field's number, and then three bits that say how it is stored.
_FIRST, _SECOND, _ONE_INTEGER, _ONE_FLOAT = 0x0A, 0x12, 0x08, 0x0D
_TAGS = {BYTES: 0x0A, FLOATS: 0x12, INTEGERS: 0x1A}
_DTYPES = {tag: dtype for dtype, tag in _TAGS.items()}
_UNPACKED = {BYTES: _FIRST, FLOATS: _ONE_FLOAT, INTEGERS: _ONE_INTEGER}
_CONTINUING = bytes(range(0x80, 0x100))
_ENDLESS_VARINT = re.compile(rb"[\x80-\xff]{10}")


class NotAnExampleError(ValueError):
    """The bytes are damaged, or some other message."""

    def __init__(self) -> None:
        super().__init__("it is not part of a tf.Example")


class Feature(NamedTuple):
    """A list of values. A piece is one string of bytes, or any number of numbers."""

    dtype: str | None  # None if it does not even say what it is a list of
    pieces: list[Span]
    length: int


def entries(record: bytes) -> Iterator[tuple[bool, int, int, int]]:
    """For each: whether it is a feature list, and the offsets of its tag, its start and its end."""
    for tag, *span in _fields(record, 0, len(record)):
        if tag not in (_FIRST, _SECOND):
            raise NotAnExampleError
        before = span[0]
        for start, end in _repeated(record, *span):
            yield tag == _SECOND, before, start, end
            before = end


def feature_in(entry: bytes) -> tuple[str, Feature]:
    name, messages = _name_and_messages(entry)
    return name, _feature(entry, messages)


def steps_in(entry: bytes) -> tuple[str, list[Feature]]:
    name, messages = _name_and_messages(entry)
    return name, [_feature(entry, [step]) for span in messages for step in _repeated(entry, *span)]


def usual_header(name: str, dtype: str, size: int) -> bytes:
    """What TensorFlow writes of an entry before values that are one piece of `size` bytes."""
    header = b""
    for tag in (_FIRST, _TAGS[dtype], _SECOND):
        header = _prefix(tag, len(header) + size) + header
    key = name.encode()
    return _prefix(_FIRST, len(key)) + key + header


def entry_bounds(head: bytes) -> Span:
    """Of the entry whose tag `head` starts with."""
    tag, at = _varint(head, 0)
    size, start = _varint(head, at)
    if tag != _FIRST:
        raise NotAnExampleError
    return start, start + size


def count_varints(packed: bytes) -> int:
    if packed and (packed[-1] >= 0x80 or _ENDLESS_VARINT.search(packed)):
        raise NotAnExampleError
    return len(packed.translate(None, _CONTINUING))


def _name_and_messages(entry: bytes) -> tuple[str, list[Span]]:
    """The last name counts, and a value that is given twice is merged."""
    name, messages = b"", []
    for tag, start, end in _fields(entry, 0, len(entry)):
        if tag == _FIRST:
            name = entry[start:end]
        elif tag == _SECOND:
            messages.append((start, end))
        else:
            raise NotAnExampleError
    try:
        return name.decode(), messages
    except UnicodeDecodeError:
        raise NotAnExampleError from None


def _feature(data: bytes, messages: list[Span]) -> Feature:
    """Lists of one type are joined, and one of another type replaces them."""
    dtype, length = None, 0
    pieces: list[Span] = []
    for message in messages:
        for tag, first, last in _fields(data, *message):
            if tag not in _DTYPES:
                raise NotAnExampleError
            if dtype != _DTYPES[tag]:
                dtype, pieces, length = _DTYPES[tag], [], 0
            assert dtype
            for inner, start, end in _fields(data, first, last):
                if inner not in (_FIRST, _UNPACKED[dtype]):
                    raise NotAnExampleError
                pieces.append((start, end))
                length += _count(dtype, data, start, end)
    return Feature(dtype, pieces, length)


def _count(dtype: str, data: bytes, start: int, end: int) -> int:
    if dtype == BYTES:
        return 1
    if dtype == INTEGERS:
        return count_varints(data[start:end])
    if (end - start) % 4:
        raise NotAnExampleError
    return (end - start) // 4


def _repeated(data: bytes, start: int, end: int) -> Iterator[Span]:
    """The values of a message that has only a first field."""
    for tag, first, last in _fields(data, start, end):
        if tag != _FIRST:
            raise NotAnExampleError
        yield first, last


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The tag of each field of a message, with the start and end of its value."""
    while at < end:
        tag, start = _varint(data, at)
        if tag == _ONE_FLOAT:
            at = start + 4
        elif tag == _ONE_INTEGER:
            at = _varint(data, start)[1]
        else:  # callers refuse any other tag that no length follows
            size, start = _varint(data, start)
            at = start + size
        if at > end:
            raise NotAnExampleError
        yield tag, start, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value and its end."""
    if at < len(data) and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise NotAnExampleError


def _prefix(tag: int, size: int) -> bytes:
    prefix = bytearray([tag])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)
