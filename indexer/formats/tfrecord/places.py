"""Where one entry of an Example has its values, and whether a copy of the shard has them there."""

from functools import lru_cache
from typing import NamedTuple

from indexer.decoders import examples, features
from indexer.decoders.examples import NotAnExampleError
from indexer.decoders.values import Shape
from indexer.schema import Field
from indexer.storage.stream import Stream

# A part's `header` leads back to its entry's tag. The usual header is known from the part itself,
# so it has this in place of its length, which varies and would make many layouts.
USUAL = 1

_LARGEST_REMEMBERED = 64
_LONGEST_PREFIX = 15


class Place(NamedTuple):
    """What an entry holds. Offsets count from its start."""

    name: str
    dtype: str | None
    shape: Shape | None  # None for a feature list with no steps
    values: examples.Span | None = None  # if they are in one piece
    is_usual: bool = False  # whether the entry is `usual_header` and then those


def place_of(entry: bytes, has_steps: bool) -> Place:
    """Short entries, such as labels, come again and again."""
    return (_remembered if len(entry) <= _LARGEST_REMEMBERED else _place_of)(entry, has_steps)


def _place_of(entry: bytes, has_steps: bool) -> Place:
    if has_steps:
        name, steps = examples.steps_in(entry)
        dtype = next((step.dtype for step in steps if step.dtype), None)
        return Place(name, dtype, features.shape_of_steps(steps) if steps else None)
    name, (dtype, pieces, length) = examples.feature_in(entry)
    shape = features.shape_of_list(dtype, length)
    if not dtype or len(pieces) > 1:
        return Place(name, dtype, shape)
    start, end = pieces[0] if pieces else (len(entry), len(entry))
    is_usual = end == len(entry) and entry[:start] == _usual_header(name, dtype, end - start)
    return Place(name, dtype, shape, (start, end), is_usual)


_remembered = lru_cache(4096)(_place_of)
_usual_header = lru_cache(4096)(examples.usual_header)


def is_in_place(stream: Stream, field: Field, header: int, offset: int, size: int) -> bool:
    (form, dtype), (name,) = features.KINDS[field.dtype], field.name
    if header == USUAL:
        expected = _usual_header(name, dtype, size)
        return stream.read(offset - len(expected), len(expected)) == expected
    tag = offset - header
    try:
        start, end = examples.entry_bounds(
            stream.read(tag, min(_LONGEST_PREFIX, stream.size - tag))
        )
        entry = stream.read_within(tag + start, end - start, "a feature")
        found = place_of(entry, form == features.STEPS)
    except NotAnExampleError:
        return False
    span = found.values if form == features.VALUES else (0, len(entry))
    return (
        found.name in (name, name.rpartition("~")[0])
        and found.dtype in (dtype, None)
        and span == (header - start, header - start + size)
    )
