"""Reading a table to attach: Parquet, CSV, TSV, JSON Lines, or one that is in memory.

pyarrow is imported where it is used, since that takes longer than most commands do.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any, TypeAlias

import numpy as np
import xxhash

from indexer.batch import in_chunks
from indexer.decoders.base import as_json
from indexer.errors import DamagedShardError, SourceError, reason
from indexer.formats.delimited import CellKinds, CsvDialect, add_cell_kinds, cell_values, field_of
from indexer.formats.detect import without_compression
from indexer.formats.jsonl import parse_lines
from indexer.formats.lines import Block, TextFile
from indexer.names import as_key
from indexer.storage import compression
from indexer.storage.stream import Origin

# Some rows, by column. The column that rows are matched on holds text.
Chunk: TypeAlias = dict[str, Sequence[Any]]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|")  # which has no name in a CSV file
ROWS_PER_CHUNK = 8192


class _NoSuchColumnError(SourceError):
    """A table lacks the column that samples are matched by."""


def read_files(
    files: Sequence[Origin], on: str, header: Sequence[str] = ()
) -> Iterator[Iterator[Chunk]]:
    """The rows of each file. Exhaust one before the next. `header` is for files that have none."""
    dialects = {file: _dialect_of(_as_text(file), on, header) for file in files if _is_csv(file)}
    if header and len(dialects) < len(files):
        raise SourceError(f"{files[0].name}: names= is only for CSV and TSV files with no header")
    kinds = _column_kinds(dialects, on)
    for file in files:
        if file in dialects:
            yield _read_csv(_as_text(file), dialects[file], on, kinds)
        elif without_compression(file.name).endswith(_JSON_SUFFIXES):
            yield _read_json_lines(_as_text(file), on)
        else:
            yield _read_parquet(file, on)


def has_column(file: Origin, name: str) -> bool:
    """By its header, or by its first rows."""
    try:
        if _is_csv(file):
            return spelling_of(name, (own := CsvDialect.of(_as_text(file), name).columns)) in own
        return any(map(any, (chunk[name] for chunk in islice(next(read_files([file], name)), 2))))
    except _NoSuchColumnError:
        return False


class InMemory:
    """A DataFrame, an Arrow table, a dict of columns, or a list of dicts.

    Attributes:
        digest: A hash of what it holds.
    """

    def __init__(self, data: Any) -> None:
        import pyarrow as pa

        self._table: Any
        try:
            if isinstance(data, list) and all(isinstance(row, dict) for row in data):
                self._table = [{name: _without_torch(v) for name, v in row.items()} for row in data]
                self.columns = list(dict.fromkeys(chain.from_iterable(data)))
                pieces = (as_json(some).encode(errors="replace") for some in self._pieces())
            else:
                if isinstance(data, Mapping):
                    data = {name: _as_column(values) for name, values in data.items()}
                self._table = pa.table(data)
                self.columns, schema = self._table.column_names, self._table.schema
                pieces = (p.serialize() for p in chain([schema.remove_metadata()], self._pieces()))
        except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
            cause = f"a {type(data).__name__} cannot be attached: {reason(error)}"
            raise SourceError(cause) from None
        digest = xxhash.xxh3_128()
        for piece in pieces:
            digest.update(piece)
        self.digest = digest.hexdigest()

    def read(self, name: str, on: str) -> Iterator[Chunk]:
        if not isinstance(self._table, list):
            return _arrow_chunks(name, self.columns, self._pieces(), on)
        _checked_columns(name, self.columns, on)
        return (_by_column(rows, on) for rows in self._pieces())

    def _pieces(self) -> Iterable[Any]:
        if isinstance(self._table, list):
            return in_chunks(self._table, ROWS_PER_CHUNK)
        return list(self._table.to_batches(ROWS_PER_CHUNK))


def _as_column(values: Any) -> Any:
    import pyarrow as pa

    values = _without_torch(values)
    if isinstance(values, list):
        items = list(map(_without_torch, values))
        return [list(one) if isinstance(one, np.ndarray) and one.ndim > 1 else one for one in items]
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        return values
    column = pa.array(values.ravel())
    for side in values.shape[:0:-1]:
        column = pa.FixedSizeListArray.from_arrays(column, side)
    return column


def _without_torch(values: Any) -> Any:
    """A tensor may need a gradient, be on a GPU, or have a dtype that NumPy lacks."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    is_small_float = values.is_floating_point() and values.element_size() < 4
    is_kept = not is_small_float or (values.ndim > 1 and str(values.dtype) == "torch.float16")
    return (values if is_kept else values.float()).numpy()[()]


def grouped(chunks: Iterable[Chunk], on: str) -> Iterator[Chunk]:
    """One row for each value of `on`, with a list in every other column. It holds all the rows."""
    places, columns, count = dict[str, list[int]](), dict[str, list[Any]](), 0
    for chunk in chunks:
        for name, values in chunk.items():
            own = columns.setdefault(name, [])
            own += [*[None] * (count - len(own)), *values]
        count += len(chunk[on])
    for at, value in enumerate(columns.pop(on, ())):
        places.setdefault(value, []).append(at)
    for own in columns.values():
        own += [None] * (count - len(own))
    for some in in_chunks(list(places), ROWS_PER_CHUNK):
        lists = {n: [[own[at] for at in places[k]] for k in some] for n, own in columns.items()}
        yield {on: some, **lists}


def is_unnamed(column: str) -> bool:
    return _PANDAS_INDEX.fullmatch(column) is not None


def spelling_of(on: str, columns: Sequence[str]) -> str:
    """The name that `on` has among `columns`. Capitals count only if they tell two apart."""
    alike = [column for column in columns if column.lower() == on.lower()]
    return alike[0] if len(alike) == 1 else on


def may_end_within_a_value(file: Origin) -> bool:
    """Only plain delimited text still reads well when it is cut within a line."""
    is_plain = _is_csv(file) and without_compression(file.name) == file.name.lower()
    return is_plain and file.read(file.size - 1, 1) not in b"\r\n"


def _is_csv(file: Origin) -> bool:
    if not file.size:
        raise _empty(file.name)
    head = file.read(0, min(4, file.size))
    if head == b"PK\3\4":
        raise SourceError(f"{file.name}: a workbook or a zip is not read; save the sheet as CSV")
    return head != b"PAR1" and not without_compression(file.name).endswith(
        (".parquet", *_JSON_SUFFIXES)
    )


def _as_text(file: Origin) -> TextFile:
    def chunks() -> Iterator[bytes]:
        codec = compression.sniff(file.read(0, min(16, file.size)), file.name)
        stored = file.chunks(0, file.size)
        try:
            yield from compression.inflate(file, codec, 0, file.size) if codec else stored
        except DamagedShardError as error:
            raise SourceError(f"{file.name}: {error.cause}") from None

    return TextFile(file.name, chunks)


def _empty(name: str) -> SourceError:
    return SourceError(f"{name}: the file is empty")


def _checked_columns(name: str, columns: Sequence[str], on: str) -> list[str]:
    """With `on` in the user's spelling."""
    if (key := spelling_of(on, columns)) not in columns:
        listed = ", ".join(map(repr, columns[:30])) or "none"
        raise _NoSuchColumnError(
            f"{name}: there is no column {on!r} to match samples by. Its columns are "
            f"{listed:.600}; name the one that holds keys or file names with on= (--on). "
            "If those are values, the file has no header; give its columns with names= (--names)"
        )
    if repeated := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise SourceError(f"{name}: two columns are called {repeated[0]!r}")
    return [on if column == key else column for column in columns]


# Parquet and Arrow


def _read_parquet(file: Origin, on: str) -> Iterator[Chunk]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file.as_file(1 << 10), buffer_size=1 << 20, pre_buffer=False)
        batches = parquet.iter_batches(ROWS_PER_CHUNK, use_threads=False)
        yield from _arrow_chunks(file.name, parquet.schema_arrow.names, batches, on)
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"{file.name}: cannot read it as Parquet: {reason(error)}") from None
    file.check()


def _arrow_chunks(name: str, names: list[str], batches: Iterable[Any], on: str) -> Iterator[Chunk]:
    columns = _checked_columns(name, names, on)
    yield dict.fromkeys(columns, ())  # so that a table with no rows still has columns
    for batch in batches:
        chunk: Chunk = {c: _cells_of(array) for c, array in zip(columns, batch, strict=True)}
        is_text = set(map(type, chunk[on])) <= {str}
        yield chunk if is_text else chunk | {on: list(map(as_key, chunk[on]))}


def _cells_of(column: Any) -> list[Any]:
    """Lists of numbers become arrays, which keep their dtype."""
    import pyarrow as pa

    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return list(column.to_numpy_ndarray())
    is_list = isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if not is_list or isinstance(column, pa.MapArray):
        return list(column.to_pylist())
    items = column.flatten()
    is_numeric = pa.types.is_integer(items.type) or pa.types.is_floating(items.type)
    flat = items.to_numpy() if is_numeric and not items.null_count else _cells_of(items)
    lengths = column.value_lengths().to_pylist()
    bounds = pairwise(accumulate((length or 0 for length in lengths), initial=0))
    return [None if n is None else flat[a:b] for n, (a, b) in zip(lengths, bounds, strict=True)]


# Text


def _read_json_lines(file: TextFile, on: str) -> Iterator[Chunk]:
    seen: dict[str, None] = {}
    for block in file.blocks():
        rows, failures = parse_lines(block.rows)
        _refuse_failures(file, block, failures)
        seen |= dict.fromkeys(chain.from_iterable(rows))
        yield _by_column(rows, on)
    if not seen:
        raise _empty(file.name)
    _checked_columns(file.name, list(seen), on)


def _by_column(rows: Sequence[Mapping[str, Any]], on: str) -> Chunk:
    columns = list(dict.fromkeys(chain.from_iterable(rows)))
    key = spelling_of(on, columns)
    chunk: Chunk = {c: [row.get(c) for row in rows] for c in columns if c != key}
    return chunk | {on: [as_key(row.get(key)) for row in rows]}


def _dialect_of(file: TextFile, on: str, header: Sequence[str]) -> CsvDialect:
    dialect = CsvDialect.of(file, on, header)
    return dialect._replace(columns=_checked_columns(file.name, dialect.columns, on))


def _cells(file: TextFile, dialect: CsvDialect) -> Iterator[dict[str, Any]]:
    for block in dialect.blocks(file):
        cells, failures = dialect.cells(block.rows)
        _refuse_failures(file, block, failures)
        yield cells


def _refuse_failures(file: TextFile, block: Block, failures: Mapping[int, str]) -> None:
    for at, cause in failures.items():
        raise SourceError(f"{file.name}: line {block.lines[at]}: {cause}")


def _column_kinds(dialects: Mapping[Origin, CsvDialect], on: str) -> CellKinds:
    """All the files are judged together, so that they agree."""
    kinds, commas = CellKinds(dict), dict[str, str]()
    for file, dialect in dialects.items():
        for cells in _cells(_as_text(file), dialect):
            add_cell_kinds(kinds, {name: own for name, own in cells.items() if name != on})
        commas = {name: file.name for name in kinds if "comma" in kinds[name]} | commas
    for column, name in commas.items():
        if "word" not in kinds[column]:
            raise SourceError(
                f"{name}: {kinds[column]['comma']!r} in the column {column!r} has a decimal comma, "
                "or one between thousands. Write numbers as in 1234.5; if these are text, attach "
                "JSON Lines or Parquet"
            )
    return kinds


def _read_csv(file: TextFile, dialect: CsvDialect, on: str, kinds: CellKinds) -> Iterator[Chunk]:
    yield dict.fromkeys(dialect.columns, ())
    for cells in _cells(file, dialect):
        keys = [text.strip() or None for text in cells.pop(on).to_pylist()]
        yield {on: keys} | {
            c: cell_values(texts.to_pylist(), field_of(c, kinds[c])) for c, texts in cells.items()
        }
