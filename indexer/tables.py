"""Reading a table to attach: Parquet, CSV, TSV, JSON Lines, or one that is in memory.

pyarrow is imported where it is used, since that takes longer than most commands do.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import xxhash

from indexer.errors import DamagedShardError, SourceError, reason
from indexer.formats.delimited import CellKinds, Sheet, add_cell_kinds, cell_values
from indexer.formats.detect import without_compression
from indexer.formats.jsonl import parse_lines
from indexer.formats.lines import Block, TextFile
from indexer.storage import compression
from indexer.storage.stream import Origin

# Some rows, by column. The column that rows are matched on holds text.
Chunk: TypeAlias = dict[str, Sequence[Any]]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|")  # which has no name in a CSV file
_ROWS_PER_CHUNK = 8192


def read_files(files: Sequence[Origin], on: str) -> Iterator[Iterator[Chunk]]:
    """The rows of each file. Exhaust one before the next."""
    sheets = {file: _sheet_of(_as_text(file), on) for file in files if _is_csv(file)}
    kinds = _column_kinds(sheets, on)
    for file in files:
        if file in sheets:
            yield _read_csv(_as_text(file), sheets[file], on, kinds)
        elif without_compression(file.name).endswith(_JSON_SUFFIXES):
            yield _read_json_lines(_as_text(file), on)
        else:
            yield _read_parquet(file, on)


def in_memory(data: Any) -> tuple[Any, str]:
    """A DataFrame or an Arrow table as the latter, and a hash of what it holds."""
    import pyarrow as pa

    try:
        if isinstance(data, Mapping):
            data = {name: _as_column(values) for name, values in data.items()}
        table = pa.table(data)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise SourceError(f"a {type(data).__name__} cannot be attached: {reason(error)}") from None
    digest = xxhash.xxh3_128(table.schema.remove_metadata().serialize())
    for batch in table.to_batches(_ROWS_PER_CHUNK):
        digest.update(batch.serialize())
    return table, digest.hexdigest()


def _as_column(values: Any) -> Any:
    """A tensor may need a gradient, be on a GPU, or have a dtype that NumPy lacks."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        is_small_float = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if is_small_float else values).numpy()
    return values.tolist() if isinstance(values, np.ndarray) and values.ndim > 1 else values


def read_arrow(table: Any, name: str, on: str) -> Iterator[Chunk]:
    return _arrow_chunks(name, table.column_names, table.to_batches(_ROWS_PER_CHUNK), on)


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
        raise SourceError(
            f"{name}: there is no column {on!r} to match samples by. Its columns are "
            f"{listed:.600}; name the one that holds keys or file names with on= (--on). "
            "If those are values, the file needs a header as its first line"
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
        batches = parquet.iter_batches(_ROWS_PER_CHUNK, use_threads=False)
        yield from _arrow_chunks(file.name, parquet.schema_arrow.names, batches, on)
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"{file.name}: cannot read it as Parquet: {reason(error)}") from None
    file.check()


def _arrow_chunks(name: str, names: list[str], batches: Iterable[Any], on: str) -> Iterator[Chunk]:
    columns = _checked_columns(name, names, on)
    yield dict.fromkeys(columns, ())  # so that a table with no rows still has columns
    for batch in batches:
        chunk: Chunk = {c: array.to_pylist() for c, array in zip(columns, batch, strict=True)}
        is_text = set(map(type, chunk[on])) <= {str}
        yield chunk if is_text else chunk | {on: list(map(_as_key, chunk[on]))}


def _as_key(value: Any) -> str | None:
    if isinstance(value, float):  # as pandas makes of whole numbers when one is missing
        return None if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


# Text


def _read_json_lines(file: TextFile, on: str) -> Iterator[Chunk]:
    seen: dict[str, None] = {}
    for block in file.blocks():
        rows, failures = parse_lines(block.rows)
        _refuse_failures(file, block, failures)
        columns = dict.fromkeys(chain.from_iterable(rows))
        seen |= columns
        key = spelling_of(on, list(columns))
        chunk: Chunk = {c: [row.get(c) for row in rows] for c in columns if c != key}
        yield chunk | {on: [_as_key(row.get(key)) for row in rows]}
    if not seen:
        raise _empty(file.name)
    _checked_columns(file.name, list(seen), on)


def _sheet_of(file: TextFile, on: str) -> Sheet:
    sheet = Sheet.of(file, on)
    return sheet._replace(columns=_checked_columns(file.name, sheet.columns, on))


def _cells(file: TextFile, sheet: Sheet) -> Iterator[dict[str, Any]]:
    for block in sheet.blocks(file):
        cells, failures = sheet.cells(block.rows)
        _refuse_failures(file, block, failures)
        yield cells


def _refuse_failures(file: TextFile, block: Block, failures: Mapping[int, str]) -> None:
    for at, cause in failures.items():
        raise SourceError(f"{file.name}: line {block.lines[at]}: {cause}")


def _column_kinds(sheets: Mapping[Origin, Sheet], on: str) -> CellKinds:
    """All the files are judged together, so that they agree."""
    kinds, commas = CellKinds(dict), dict[str, str]()
    for file, sheet in sheets.items():
        for cells in _cells(_as_text(file), sheet):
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


def _read_csv(file: TextFile, sheet: Sheet, on: str, kinds: CellKinds) -> Iterator[Chunk]:
    yield dict.fromkeys(sheet.columns, ())
    for cells in _cells(file, sheet):
        keys = [text.strip() or None for text in cells.pop(on).to_pylist()]
        yield {on: keys} | {
            c: cell_values(texts.to_pylist(), set(kinds[c])) for c, texts in cells.items()
        }
