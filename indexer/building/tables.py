"""Reading a table of metadata: Parquet, CSV, TSV, JSON Lines, or one that is in memory."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from types import ModuleType
from typing import Any

import xxhash

from indexer.building.spreadsheets import Spreadsheet, column_types
from indexer.building.table_rows import (
    ROWS_PER_CHUNK,
    Chunk,
    empty_file,
    in_chunks,
    require_columns,
    spelling_of,
    text_lines,
    with_spelling,
)
from indexer.errors import SourceError, TdfsError, reason
from indexer.storage.stream import Origin, StreamFile

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|")  # which has no name in a CSV file


def read_files(files: Sequence[Origin], on: str) -> Iterator[Iterator[Chunk]]:
    """The rows of each file. Exhaust one before the next."""
    for file in files:
        if not file.size:
            raise empty_file(file)
    spreadsheets = {file: Spreadsheet.of(file, on) for file in files if _is_spreadsheet(file)}
    types = column_types(spreadsheets.values(), on)
    for file in files:
        if file in spreadsheets:
            yield spreadsheets[file].chunks(on, types)
        else:
            yield (_read_json_lines if _stem(file).endswith(_JSON_SUFFIXES) else _read_parquet)(
                file, on
            )


def in_memory(data: Any) -> tuple[Any, str]:
    """A DataFrame or an Arrow table as the latter, and a hash of what it holds."""
    arrow = _pyarrow("a table in memory")
    try:
        table = arrow.table(data)
    except (TypeError, ValueError, arrow.ArrowException) as error:
        raise SourceError(f"a {type(data).__name__} cannot be attached: {reason(error)}") from None
    digest = xxhash.xxh3_128(table.schema.remove_metadata().serialize())
    for batch in table.to_batches(ROWS_PER_CHUNK):
        digest.update(batch.serialize())
    return table, digest.hexdigest()


def read_arrow(table: Any, name: str, on: str) -> Iterator[Chunk]:
    return _arrow_chunks(name, table.column_names, table.to_batches(ROWS_PER_CHUNK), on)


def is_unnamed(column: str) -> bool:
    return _PANDAS_INDEX.fullmatch(column) is not None


def may_end_within_a_value(file: Origin) -> bool:
    """Only plain delimited text still reads well when it is cut within a line."""
    is_plain = _is_spreadsheet(file) and not file.name.lower().endswith(".gz")
    return is_plain and file.read(file.size - 1, 1) not in b"\r\n"


def _stem(file: Origin) -> str:
    return file.name.lower().removesuffix(".gz")


def _is_spreadsheet(file: Origin) -> bool:
    head = file.read(0, min(4, file.size))
    if head == b"PK\3\4":
        raise SourceError(f"{file.name}: a workbook or a zip is not read; save the sheet as CSV")
    return head != b"PAR1" and not _stem(file).endswith((".parquet", *_JSON_SUFFIXES))


# Parquet and Arrow


def _pyarrow(name: str) -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        cause = "reading it needs the `parquet` extra of tdfs: pip install pyarrow"
        raise TdfsError(f"{name}: {cause}") from None
    module: ModuleType = pyarrow
    return module


def _read_parquet(file: Origin, on: str) -> Iterator[Chunk]:
    arrow = _pyarrow(file.name)
    try:
        parquet = arrow.parquet.ParquetFile(StreamFile(file), buffer_size=1 << 20, pre_buffer=False)
        batches = parquet.iter_batches(ROWS_PER_CHUNK, use_threads=False)
        yield from _arrow_chunks(file.name, parquet.schema_arrow.names, batches, on)
    except (arrow.ArrowException, OSError) as error:
        raise SourceError(f"{file.name}: cannot read it as Parquet: {reason(error)}") from None
    file.check()


def _arrow_chunks(
    name: str, columns: list[str], batches: Iterable[Any], on: str
) -> Iterator[Chunk]:
    columns = with_spelling(on, columns)
    require_columns(name, columns, on)
    yield dict.fromkeys(columns, ())  # so that a table with no rows still has columns
    for batch in batches:
        chunk: Chunk = dict(
            zip(columns, (array.to_pylist() for array in batch.columns), strict=True)
        )
        is_text = set(map(type, chunk[on])) <= {str}
        yield chunk if is_text else chunk | {on: list(map(_as_text, chunk[on]))}


def _as_text(value: Any) -> str | None:
    if isinstance(value, float):  # as pandas makes of whole numbers when one is missing
        return None if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


# JSON Lines


def _read_json_lines(file: Origin, on: str) -> Iterator[Chunk]:
    def parse(number: int, line: str) -> dict[str, Any]:
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            row = error
        if not isinstance(row, dict):
            why = f" ({row})" if isinstance(row, Exception) else ""
            cause = f"line {number} is not a JSON object{why}; JSON Lines has one on each line"
            raise SourceError(f"{file.name}: {cause}")
        return row

    seen: dict[str, None] = {}
    with text_lines(file) as lines:
        rows = (parse(number, line) for number, line in enumerate(lines, 1) if line.strip())
        for some in in_chunks(rows):
            columns = list(dict.fromkeys(chain.from_iterable(some)))
            seen |= dict.fromkeys(with_spelling(on, columns))
            key = spelling_of(on, columns)
            chunk: Chunk = {c: [row.get(c) for row in some] for c in columns if c != key}
            yield chunk | {on: [_as_text(row.get(key)) for row in some]}
    if not seen:
        raise empty_file(file)
    require_columns(file.name, list(seen), on)
