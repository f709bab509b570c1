"""From the records of a TFRecord file to spans.

Whether they are Examples, and which features are lists, is known only at the end of the file. So
each way to read a record is noted on the way, and one is chosen afterwards.
"""

from array import array
from collections import defaultdict
from itertools import count
from typing import NamedTuple

import numpy as np

from indexer.decoders import cells, examples, features
from indexer.decoders.examples import BYTES, NotAnExampleError
from indexer.decoders.features import FEATURE, STEPS, VALUES
from indexer.decoders.values import Shape
from indexer.errors import ShardError, damaged
from indexer.formats.base import ScanStream
from indexer.formats.offset_tables import OffsetScan, Records
from indexer.formats.tfrecord.frames import HEADER, Frame, frames
from indexer.formats.tfrecord.places import USUAL, place_of
from indexer.limits import MAX_SHARD_ROWS
from indexer.records import Part
from indexer.schema import Field, Integers, Kind

WHOLE_RECORD = Part(Field(("record",), Kind.CELL, cells.BYTES), header=HEADER.size)


class _Variant(NamedTuple):
    """A feature as some of the records have it. The headers are those of `Part`."""

    name: str
    has_steps: bool
    dtype: str | None
    is_single: bool
    entry_header: int
    values_header: int  # 0 if they are not in one piece


_OTHER_RECORD = 0  # in place of a variant's number


class _Survey:
    """What the records so far have shown. A record's kind is the numbers of its variants."""

    def __init__(self) -> None:
        self.variants: dict[tuple[str, bool, str | None, bool, int, int], int] = {}
        self.shapes: dict[tuple[str, bool], set[Shape]] = defaultdict(set)
        self.kinds: dict[tuple[int, ...], int] = {}
        self.rows = array("q")  # of each record: its kind's number, its offset and its size
        self.cells = array("q")  # of each feature: its variant, its entry's span and its values'

    def add(self, frame: Frame) -> int:
        """Says which kind of record it is."""
        _, offset, data, _ = frame
        try:
            kind = self._add_example(offset, data)
        except NotAnExampleError:
            kind = (_OTHER_RECORD,)
            self.cells.extend((_OTHER_RECORD, offset, len(data), 0, 0))
        number = self.kinds.setdefault(kind, len(self.kinds))
        self.rows.extend((number, offset, len(data)))
        return number

    def _add_example(self, offset: int, data: bytes) -> tuple[int, ...]:
        found = {}
        for has_steps, tag, start, end in examples.entries(data):
            place = place_of(data[start:end], has_steps)
            found[place.name, has_steps] = place, start - tag, offset + start, end - start
        kind = []
        for key in sorted(found):  # since writers give a map's entries in any order
            (_, dtype, shape, values, is_usual), header, start, size = found[key]
            if not dtype and not key[1]:
                continue
            if shape is not None:
                self.shapes[key].add(shape)
            first, last = values or (0, 0)
            values_header = USUAL if is_usual else header + first if values else 0
            variant = *key, dtype, shape == (), header, values_header
            kind.append(number := self.variants.setdefault(variant, len(self.variants) + 1))
            self.cells.extend((number, start, size, start + first, last - first))
        return tuple(kind)


def scan_records(stream: ScanStream) -> OffsetScan:
    survey = _survey(stream)
    rows = np.frombuffer(survey.rows, np.int64).reshape(-1, 3)
    contents = OffsetScan(len(rows), base_mtime=stream.origin.stamp.mtime_ns // 10**9)
    parts = [WHOLE_RECORD, *_parts(survey)]
    if _are_examples(survey, parts, rows[:, 0]):
        contents.add_records(_as_examples(contents, survey, parts, rows[:, 0]))
    elif len(rows):
        layouts = np.full(len(rows), contents.add_layout((WHOLE_RECORD,)))
        contents.add_records(Records(0, layouts, np.ones(len(rows), np.int64), rows[:, 1:]))
    return contents


def _survey(stream: ScanStream) -> _Survey:
    """Where a record's features are unlike those before, damage may be why, so both are checked."""
    survey, last_kind = _Survey(), 0
    unchecked: list[Frame] = []
    for frame in frames(stream):
        if frame.row >= MAX_SHARD_ROWS:
            raise ShardError(f"more rows than the limit of {MAX_SHARD_ROWS:,}", shard=stream.name)
        if (kind := survey.add(frame)) == last_kind:
            unchecked = [frame]
            continue
        for suspect in (*unchecked, frame):
            if not suspect.is_sound:
                raise damaged(stream.name, suspect.offset, suspect.failure)
        unchecked, last_kind = [], kind
    return survey


def _parts(survey: _Survey) -> list[Part | None]:
    """For each variant. A feature list that never has a type is left out."""
    variants = [_Variant(*variant) for variant in survey.variants]
    dtypes = {(v.name, v.has_steps): v.dtype for v in reversed(variants) if v.dtype}
    taken = {name for name, _ in dtypes}

    def part(variant: _Variant) -> Part | None:
        name, has_steps = key = variant.name, variant.has_steps
        if not (dtype := variant.dtype or dtypes.get(key)):
            return None
        if has_steps and (name, False) in dtypes:
            name = next(other for n in count(2) if (other := f"{variant.name}~{n}") not in taken)
        shape = features.common_shape(survey.shapes[key], has_steps=has_steps)
        form, header = STEPS if has_steps else FEATURE, variant.entry_header
        if variant.values_header and not (dtype == BYTES and shape):
            form, header = VALUES, variant.values_header
        return Part(Field((name,), Kind.CELL, features.kind(form, dtype), shape), header=header)

    return list(map(part, variants))


def _are_examples(survey: _Survey, parts: list[Part | None], kinds: Integers) -> bool:
    """Whether most are. Those with no features, such as empty ones, could be anything."""
    votes = [
        -1 if kind == (_OTHER_RECORD,) else any(parts[variant] for variant in kind)
        for kind in survey.kinds
    ]
    return bool(np.array(votes, np.int64)[kinds].sum() > 0)


def _as_examples(
    contents: OffsetScan, survey: _Survey, parts: list[Part | None], kinds: Integers
) -> Records:
    layouts = [tuple(filter(None, map(parts.__getitem__, kind))) for kind in survey.kinds]
    ids = np.array(list(map(contents.add_layout, layouts)))
    found = np.frombuffer(survey.cells, np.int64).reshape(-1, 5)
    is_kept = np.array([part is not None for part in parts])[found[:, 0]]
    is_bare = np.array(list(map(_is_bare, parts)))[found[:, :1]]
    spans = np.where(is_bare, found[:, 3:], found[:, 1:3])[is_kept]
    return Records(0, ids[kinds], np.array(list(map(len, layouts)))[kinds], spans)


def _is_bare(part: Part | None) -> bool:
    """Whether it is a feature's values without their entry."""
    return bool(part and part.field and part.field.dtype.startswith(VALUES))
