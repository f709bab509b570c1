"""Whether the rows of a `.tdz` can be stored by column, in a plain TensorDict."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from indexer import limits
from indexer.layout import Encoding, Field
from tdfs.writing.cells import Row


@dataclass(frozen=True)
class Columns:
    """What some rows have in common. Columns are known by their position in `fields`."""

    fields: tuple[Field, ...]  # of the first row
    ragged: frozenset[int]  # tensors that differ in shape, and so become nested tensors
    list_lengths: dict[int, int]  # non-tensor columns that hold lists of one length alone
    json_bytes: int

    @classmethod
    def of(cls, row: Row) -> "Columns | None":
        if not _can_stack(row.fields):
            return None
        lengths = {
            position: length
            for position, field in enumerate(row.fields)
            if field.encoding is Encoding.JSON and not field.shape
            if (length := _list_length(row.data[position])) is not None
        }
        return cls(row.fields, frozenset(), lengths, _json_bytes(row))

    def with_row(self, row: Row) -> "Columns | None":
        ragged = frozenset() if row.fields == self.fields else _ragged(self.fields, row.fields)
        json_bytes = self.json_bytes + _json_bytes(row)
        if ragged is None or json_bytes > limits.METADATA_BYTES // 2:
            return None
        lengths = {at: n for at, n in self.list_lengths.items() if _list_length(row.data[at]) == n}
        return replace(
            self, ragged=self.ragged | ragged, list_lengths=lengths, json_bytes=json_bytes
        )

    @property
    def is_loadable(self) -> bool:
        """tensordict takes a column of equally long lists for another batch dimension."""
        return not self.list_lengths


@lru_cache(1024)
def _can_stack(fields: tuple[Field, ...]) -> bool:
    batches = _batches(fields)
    return all(
        field.encoding in (Encoding.NODE, Encoding.TENSOR)
        or (field.encoding is Encoding.JSON and field.shape == batches.get(field.path[:-1]))
        for field in fields
    )


@lru_cache(1024)
def _ragged(first: tuple[Field, ...], other: tuple[Field, ...]) -> frozenset[int] | None:
    """The columns that differ, if a nested tensor can hold each."""
    if len(first) != len(other):
        return None
    batches, paths = _batches(first), {field.path for field in first}
    differing = [at for at, field in enumerate(first) if field != other[at]]
    for one, another in ((first[at], other[at]) for at in differing):
        if (
            one.encoding is not Encoding.TENSOR
            or one._replace(shape=another.shape) != another
            or len(one.shape) != len(another.shape)
            or 0 in one.shape + another.shape
            or batches[one.path[:-1]]
            or (*one.path[:-1], f"{one.path[-1]}.shape") in paths  # the name of its shape table
        ):
            return None
    return frozenset(differing)


def _batches(fields: tuple[Field, ...]) -> dict[tuple[str | int, ...], tuple[int, ...]]:
    return {field.path: field.shape for field in fields if field.encoding is Encoding.NODE}


def _list_length(text: bytes) -> int | None:
    return len(json.loads(text)) if text.startswith(b"[") else None


def _json_bytes(row: Row) -> int:
    cells = zip(row.fields, row.data, strict=True)
    return sum(len(data) + 1 for field, data in cells if field.encoding is Encoding.JSON)
