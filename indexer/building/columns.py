"""Values taken from each sample at indexing, for SQL to filter by."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain, filterfalse, pairwise, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from indexer.content import Content, InMemory, peek
from indexer.database.rows import ValueKind, stored_integer
from indexer.decoders import FILE_CODECS, codec_of, is_gzipped, plain_parser
from indexer.decoders.features import is_feature
from indexer.decoders.lfs import real_failure
from indexer.decoders.measures import Measure
from indexer.decoders.serial import gunzip
from indexer.errors import DecodeError, QueryError, TdfsError, reason
from indexer.formats.offset_tables import OffsetScan
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.records import Layout, Part
from indexer.schema import Field, Kind
from indexer.storage.stream import Stream

_ROWS_PER_READ, _BYTES_PER_READ = 4096, 8 << 20
_HEADER_BYTES = 8 << 10  # read at first, and again wherever a header leads further
_MOST_COMPARED_NAMES = 1000
# An id such as 000123 is text, and meant to be.
_NUMBER = re.compile(r"\s*[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
RESERVED_NAMES = ("number", "shard", "row", "key", "size")

_Span: TypeAlias = tuple[int, int, int]  # row, offset and size


class StoredValues(NamedTuple):
    """Values as SQLite holds them, with a count and an example of each `ValueKind` among them."""

    values: list[Any]
    kinds: dict[str, tuple[int, str]]


def check_names(columns: Mapping[str, str]) -> None:
    taken = set(RESERVED_NAMES)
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
    known = ", ".join(_names(fields)[:20])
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
    if field.is_branch or field.path != field.name:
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


def _path_after_field(text: str, encoding: str) -> list[str]:
    """A member's field ends with its extension, as `mask.png` does in `mask.png.width`."""
    steps = text.split(".")
    known = (at for at, step in enumerate(steps) if step in FILE_CODECS)
    end = 1 + (next(known, 0) if encoding == Kind.FILE else 0)
    return steps[end + (steps[end : end + 1] == ["gz"]) :]


def scanned_column(stream: Stream, contents: OffsetScan, spec: str) -> StoredValues:
    """Of a shard that is being scanned."""
    return _read_column(stream, contents.samples, _spans_by_field(contents, spec), spec)


def indexed_column(shards: OpenShards, number: int, spec: str) -> StoredValues:
    """Of a shard that is in an index: from there if it has the column, or else from the field."""
    catalog, shard = shards.catalog, shards[number]
    specs = list(catalog.options.stored_columns.values())
    if spec in specs:
        kinds = dict(enumerate(json.loads(shard.row.value_kinds))).get(specs.index(spec), {})
        return StoredValues(catalog.column_values(number, specs.index(spec)), kinds)
    by_field: dict[Field, list[_Span]] = defaultdict(list)
    numbers = np.arange(*catalog.starts[number : number + 2])
    for fields, rows, offsets, sizes in locate(catalog, numbers, with_keys=False).groups:
        if choice := _choose(tuple(map(Part, fields)), spec):
            columns = rows, offsets[:, choice[0]], sizes[:, choice[0]]
            by_field[choice[1]] += zip(*(column.tolist() for column in columns), strict=True)
    if not by_field:
        return StoredValues([None] * len(numbers), {})
    return _read_column(shard.stream_for(range(len(numbers))), len(numbers), by_field, spec)


def stored_values(values: Sequence[Any], name: str) -> StoredValues:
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
        values = [stored_integer(value) if type(value) is int else value for value in values]
    if any(map(_SURROGATE.search, filterfalse(str.isascii, texts))):  # JSON can hold those
        values = [_SURROGATE.sub("?", value) if type(value) is str else value for value in values]
    kinds = {kind.value: (n, str(next(found))[:40]) for kind, (n, found) in counts.items() if n}
    return StoredValues(list(values), kinds)


def add_kinds(total: dict[str, tuple[int, str]], more: Mapping[str, tuple[int, str]]) -> None:
    for kind, (count, example) in more.items():
        before, example = total.get(kind, (0, example))
        total[kind] = before + count, example


def _read_column(
    stream: Stream, samples: int, by_field: Mapping[Field, list[_Span]], spec: str
) -> StoredValues:
    found: list[Any] = [None] * samples
    unreadable: dict[str, tuple[int, str]] = {}
    for field, spans in by_field.items():
        target = _target(field, spec)
        assert target
        if measure := codec_of(field).measures.get(".".join(target.path)):
            for row, value in _measured(stream, field, spans, measure):
                if isinstance(value, Exception):
                    example = f"row {row}: {reason(value)}"
                    add_kinds(unreadable, {ValueKind.UNREADABLE.value: (1, example)})
                else:
                    found[row] = value
            continue
        extract = _extractor(field, spec, target)
        for rows, offsets, sizes in _in_reads(spans):
            for row, offset, raw in zip(
                rows, offsets, stream.read_many(offsets, sizes), strict=True
            ):
                try:
                    found[row] = extract(raw)
                except TdfsError:
                    raise
                except Exception as error:  # noqa: BLE001  (each parser has errors of its own)
                    cause = reason(real_failure(error, raw))
                    at = f"at offset {offset}: " if offset < stream.size else ""
                    raise DecodeError(
                        f"{at}cannot take the column {spec} from row {row}: {cause}",
                        shard=stream.name,
                        remedy="Leave the column out, or such shards with --on-error skip.",
                    ) from None
    values, kinds = stored_values(found, spec)
    return StoredValues(values, kinds | unreadable)


def _measured(
    stream: Stream, field: Field, spans: list[_Span], measure: Measure
) -> Iterator[tuple[int, float | Exception]]:
    """Each row with what its header says, or with why that is unreadable."""
    for row, content in _contents(stream, field, spans):
        value: float | Exception
        try:
            if is_gzipped(field):
                content = InMemory(gunzip(content.read(0, content.size)))
            value = measure(field, content)
        except TdfsError:
            raise
        except Exception as error:  # noqa: BLE001  (each parser has errors of its own)
            value = real_failure(error, peek(content, 0, _HEADER_BYTES))
        yield row, value


def _contents(stream: Stream, field: Field, spans: list[_Span]) -> Iterator[tuple[int, Content]]:
    """Each row's field, of which the start has been read."""
    if field.kind in (Kind.TENSOR, Kind.NESTED):  # whose shapes are in the index
        yield from ((row, _PartlyRead(stream, offset, size, b"")) for row, offset, size in spans)
        return
    sizes = {row: size for row, _, size in spans}
    if not is_gzipped(field):
        spans = [(row, offset, min(size, _HEADER_BYTES)) for row, offset, size in spans]
    for rows, offsets, lengths in _in_reads(spans):
        for row, offset, head in zip(
            rows, offsets, stream.read_many(offsets, lengths), strict=True
        ):
            yield row, _PartlyRead(stream, offset, sizes[row], head)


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


def _in_reads(spans: list[_Span]) -> Iterator[Iterator[tuple[int, ...]]]:
    """Rows, offsets and sizes, a few megabytes or a few thousand rows at a time."""
    ends = np.cumsum([max(size, _BYTES_PER_READ // _ROWS_PER_READ) for *_, size in spans])
    cuts = np.flatnonzero(np.diff(ends // _BYTES_PER_READ)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(spans)] if spans else []):
        yield zip(*spans[start:stop], strict=True)


def _spans_by_field(contents: OffsetScan, spec: str) -> dict[Field, list[_Span]]:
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
    """Of the first alternative that is there, the field with the longest name that fits."""
    fits = [
        ((target.alternative, len(target.path)), position, part.field)
        for position, part in enumerate(layout)
        if part.field and part.field.path and (target := _target(part.field, spec))
    ]
    return min(fits)[1:] if fits else None


def _extractor(field: Field, spec: str, target: _Target) -> Callable[[bytes], Any]:
    parse = plain_parser(field)
    if parse is None:
        name = "/".join(field.name)
        offers = " or ".join(f"{name}.{measure}" for measure in codec_of(field).measures)
        hint = f"; try {offers}" if offers else ""
        raise QueryError(f"the column {spec}: {name} holds no number or text{hint}")

    # A feature that has one value throughout this shard may have more in another.
    is_first_of_one = is_feature(field) and not field.shape and target.path == ["0"]

    def extract(raw: bytes) -> Any:
        whole = [parse(raw)] if is_first_of_one else parse(raw)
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
        return float(value)
    if isinstance(value, int | float | str | bytes | None):
        return value
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)  # a date or a time, as SQLite's functions read it
