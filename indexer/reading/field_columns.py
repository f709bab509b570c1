"""The scalar fields of rows as columns. Each is read from a shard when it is first used."""

import marshal
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from indexer.database.comparisons import Type, type_of_classes
from indexer.database.rows import ValueKind
from indexer.errors import QueryError, TdfsWarning
from indexer.reading.column_values import indexed_column
from indexer.reading.shards import OpenShards
from indexer.schema import ANY_BYTES, Field, Kind
from indexer.units import counted


class FieldColumn(NamedTuple):
    """`spec` names the field as `columns=` would."""

    spec: str
    type: Type
    is_unsigned: bool  # and of 64 bits, so that it may have integers that SQLite lacks

    def values_in(self, shards: OpenShards, shard: int) -> list[Any]:
        def read() -> bytes:
            values, kinds = indexed_column(shards, shard, self.spec)
            if failure := kinds.get(ValueKind.UNREADABLE):
                cause = (
                    f"{self.spec} is NULL for {counted(failure[0], 'sample')}, as in {failure[1]}"
                )
                warnings.warn(f"{shards[shard].location}: {cause}", TdfsWarning, stacklevel=1)
            return marshal.dumps([int(v) if type(v) is bool else v for v in values], 2)

        kept: list[Any] = marshal.loads(
            shards[shard].kept(f"field {self.spec!r} {self.type}", read)
        )
        return kept

    def found_type(self, shards: OpenShards) -> Type:
        """Where the format does not say, as for JSON or dates, the values do."""
        if self.type != Type.UNKNOWN:
            return self.type
        with suppress(QueryError):  # the statement may use its name for something else
            filled = np.flatnonzero(np.diff(shards.catalog.starts)).tolist()
            values = chain.from_iterable(self.values_in(shards, shard) for shard in filled)
            return type_of_classes(set(map(type, values)))
        return Type.UNKNOWN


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
