"""Reading a table of metadata: Parquet, CSV, TSV, JSON Lines, or one that is in memory."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from types import ModuleType
from typing import IO, Any, NamedTuple, TypeAlias

import xxhash

from indexer.errors import SourceError, TdfsError, reason
from indexer.storage.stream import Origin, StreamFile

# Some rows, by column. The column that rows are matched on holds text.
Chunk: TypeAlias = dict[str, Sequence[Any]]

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROWS_PER_CHUNK = 8192
_DELIMITERS = ",;\t|"
_LINES_FOR_A_TITLE = 20
_LONGEST_CELL = 16 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|")  # which has no name in a CSV file
_WHOLE = re.compile(r"\s*[-+]?(?:0|[1-9][0-9]{0,99})\s*")
_NUMBER = re.compile(
    r"\s*[-+]?(?:(?:(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?|nan|inf)\s*",
    re.IGNORECASE,
)
_NUMBER_WITH_COMMA = re.compile(
    r"\s*[-+]?[0-9]+(?:(?:\.[0-9]{3})*,[0-9]+(?:e[-+]?[0-9]+)?)\s*", re.I
)


def read_files(files: Sequence[Origin], on: str) -> Iterator[Iterator[Chunk]]:
    """The rows of each file. Exhaust one before the next."""
    spreadsheets = {file: _Spreadsheet.of(file, on) for file in files if _is_spreadsheet(file)}
    numeric = _numeric_columns(spreadsheets.values(), on)
    for file in files:
        if file in spreadsheets:
            yield spreadsheets[file].chunks(on, numeric)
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
    for batch in table.to_batches(_ROWS_PER_CHUNK):
        digest.update(batch.serialize())
    return table, digest.hexdigest()


def read_arrow(table: Any, name: str, on: str) -> Iterator[Chunk]:
    return _arrow_chunks(name, table.column_names, table.to_batches(_ROWS_PER_CHUNK), on)


def is_unnamed(column: str) -> bool:
    return _PANDAS_INDEX.fullmatch(column) is not None


def _stem(file: Origin) -> str:
    return file.name.lower().removesuffix(".gz")


def _is_spreadsheet(file: Origin) -> bool:
    head = file.read(0, min(4, file.size))
    if head == b"PK\3\4":
        raise SourceError(f"{file.name}: a workbook or a zip is not read; save the sheet as CSV")
    return head != b"PAR1" and not _stem(file).endswith((".parquet", *_JSON_SUFFIXES))


def _require_columns(name: str, columns: Sequence[str], on: str) -> None:
    if on not in columns:
        listed = ", ".join(map(repr, columns[:30])) or "none"
        raise SourceError(
            f"{name}: there is no column {on!r} to match samples by. Its columns are "
            f"{listed:.600}; name the one that holds keys or file names with on= (--on)"
        )
    named = [column for column in columns if column]
    if len(set(named)) < len(named):
        repeated = next(column for at, column in enumerate(named) if column in named[:at])
        raise SourceError(f"{name}: two columns are called {repeated!r}")


def _in_chunks(rows: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, _ROWS_PER_CHUNK)), [])


@contextmanager
def _lines(file: Origin) -> Iterator[IO[str]]:
    binary: Any = io.BufferedReader(StreamFile(file), 1 << 20)
    if file.name.lower().endswith(".gz"):
        binary = gzip.GzipFile(fileobj=binary)
    try:
        yield io.TextIOWrapper(binary, "utf-8-sig", newline="")
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        cause = f"its encoding is not UTF-8 (near {near!r}); save it as UTF-8"
        raise SourceError(f"{file.name}: {cause}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SourceError(f"{file.name}: damaged gzip data ({reason(error)})") from None
    file.check()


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
        batches = parquet.iter_batches(_ROWS_PER_CHUNK, use_threads=False)
        yield from _arrow_chunks(file.name, parquet.schema_arrow.names, batches, on)
    except (arrow.ArrowException, OSError) as error:
        raise SourceError(f"{file.name}: cannot read it as Parquet: {reason(error)}") from None
    file.check()


def _arrow_chunks(
    name: str, columns: list[str], batches: Iterable[Any], on: str
) -> Iterator[Chunk]:
    _require_columns(name, columns, on)
    yield dict.fromkeys(columns, ())  # so that a table with no rows still has columns
    for batch in batches:
        chunk: Chunk = batch.to_pydict()
        yield chunk | {on: list(map(_as_text, chunk[on]))}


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
    with _lines(file) as lines:
        rows = (parse(number, line) for number, line in enumerate(lines, 1) if line.strip())
        for some in _in_chunks(rows):
            columns = dict.fromkeys(chain.from_iterable(some))
            seen |= columns
            chunk: Chunk = {column: [row.get(column) for row in some] for column in columns}
            yield chunk | {on: [_as_text(row.get(on)) for row in some]}
    _require_columns(file.name, list(seen), on)


# CSV and TSV


class _MalformedError(SourceError):
    """Text that does not split into rows of one length."""


class _Spreadsheet(NamedTuple):
    """A file of delimited text, and how to read it."""

    file: Origin
    dialect: dict[str, Any]
    columns: list[str]

    @classmethod
    def of(cls, file: Origin, on: str) -> "_Spreadsheet":
        """The delimiter is the one that makes `on` a column."""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        with _lines(file) as lines:
            numbered = enumerate(iter(partial(lines.readline, _LONGEST_CELL), ""), 1)
            filled = (line for line in numbered if line[1].strip(_DELIMITERS + ' "\r\n'))
            first = list(islice(filled, _LINES_FOR_A_TITLE))
        if not first or "\0" in first[0][1]:
            cause = "its encoding is not UTF-8; save it as UTF-8" if first else "the file is empty"
            raise SourceError(f"{file.name}: {cause}")

        def header(line: str) -> tuple[str, list[str]]:
            readers = {
                d: csv.reader([line], delimiter=d, skipinitialspace=True) for d in _DELIMITERS
            }
            choices = [(d, [cell.strip() for cell in next(rows)]) for d, rows in readers.items()]
            return max(choices, key=lambda choice: (on in choice[1], len(choice[1])))

        delimiter, columns = header(first[0][1])
        for number, line in first[1:] if on not in columns else ():
            if on in header(line)[1]:
                raise SourceError(
                    f"{file.name}: the header is on line {number}, under a title "
                    f"({first[0][1].strip():.60}); remove what stands above the header"
                )
        _require_columns(file.name, columns, on)
        is_spaced = f"{delimiter} " in first[0][1]
        dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
        return cls(file, dialect, columns)

    def cells(self) -> Iterator[dict[str, tuple[str, ...]]]:
        with _lines(self.file) as lines:
            reader = csv.reader(lines, **self.dialect)
            width = len(self.columns)

            def fitted(row: list[str]) -> list[str]:
                if len(row) < width or any(row[width:]):
                    raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                return row[:width]

            filled = (row for row in reader if "".join(row).strip())
            rows = (row if len(row) == width else fitted(row) for row in islice(filled, 1, None))
            try:
                for some in _in_chunks(rows):
                    yield dict(zip(self.columns, zip(*some, strict=True), strict=True))
            except csv.Error as error:
                raise _MalformedError(
                    f"{self.file.name}: line {reader.line_num}: {error}. A value that holds "
                    f"{self.dialect['delimiter']!r}, as a decimal comma may, must be in quotes"
                ) from None

    def chunks(self, on: str, numeric: dict[str, Callable[[str], Any]]) -> Iterator[Chunk]:
        yield dict.fromkeys(self.columns, ())
        for cells in self.cells():
            chunk: Chunk = {}
            for column, texts in cells.items():
                if parse := str.strip if column == on else numeric.get(column):
                    chunk[column] = [parse(text) if text.strip() else None for text in texts]
                else:
                    chunk[column] = [text or None for text in texts]
            yield chunk


def _numeric_columns(sheets: Iterable[_Spreadsheet], on: str) -> dict[str, Callable[[str], Any]]:
    """How to parse each column that holds only numbers with no leading zeros, in every file."""
    parsers: dict[str, Callable[[str], Any] | None] = {on: None}
    commas: dict[str, str] = {}
    for sheet in sheets:
        try:
            found = _narrowed(sheet, dict(parsers), commas)
        except _MalformedError:
            if sheet.dialect["delimiter"] != "\t":
                raise
            sheet.dialect["quoting"] = csv.QUOTE_NONE  # many writers of TSV quote nothing
            found = _narrowed(sheet, dict(parsers), commas)
        parsers = found
    for column, where in commas.items():
        if parsers[column]:
            raise SourceError(
                f"{where} in the column {column!r} has a decimal comma, or one between thousands. "
                "Write numbers as in 1234.5; if these are text, attach JSON Lines or Parquet"
            )
    return {column: parse for column, parse in parsers.items() if parse}


def _narrowed(
    sheet: _Spreadsheet, parsers: dict[str, Callable[[str], Any] | None], commas: dict[str, str]
) -> dict[str, Callable[[str], Any] | None]:
    """`parsers` after one more file: `int`, then `float`, then None for text."""
    for cells in sheet.cells():
        for column, texts in cells.items():
            if not parsers.setdefault(column, int):
                continue
            rest = [text for text in set(texts) if not _WHOLE.fullmatch(text) and text.strip()]
            odd = [text for text in rest if not _NUMBER.fullmatch(text)]
            if not all(map(_NUMBER_WITH_COMMA.fullmatch, odd)):
                parsers[column] = None
            elif rest:
                parsers[column] = float
                if odd:
                    commas.setdefault(column, f"{sheet.file.name}: {min(odd)!r}")
    return parsers
