"""Values taken from each sample at indexing, for SQL to filter by."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from indexer.codecs import plain_parser
from indexer.errors import QueryError, ShardError, TdfsError, reason
from indexer.formats.base import Contents
from indexer.layout import Field, Layout
from indexer.storage.stream import Stream

_RESERVED_NAMES = ("number", "shard", "row", "key", "size")
_ROWS_PER_READ = 1024

_Span: TypeAlias = tuple[int, int, int]  # row, offset and size


def check_names(columns: Mapping[str, str]) -> None:
    taken = set(_RESERVED_NAMES)
    for name, spec in columns.items():
        if not name.isidentifier() or not spec:
            raise QueryError(f"{name}={spec}: a column is NAME=FIELD, with NAME an identifier")
        if name.lower() in taken:
            raise QueryError(f"the column name {name!r} is taken; choose another")
        taken.add(name.lower())


def check_fields(columns: Mapping[str, str], fields: list[Field]) -> None:
    for name, spec in columns.items():
        if fields and all(_inner_path(field, spec) is None for field in fields):
            names = dict.fromkeys("/".join(field.name) for field in fields if not field.is_branch)
            known = ", ".join(list(names)[:20])
            raise QueryError(f"the column {name}={spec} names no field; the fields are {known}")


def _inner_path(field: Field, spec: str) -> list[str] | None:
    """What `spec` asks for inside the field, as in `json.width`; None if it means another."""
    if field.is_branch or field.path != field.name:
        return None
    for name in ("/".join(field.name), ".".join(field.name)):
        if spec == name:
            return []
        if spec.startswith(f"{name}."):
            return spec[len(name) + 1 :].split(".")
    return None


def column_values(stream: Stream, contents: Contents, spec: str) -> list[Any]:
    found: list[Any] = [None] * contents.samples
    for field, spans in _spans_by_field(contents, spec).items():
        extract = _extractor(field, spec)
        for start in range(0, len(spans), _ROWS_PER_READ):
            rows, offsets, sizes = zip(*spans[start : start + _ROWS_PER_READ], strict=True)
            for row, offset, raw in zip(
                rows, offsets, stream.read_many(offsets, sizes), strict=True
            ):
                try:
                    found[row] = extract(raw)
                except TdfsError:
                    raise
                except Exception as error:  # noqa: BLE001  (each parser has errors of its own)
                    cause = f"cannot take the column {spec} from row {row}: {reason(error)}"
                    at = f"at offset {offset}: " if offset < stream.size else ""
                    raise ShardError(at + cause, shard=stream.name) from None
    return found


def _spans_by_field(contents: Contents, spec: str) -> dict[Field, list[_Span]]:
    choices = {key: _choose(layout, spec) for key, layout in contents.layouts.items()}
    spans = defaultdict(list)
    if (grid := contents.grid) and (choice := choices[grid.layout]):
        start, stride, size = (column[choice[0]] for column in grid[1:])
        spans[choice[1]] = [(row, start + row * stride, size) for row in range(contents.samples)]
    for records in contents.records:
        firsts = records.counts.cumsum() - records.counts
        rows = range(records.first_row, contents.samples)
        for row, layout, first in zip(
            rows, records.layouts.tolist(), firsts.tolist(), strict=False
        ):
            if choice := choices[layout]:
                offset, size = records.spans[first + choice[0]].tolist()
                spans[choice[1]].append((row, offset, size))
    return spans


def _choose(layout: Layout, spec: str) -> tuple[int, Field] | None:
    """The field with the longest name that `spec` starts with."""
    fits = [
        (len(path), position, part.field)
        for position, part in enumerate(layout)
        if part.field and part.field.path and (path := _inner_path(part.field, spec)) is not None
    ]
    return min(fits)[1:] if fits else None


def _extractor(field: Field, spec: str) -> Callable[[bytes], Any]:
    parse, path = plain_parser(field), _inner_path(field, spec) or []
    if parse is None:
        raise QueryError(f"the column {spec}: {'/'.join(field.name)} holds no number or text")

    def extract(raw: bytes) -> Any:
        value = parse(raw)
        for step in path:
            if isinstance(value, dict):
                value = value.get(step)
            else:
                is_list = isinstance(value, list) or np.ndim(value)
                fits = is_list and step.isdecimal() and int(step) < len(value)
                value = value[int(step)] if fits else None
        return _to_sql(value, spec)

    return extract


def _to_sql(value: Any, spec: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1 or value.dtype.kind == "c":
            shape = list(value.shape)
            raise QueryError(f"the column {spec} is {value.dtype} {shape}, not one real number")
        value = value.item()
    if isinstance(value, Decimal) or (isinstance(value, int) and not -(1 << 63) <= value < 1 << 63):
        return float(value)
    if isinstance(value, int | float | bytes | None):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can hold half a surrogate pair
