"""A second copy of each column, as arrays of a few thousand values.

SQLite gives a column at about 4 µs a value, which is most of a minute before a loader can bucket
ten million samples. Numbers, and text with few distinct values, are therefore also stored packed.
"""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.schema import Integers

_MOST_TEXTS = 256
_LONGEST_TEXT = 200


class Tag(IntEnum):
    """What the 64 bits of a value are."""

    NULL = 0
    INTEGER = 1
    FLOAT = 2
    TEXT = 3  # a place in a list of texts


_TAGS = {type(None): Tag.NULL, int: Tag.INTEGER, bool: Tag.INTEGER, float: Tag.FLOAT, str: Tag.TEXT}


class Packed(NamedTuple):
    """Some values of a column."""

    tags: NDArray[np.uint8]
    bits: Integers
    texts: list[str]

    def at(self, positions: NDArray[Any]) -> "Packed":
        return Packed(self.tags[positions], self.bits[positions], self.texts)


def pack(values: Sequence[Any]) -> bytes | None:
    """None if they are not worth it, as captions are not."""
    kinds = set(map(type, values))
    texts = list({value for value in values if type(value) is str}) if str in kinds else []
    is_wordy = len(texts) > _MOST_TEXTS or max(map(len, texts), default=0) > _LONGEST_TEXT
    if is_wordy or not kinds <= _TAGS.keys():
        return None
    if kinds == {int}:
        return pack_integers(np.array(values, np.int64))
    if kinds == {float}:
        floats = np.array(values)
        tags, bits = np.full(len(values), Tag.FLOAT, np.uint8), floats.view(np.int64)
    else:
        texts.sort()
        places, objects = {text: at for at, text in enumerate(texts)}, np.array(values, object)
        tags = np.fromiter(map(_TAGS.__getitem__, map(type, values)), np.uint8, len(values))
        bits = np.zeros(len(values), np.int64)
        bits[tags == Tag.INTEGER] = objects[tags == Tag.INTEGER]
        bits[tags == Tag.TEXT] = list(map(places.__getitem__, objects[tags == Tag.TEXT]))
        floats = bits.view(np.float64)
        floats[tags == Tag.FLOAT] = objects[tags == Tag.FLOAT]
    tags[(tags == Tag.FLOAT) & np.isnan(floats)] = Tag.NULL  # as SQLite stores it
    return _encoded(Packed(tags, bits, texts))


def pack_integers(numbers: Integers) -> bytes:
    return _encoded(Packed(np.full(len(numbers), Tag.INTEGER, np.uint8), numbers, []))


def unpack(data: bytes) -> Packed:
    end = data.index(b"\n")
    (count, width, tag, texts), body = json.loads(data[:end]), memoryview(data)[end + 1 :]
    bits = np.frombuffer(body, f"<i{width}", count).astype(np.int64)
    if tag is None:
        return Packed(np.frombuffer(body, np.uint8, count, count * width), bits, texts)
    return Packed(np.full(count, tag, np.uint8), bits, texts)


def _encoded(packed: Packed) -> bytes:
    """A line of JSON, the bits in as few bytes as they need, and the tags if they differ."""
    tags, bits, texts = packed
    largest = max(int(bits.max(initial=0)), ~int(bits.min(initial=0)))
    width = next(width for width in (1, 2, 4, 8) if largest < 1 << 8 * width - 1)
    tag = int(tags[0]) if len(tags) and (tags == tags[0]).all() else None
    header = json.dumps([len(tags), width, tag, texts]).encode()
    body = bits.astype(f"<i{width}").tobytes() + (tags.tobytes() if tag is None else b"")
    return header + b"\n" + body
