"""The scalar fields of rows as columns. Each is read from a shard when it is first used."""

import marshal
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from indexer.database.comparisons import Type
from indexer.database.rows import ValueKind
from indexer.errors import QueryError, TdfsWarning
from indexer.reading.extract import indexed_column
from indexer.reading.shards import OpenShards
from indexer.schema import ANY_BYTES, Field, Kind
from indexer.units import counted

_REMEMBERED_SHARDS = 4


class FieldColumn(NamedTuple):
    """`spec` names the field as `columns=` would."""

    spec: str
    type: Type
    is_unsigned: bool  # and of 64 bits, so that it may have integers that SQLite lacks

    def reader(
        self,
        shards: OpenShards,
        while_reading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Callable[[int], Any]:
        """From a sample's number to its value, for a pass over many samples."""
        starts = shards.catalog.plain_arrays[1]

        def read(shard: int) -> bytes:
            values, kinds = indexed_column(shards, shard, self.spec)
            if failure := kinds.get(ValueKind.UNREADABLE):
                cause = (
                    f"{self.spec} is NULL for {counted(failure[0], 'sample')}, as in {failure[1]}"
                )
                warnings.warn(f"{shards[shard].location}: {cause}", TdfsWarning, stacklevel=1)
            return marshal.dumps([int(v) if type(v) is bool else v for v in values], 2)

        @lru_cache(_REMEMBERED_SHARDS)
        def values_in(shard: int) -> Any:
            with while_reading():
                question = f"field {self.spec!r} {self.type}"
                return marshal.loads(shards[shard].kept(question, lambda: read(shard)))

        def value_of(number: int) -> Any:
            shard = bisect_right(starts, number) - 1
            return values_in(shard)[number - starts[shard]]

        return value_of

    def found_type(self, shards: OpenShards) -> Type:
        """Where the format does not say, as for JSON or dates, the values do."""
        if self.type != Type.UNKNOWN:
            return self.type
        with suppress(QueryError):  # the statement may use its name for something else
            values = map(self.reader(shards), range(len(shards.catalog)))
            return type_of_classes(set(map(type, values)))
        return Type.UNKNOWN


def type_of_classes(classes: Collection[type]) -> Type:
    held = Type.UNKNOWN
    for bases, own in ((str, Type.TEXT), ((int, float, np.number, np.bool_), Type.NUMBER)):
        held |= own if any(issubclass(one, bases) for one in classes) else Type.UNKNOWN
    return held


def field_columns(all_fields: Iterable[Field]) -> dict[str, FieldColumn]:
    """By their names in lower case, with `/` or `.` between nested keys."""
    by_name = defaultdict[str, list[Field]](list)
    for field in all_fields:
        if (
            field.kind not in (Kind.FILE, Kind.CAMERA)
            and not field.is_branch
            and set(field.shape) <= {1}
        ):
            for name in {"/".join(field.name), ".".join(field.name)}:
                by_name[name.lower()].append(field)
    return {
        name: FieldColumn(
            "/".join(fields[0].name),
            reduce(or_, map(_type_of, fields)),
            any(field.dtype == "uint64" for field in fields),
        )
        for name, fields in by_name.items()
        if name and len({field.name for field in fields}) == 1
    }


def _type_of(field: Field) -> Type:
    if (field.kind, field.dtype) == (Kind.TEXT, "") or field.dtype in ("str", ANY_BYTES):
        return Type.TEXT
    is_number = field.dtype.startswith(("int", "uint", "float", "bfloat", "bool"))
    return Type.NUMBER if is_number else Type.UNKNOWN
