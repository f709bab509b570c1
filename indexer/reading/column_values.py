"""Taking a value from a field of each sample, for SQL to filter by."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import chain, filterfalse, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer.batch import Column, Spans, chunks_by_size, in_chunks
from indexer.content import peek
from indexer.database.columns import BUILT_IN_COLUMNS
from indexer.database.rows import ValueKind, stored_integer
from indexer.database.scans import fields_in_use
from indexer.decoders.base import DecodeOptions, as_json
from indexer.decoders.media import as_text
from indexer.decoders.registry import decoder_for
from indexer.decoders.signatures import real_failure
from indexer.decoders.stored_value import StoredValue, for_stored
from indexer.errors import DecodeError, QueryError, TdfsError, reason
from indexer.formats.base import Format, Scan, ScanStream
from indexer.limits import MAX_COLUMNS
from indexer.names import to_text
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.schema import ANY_BYTES, Field, Integers, Kind
from indexer.storage.stream import Stream

_ROWS_PER_READ, _BYTES_PER_READ = 2048, 8 << 20
_HEADER_BYTES = 8 << 10  # read at first, and again wherever a header leads further
_MOST_COMPARED_NAMES, _LISTED_NAMES = 1000, 20
# An id such as 000123 is text, and meant to be.
_NUMBER = re.compile(r"\s*[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
KEYWORDS = ("true", "false")  # SQLite renames such a column in a view, even if it is quoted

# As `Reader.take`, but all spans have their stream.
_Take: TypeAlias = Callable[[Integers, Sequence[Field]], Iterable[Column]]


class SqlValues(NamedTuple):
    """Values as SQLite holds them, with a count and an example of each `ValueKind` among them."""

    values: list[Any]
    kinds: dict[str, tuple[int, str]]


def check_names(columns: Mapping[str, str]) -> None:
    taken = {*BUILT_IN_COLUMNS, *KEYWORDS}
    if len(columns) + len(BUILT_IN_COLUMNS) > MAX_COLUMNS:
        raise QueryError(f"{len(columns):,} columns are over the limit of {MAX_COLUMNS} in all")
    for name, spec in columns.items():
        if not name.isidentifier() or not spec:
            raise QueryError(f"{name}={spec}: a column is NAME=FIELD, with NAME an identifier")
        if name.lower() in taken:
            raise QueryError(f"the column name {name!r} is taken; choose another")
        taken.add(name.lower())


def unknown_columns(columns: Mapping[str, str], fields: Collection[Field]) -> dict[str, str]:
    """Those that name none of the fields, if there are any fields."""
    return {
        name: spec
        for name, spec in columns.items()
        if fields and all(_target(field, spec) is None for field in fields)
    }


def near_miss(spec: str, fields: Collection[Field]) -> str | None:
    """The name of the field that `spec` looks like a misspelling of."""
    names = _names(fields)[:_MOST_COMPARED_NAMES]
    guesses = (spec, spec.partition(".")[0], spec.rpartition(".")[0])
    close = (difflib.get_close_matches(guess.lower(), names, n=1) for guess in guesses)
    return next(chain.from_iterable(close), None)


def no_such_field(name: str, spec: str, fields: Collection[Field], where: str = "") -> QueryError:
    hint = f" Did you mean {close!r}?" if (close := near_miss(spec, fields)) else ""
    known = ", ".join(_names(fields)[:_LISTED_NAMES])
    return QueryError(
        f"the column {name}={spec} names no field{where}; the fields are {known}.{hint}"
    )


def _names(fields: Collection[Field]) -> list[str]:
    return list(dict.fromkeys("/".join(field.name) for field in fields if not field.is_branch))


class _Target(NamedTuple):
    """What a column asks of one field."""

    alternative: int  # which of those in `wav;flac.duration` names the field
    path: list[str]  # inside the field
    literal_path: list[str]  # the same to the end of the text, since a key may hold a `;`


def _target(field: Field, spec: str) -> _Target | None:
    """None if `spec` means another field. Alternatives with no path share that of the last."""
    if field.is_branch or not field.path or field.path != field.name:
        return None
    alternatives = spec.split(";")
    names = "/".join(field.name), ".".join(field.name)
    for at, name in product(range(len(alternatives)), names):
        rest = ";".join(alternatives[at:])
        if rest == name or rest.startswith(f"{name}."):
            inside = rest[len(name) :]
            return _Target(at, inside.partition(";")[0].split(".")[1:], inside.split(".")[1:])
        if rest.startswith(f"{name};"):
            path = _path_after_field(alternatives[-1], field.kind)
            return _Target(at, path, path)
    return None


def _path_after_field(text: str, kind: str) -> list[str]:
    """A member's field ends with its extension, as `mask.png` does in `mask.png.width`."""
    steps = text.split(".")
    decoders = (decoder_for(Field((step,), Kind.FILE)) for step in steps)
    known = (at for at, decoder in enumerate(decoders) if decoder.gives != "unchanged")
    end = 1 + (next(known, 0) if kind == Kind.FILE else 0)
    return steps[end + (steps[end : end + 1] == ["gz"]) :]


def column_of_scan(shard_format: Format, stream: ScanStream, scan: Scan, spec: str) -> SqlValues:
    """Of a shard that is being scanned."""

    def take(rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        for field, values, positions in reader.take(rows, fields):
            is_own = isinstance(values, Spans) and not values.stream
            yield Column(field, values._replace(stream=stream) if is_own else values, positions)

    reader = shard_format.open(stream, scan)
    return _read_column(take, fields_in_use(scan), scan.samples, spec)


def keys_of_scan(shard_format: Format, stream: ScanStream, scan: Scan, field: str) -> list[str]:
    """For `--key-field`: rows that are known by one of their fields, and not by SHARD/ROW."""
    values, kinds = column_of_scan(shard_format, stream, scan, field)
    if kinds.keys() - {ValueKind.NUMBER} == {ValueKind.LARGE_INTEGER}:
        values = [int(value) if isinstance(value, str) else value for value in values]
    for row, value in enumerate(values):
        if not isinstance(value, int | str | bytes) or value in ("", b""):
            what = f"it is {value!r}, not text or an integer"
            if value is None:
                names = ", ".join(_names(fields_in_use(scan))[:_LISTED_NAMES])
                what = f"it has no such value. The fields are {names}"
            cause = f"--key-field {field} gives no key: {what}"
            raise QueryError(cause, shard=stream.name, row=row)
    return [to_text(value) if isinstance(value, bytes) else str(value) for value in values]


def indexed_column(shards: OpenShards, number: int, spec: str) -> SqlValues:
    """Of a shard that is in an index: from there if it has the column, or else from the field."""
    catalog, shard = shards.catalog, shards[number]
    specs = list(catalog.options.stored_columns.values())
    if spec in specs:
        kinds = dict(enumerate(json.loads(shard.row.value_kinds))).get(specs.index(spec), {})
        return SqlValues(catalog.column_values(number, specs.index(spec)), kinds)

    # Spans, and not `Snapshot.read_lazily`, so that the headers of many rows take one request.
    def take(rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        numbers, names = catalog.starts[number] + rows, frozenset(field.name for field in fields)
        located = locate(shards, numbers, names)
        for own, positions, offsets, sizes in located.groups:
            stream = shard.stream_for(rows[positions].tolist())
            for field, *spans in zip(own, offsets.T, sizes.T, strict=True):
                yield Column(field, Spans(spans[0], spans[1], stream), positions)
        yield from located.taken

    return _read_column(take, catalog.fields_of(number), shard.row.samples, spec)


def sql_values(values: Sequence[Any], name: str) -> SqlValues:
    """Numbers and text stay as they are, and most other values become JSON."""
    if not (types := set(map(type, values))) <= {int, float, str, type(None)}:
        values = [_plain(value, name) for value in values]
        types = set(map(type, values))

    def those_of(*wanted: type) -> Sequence[Any]:
        """Most columns have one type, and then need no loop."""
        present = {kind for kind in types if issubclass(kind, wanted)}
        if present == types:
            return values
        return [value for value in values if type(value) in present] if present else []

    texts, numbers, integers = those_of(str), those_of(int, float), those_of(int)
    has_large = max(map(abs, integers), default=0) >= 1 << 63
    large = [number for number in integers if abs(number) >= 1 << 63] if has_large else []
    numeric = list(filter(_NUMBER.fullmatch, texts))
    counts = {
        ValueKind.NUMBER: (len(numbers) - len(large), iter(numbers)),
        ValueKind.LARGE_INTEGER: (len(large), iter(large)),
        ValueKind.NUMERIC_TEXT: (len(numeric), iter(numeric)),
        ValueKind.TEXT: (len(texts) - len(numeric), filterfalse(_NUMBER.fullmatch, texts)),
    }
    if large:
        if (least := min(large)) < -(1 << 63):
            raise QueryError(f"the column {name} has {least}, which is below -2**63; make it text")
        values = [stored_integer(value) if type(value) is int else value for value in values]
    if any(map(_SURROGATE.search, filterfalse(str.isascii, texts))):  # JSON can hold those
        values = [_SURROGATE.sub("?", value) if type(value) is str else value for value in values]
    kinds = {kind.value: (n, str(next(found))[:40]) for kind, (n, found) in counts.items() if n}
    return SqlValues(list(values), kinds)


def add_kinds(total: dict[str, tuple[int, str]], more: Mapping[str, tuple[int, str]]) -> None:
    for kind, (count, example) in more.items():
        before, example = total.get(kind, (0, example))
        total[kind] = before + count, example


def _read_column(take: _Take, fields: Iterable[Field], samples: int, spec: str) -> SqlValues:
    targets = {field: target for field in fields if (target := _target(field, spec))}
    found: list[Any] = [None] * samples
    unreadable: dict[int, str] = {}  # why, by row
    take_readable = partial(_readable_rows, take, unreadable)
    for field, values, rows in _chosen_values(take_readable, targets, samples):
        decoder, measure = decoder_for(field), ".".join(targets[field].path)
        is_measure = measure in decoder.measures
        extract = (
            _measurer(field, measure) if is_measure else _extractor(field, spec, targets[field])
        )
        stored = values
        if isinstance(values, Spans):
            # The shape of an array is in its field, and any other header is at the start.
            head = 0 if decoder.is_required else _HEADER_BYTES
            stored = _read(values, head if is_measure and not field.is_gzipped else None)
        for row, value in zip(rows, stored, strict=True):
            try:
                found[row] = extract(value)
            except TdfsError:
                raise
            except Exception as error:  # noqa: BLE001  (each decoder has errors of its own)
                start = peek(value, 0, _HEADER_BYTES) if isinstance(value, _PartlyRead) else value
                unreadable[row] = reason(real_failure(error, start))
    values, kinds = sql_values(found, spec)
    if unreadable:
        row = min(unreadable)
        kinds[ValueKind.UNREADABLE.value] = len(unreadable), f"row {row}: {unreadable[row]}"
    return SqlValues(values, kinds)


def _readable_rows(
    take: _Take, unreadable: dict[int, str], rows: Integers, fields: Sequence[Field]
) -> list[Column]:
    """Halves the rows until each one that cannot be parsed is alone, and notes those."""
    try:
        return list(take(rows, fields))
    except DecodeError as error:
        if len(rows) == 1:
            unreadable[rows.item()] = error.cause
            return []
    return [
        Column(field, values, half if positions is None else half[positions])
        for half in np.array_split(np.arange(len(rows)), 2)
        for field, values, positions in _readable_rows(take, unreadable, rows[half], fields)
    ]


def _chosen_values(
    take: _Take, targets: Mapping[Field, _Target], samples: int
) -> Iterator[tuple[Field, Any, list[int]]]:
    """For each row: of the first alternative that it has, the field with the longest name."""

    def rank(column: Column) -> tuple[int, int]:
        return targets[column.field].alternative, len(targets[column.field].path)

    for rows in in_chunks(np.arange(samples if targets else 0), _ROWS_PER_READ):
        is_open = np.ones(len(rows), bool)
        columns = (column for column in take(rows, list(targets)) if column.field in targets)
        for field, values, positions in sorted(columns, key=rank):
            positions = np.arange(len(rows)) if positions is None else positions
            (kept,) = is_open[positions].nonzero()
            is_open[positions] = False
            if isinstance(values, Spans):
                values = Spans(values.offsets[kept], values.sizes[kept], values.stream)
            elif len(kept) < len(positions):
                values = [values[at] for at in kept.tolist()]
            if len(kept):
                yield field, values, rows[positions[kept]].tolist()


def _read(spans: Spans, head: int | None) -> Iterator[Any]:
    """Their bytes, a few megabytes at a time; or `Content`, of which `head` bytes are read."""
    offsets, sizes, stream = spans
    assert stream
    lengths = sizes if head is None else sizes.clip(max=head)
    for part in chunks_by_size(lengths, _BYTES_PER_READ):
        starts = offsets[part].tolist()
        read = (
            [b""] * len(starts) if head == 0 else stream.read_many(starts, lengths[part].tolist())
        )
        if head is None:
            yield from read
        else:
            yield from map(partial(_PartlyRead, stream), starts, sizes[part].tolist(), read)


class _PartlyRead:
    """A field in a shard. It keeps its start, and the last other block that was asked for."""

    def __init__(self, stream: Stream, offset: int, size: int, head: bytes) -> None:
        self._stream, self._offset, self.size = stream, offset, size
        self._blocks = [(0, head)]

    def read(self, offset: int, size: int) -> bytes:
        for start, block in self._blocks:
            if start <= offset and offset + size <= start + len(block):
                return block[offset - start : offset - start + size]
        length = min(max(size, _HEADER_BYTES), self.size - offset)
        block = self._stream.read(self._offset + offset, length)
        self._blocks[1:] = [(offset, block)]
        return block[:size]


def _measurer(field: Field, name: str) -> Callable[[Any], Any]:
    return lambda value: StoredValue(field, value).measure(name)


def _extractor(field: Field, spec: str, target: _Target) -> Callable[[Any], Any]:
    decoder, options = decoder_for(field), DecodeOptions()
    is_any = field.dtype == ANY_BYTES
    if not is_any and decoder.gives not in ("value", "text", "array"):
        name = "/".join(field.name)
        offers = " or ".join(f"{name}.{measure}" for measure in decoder.measures)
        hint = f"; try {offers}" if offers else ""
        raise QueryError(f"the column {spec}: {name} holds no number or text{hint}")
    decode = as_text if is_any else for_stored(field, lambda v: decoder.decode(v, field, options))

    # A field that has one value throughout this shard may have lists in another.
    may_be_list = is_any or (decoder.is_required and decoder.gives == "array")
    is_first_of_one = may_be_list and not field.shape and target.path == ["0"]

    def extract(stored: Any) -> Any:
        whole = [decode(stored)] if is_first_of_one else decode(stored)
        value = _at(whole, target.literal_path)
        if value is None and target.path != target.literal_path:
            value = _at(whole, target.path)
        return _plain(value, spec)

    return extract


def _at(value: Any, path: list[str]) -> Any:
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        else:
            is_list = isinstance(value, list) or np.ndim(value)
            fits = is_list and step.isdecimal() and int(step) < len(value)
            value = value[int(step)] if fits else None
    return value


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.size != 1 or value.dtype.kind == "c":
            shape = list(value.shape)
            raise QueryError(f"the column {name} is {value.dtype} {shape}, not one real number")
        value = value.item()
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, dict | list | tuple):
        return as_json(value)
    return str(value)  # a date or a time, as SQLite's functions read it
