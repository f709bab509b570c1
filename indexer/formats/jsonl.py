"""JSON Lines. A line is a sample, with the fields that the same row would have in Parquet.

A scan parses every line, since a field may first appear in the last.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any, Self, TypeAlias

import jiter

from indexer.errors import ShardError
from indexer.formats.base import Scan, ScanStream
from indexer.formats.lines import LineFormat, LineReader, LineScanner, TextFile
from indexer.limits import MAX_COLUMNS, MAX_KEY_DEPTH
from indexer.options import BuildOptions
from indexer.schema import ANY_LENGTH, Field, Integers, Kind
from indexer.storage.extents import ShardStream

_Path: TypeAlias = tuple[str | int, ...]

# jiter reads what Python's json writes, with NaN and integers of any size, twice as fast.
_loads = partial(jiter.from_json, cache_mode="keys")
_DTYPES = {(bool,): "bool", (int,): "int64", (float,): "float64", (float, int): "float64"}


def parse_lines(lines: list[bytes]) -> tuple[list[dict[str, Any]], dict[int, str]]:
    """An object for each line, which is empty if it has none; and then the causes, by place."""
    with suppress(ValueError):
        objects = list(map(_loads, lines))
        if set(map(type, objects)) <= {dict}:
            return objects, {}
    objects, failures = [], {}
    for at, line in enumerate(lines):
        try:
            value, cause = _loads(line), ""
        except ValueError as error:
            value, cause = None, f" ({str(error).rpartition(' at line')[0]})"
        objects.append(value if type(value) is dict else {})
        if type(value) is not dict:
            failures[at] = f"it is not a JSON object{cause}; JSON Lines has one on each line"
    return objects, failures


class JsonLines(LineFormat):
    name, label = "jsonl", "JSON Lines"
    suffixes, possible_suffixes = (".jsonl", ".ndjson"), (".json",)

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        scanner, schema = LineScanner(stream), _Schema()
        for block in TextFile.of(stream).blocks():
            objects, failures = parse_lines(block.rows)
            scanner.add(block, failures)
            schema.add_objects((), objects)
            if len(schema.keys[()]) > MAX_COLUMNS:
                cause = f"its lines have more keys than the limit of {MAX_COLUMNS:,}"
                raise ShardError(cause, shard=stream.name)
        return scanner.finish({f: schema.counts[f.path] for f in schema.fields()})

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":
        return _Reader(stream, scan)

    def common(self, fields: Collection[Field]) -> Field:
        return _common(fields)


class _Schema:
    """An object is nested keys, unless it has so many that it must be a map."""

    def __init__(self) -> None:
        self._leaves = dict[_Path, Field]()
        self.keys = defaultdict[_Path, dict[str, None]](dict)
        self.counts = Counter[_Path]()

    def add_objects(self, path: _Path, objects: list[dict[str, Any]]) -> None:
        columns = defaultdict[str, list[Any]](list)
        for key, value in chain.from_iterable(map(dict.items, objects)):
            if value is not None:
                columns[key].append(value)
        self.keys[path] |= dict.fromkeys(columns)
        if path and (len(self.keys[path]) > MAX_COLUMNS or len(path) >= MAX_KEY_DEPTH):
            self._leaves[path] = Field(path, Kind.VALUE)
            return
        for key, values in columns.items():
            self._add((*path, key), values)

    def fields(self, path: _Path = ()) -> Iterator[Field]:
        if path in self._leaves:
            yield self._leaves[path]
        else:
            for key in self.keys[path]:
                yield from self.fields((*path, key))

    def _add(self, path: _Path, values: list[Any]) -> None:
        self.counts[path] += len(values)
        if path not in self._leaves and set(map(type, values)) == {dict}:
            return self.add_objects(path, values)
        field = Field(path, Kind.VALUE) if path in self.keys else _field_of(path, values)
        self._leaves[path] = _common({field, self._leaves.get(path, field)})
        return None


def _field_of(path: _Path, values: list[Any]) -> Field:
    depth = 0
    while (types := set(map(type, values)) - {NoneType}) == {list}:
        values, depth = list(chain.from_iterable(filter(None, values))), depth + 1
    if not types:
        return Field(path, Kind.VALUE, "", (ANY_LENGTH,) * depth)  # lists that are all empty
    if types == {str} and not depth:
        return Field(path, Kind.TEXT)
    dtype = _DTYPES.get(tuple(sorted(types, key=str)))
    if dtype == "int64" and max(map(abs, filter(None, values)), default=0) >= 1 << 63:
        dtype = None
    return (
        Field(path, Kind.NUMBERS, dtype, (ANY_LENGTH,) * depth)
        if dtype
        else Field(path, Kind.VALUE)
    )


def _common(fields: Collection[Field]) -> Field:
    """Empty lists fit any that are as deep. Values of no one type stay as they are written."""
    typed = sorted(field for field in fields if field.kind != Kind.VALUE or not field.shape)
    deepest = max(fields, key=lambda field: len(field.shape))
    field, *others = typed or [deepest]  # float64 sorts before int64
    integers = field._replace(dtype="int64") if field.dtype == "float64" else field
    is_alike = set(others) <= {field, integers} and field.shape == deepest.shape
    return field if is_alike else Field(field.path, Kind.VALUE)


class _Reader(LineReader):
    @classmethod
    def parsed(
        cls, readers: Sequence[Self], rows: Integers, data: list[bytes], fields: Sequence[Field]
    ) -> Iterable[list[Any]]:
        (objects, failures), distinct = parse_lines(data), set(readers)
        for at, cause in failures.items():
            raise readers[at].bad_line(rows.item(at), cause)
        for field in fields:
            values: list[Any] = objects
            if any(field not in reader.fields for reader in distinct):
                pairs = zip(readers, objects, strict=True)
                values = [found if field in reader.fields else None for reader, found in pairs]
            for key in field.path:
                values = [None if value is None else value.get(key) for value in values]
            yield values
