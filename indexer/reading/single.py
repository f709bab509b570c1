"""Locate and fetch for one sample, in plain Python, since NumPy's fixed costs would be most of it.

Every check is the one that a batch makes. For whatever is unusual or amiss the answer is None, and
the batch path then reads the sample or says why it cannot.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from indexer.batch import Batch, Column, Spans
from indexer.errors import TouchedShardError
from indexer.limits import MAX_FIELD_BYTES
from indexer.reading.locate import chosen_parts
from indexer.reading.shards import OpenShards
from indexer.schema import KEY, Field, Kind, Selection
from indexer.storage.extents import INDIRECT
from indexer.storage.stream import Stream

_LARGEST_WHOLE_READ = 16 << 10  # a few pages cost less than a system call for each field
_CACHED_LAYOUTS = 4096


@dataclass(frozen=True, slots=True)
class ChosenFields:
    """What a selection leaves of a layout."""

    fields: tuple[Field, ...]  # none if any is a TensorDict's
    places: list[tuple[Any, int]]  # each one's name, and where a record has its offset and size
    width: int  # how many numbers a record has


# The fields, their bytes by name, the key, the shard and the row. A NamedTuple would cost more.
StoredSample: TypeAlias = tuple[ChosenFields, dict[Any, Any], str | None, int, int]


class SingleFetcher:
    """Fetches samples of local shards. Safe to share between threads.

    `names` says what some fields are called in a sample. If it gives None, they are numbered.
    """

    def __init__(
        self,
        opened: OpenShards,
        selection: Selection,
        names: Callable[[tuple[Field, ...]], Sequence[str] | None],
    ) -> None:
        self._opened, self._selection, self._names = opened, selection, names
        self._catalog, self._is_remote = opened.catalog, opened.is_remote
        self._has_offsets = not (self._is_remote or self._catalog.arrays.has_reader.all())
        self._by_layout: dict[int, ChosenFields] = {}

    def fetch(self, number: int) -> StoredSample | None:
        record = self._catalog.sample_record(number) if self._has_offsets else None
        if record is None:
            return None
        shard, row, layout, numbers, key = record
        chosen = self._by_layout.get(layout) or self._choose(layout)
        if len(numbers) != chosen.width or not chosen.fields:
            return None
        start, end, values = INDIRECT, 0, {}
        for _, at in chosen.places:  # twice as fast as `min` and `max`
            offset = numbers[at]
            if offset < start:
                start = offset
            if (stop := offset + numbers[at + 1]) > end:
                end = stop
        try:
            stream = self._opened[shard].stream_for([row])
            if end - start <= _LARGEST_WHOLE_READ and end < INDIRECT:
                whole = stream.read(start, end - start)
                for name, at in chosen.places:
                    offset = numbers[at] - start
                    values[name] = whole[offset : offset + numbers[at + 1]]
            elif not (values := _read_apart(stream, chosen, numbers)):
                return None
        except TouchedShardError:
            return None
        return chosen, values, key, shard, row

    def batch(self, number: int, with_key: bool) -> Batch | None:
        """What `fetch` gives, or a shard's reader, as a batch of one."""
        if (stored := self.fetch(number)) is None:
            return None if self._is_remote else self._from_reader(number, with_key)
        chosen, values, key, _, _ = stored
        columns = [Column(f, [raw]) for f, raw in zip(chosen.fields, values.values(), strict=True)]
        return Batch(1, [*columns, Column(KEY, [key])] if with_key and key is not None else columns)

    def _from_reader(self, number: int, with_key: bool) -> Batch | None:
        _, starts, _ = self._catalog.plain_arrays
        shard = self._opened[bisect_right(starts, number) - 1]
        if not shard.row.has_reader or (with_key and shard.has_keys):
            return None
        row, columns = number - starts[shard.number], []
        for field, values, _ in shard.take(np.array([row]), self._selection):
            if isinstance(values, Spans):
                offset, size = values.offsets.item(), values.sizes.item()
                if field.kind == Kind.NUMBERS or size > MAX_FIELD_BYTES:
                    return None
                own = values.stream
                values = [own.read(offset, size) if own else shard.read(row, offset, size)]
            columns.append(Column(field, values))
        return Batch(1, columns)

    def _choose(self, identifier: int) -> ChosenFields:
        layout = self._catalog.layout(identifier)
        fields, picks = chosen_parts(layout, self._selection)
        if not all(field.is_flat for field in fields):
            fields = ()
        parts = range(len(layout)) if picks is None else picks.tolist()
        names = self._names(fields)
        places = [(names[n] if names else n, 2 * parts[n]) for n in range(len(fields))]
        if len(self._by_layout) >= _CACHED_LAYOUTS:
            self._by_layout.clear()
        chosen = ChosenFields(fields, places, 2 * len(layout))
        return self._by_layout.setdefault(identifier, chosen)


def _read_apart(stream: Stream, chosen: ChosenFields, numbers: list[int]) -> dict[Any, bytes]:
    """Nothing if a field is over the limit."""
    sizes = [numbers[at + 1] for _, at in chosen.places]
    if max(sizes) > MAX_FIELD_BYTES:
        return {}
    pieces = stream.read_many([numbers[at] for _, at in chosen.places], sizes)
    return {name: piece for (name, _), piece in zip(chosen.places, pieces, strict=True)}
