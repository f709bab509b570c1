"""Reading a table: Parquet, CSV, TSV, JSON Lines, or one that is in memory.

pyarrow is imported where it is used, since that takes longer than most commands do.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from itertools import chain, islice
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from indexer.errors import SourceError, reason
from indexer.storage.stream import Origin

# Some rows, by column. The column that rows are matched on holds text.
Chunk: TypeAlias = dict[str, Sequence[Any]]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|")  # which has no name in a CSV file
_ROWS_PER_CHUNK = 8192


def read_files(files: Sequence[Origin], on: str) -> Iterator[Iterator[Chunk]]:
    """The rows of each file. Exhaust one before the next."""
    sheets = {file: Csv.of(file, on) for file in files if _is_csv(file)}
    kinds = _column_kinds(sheets.values(), on) if sheets else {}
    for file in files:
        if file in sheets:
            yield _read_csv(sheets[file], on, kinds)
        elif _stem(file).endswith(_JSON_SUFFIXES):
            yield _read_json_lines(file, on)
        else:
            yield _read_parquet(file, on)


def in_memory(data: Any) -> tuple[Any, str]:
    """A DataFrame or an Arrow table as the latter, and a hash of what it holds."""
    import pyarrow as pa

    try:
        if isinstance(data, Mapping):
            data = {name: _as_column(values) for name, values in data.items()}
        table = pa.table(data)
    except (TypeError, ValueError, pa.ArrowException) as error:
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
    is_plain = _is_csv(file) and not file.name.lower().endswith(".gz")
    return is_plain and file.read(file.size - 1, 1) not in b"\r\n"


def _stem(file: Origin) -> str:
    return file.name.lower().removesuffix(".gz")


def _is_csv(file: Origin) -> bool:
    if not file.size:
        raise _empty(file)
    head = file.read(0, min(4, file.size))
    if head == b"PK\3\4":
        raise SourceError(f"{file.name}: a workbook or a zip is not read; save the sheet as CSV")
    return head != b"PAR1" and not _stem(file).endswith((".parquet", *_JSON_SUFFIXES))


def _empty(file: Origin) -> SourceError:
    return SourceError(f"{file.name}: the file is empty")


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


@contextmanager
def _open_text(file: Origin) -> Iterator[IO[str]]:
    """UTF-8, which may be gzipped, with its line endings as they are."""
    binary: Any = file.as_file()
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


# JSON Lines


def _read_json_lines(file: Origin, on: str) -> Iterator[Chunk]:
    """Not by `pyarrow.json`, which rounds large integers, and takes some text for times."""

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
    with _open_text(file) as lines:
        rows = (parse(number, line) for number, line in enumerate(lines, 1) if line.strip())
        while some := list(islice(rows, _ROWS_PER_CHUNK)):
            columns = dict.fromkeys(chain.from_iterable(some))
            seen |= columns
            key = spelling_of(on, list(columns))
            chunk: Chunk = {c: [row.get(c) for row in some] for c in columns if c != key}
            yield chunk | {on: [_as_key(row.get(key)) for row in some]}
    if not seen:
        raise _empty(file)
    _checked_columns(file.name, list(seen), on)


# CSV and TSV

_DELIMITERS = ",;\t|"
_DELIMITER_LINE = re.compile(r'"?sep=([!#-~\t])"?[,;\s]*', re.IGNORECASE)  # as Excel reads it
_LINES_FOR_A_TITLE = 20
_BLOCK = 1 << 20
_LONGEST_ROW = 16 << 20


class _MalformedError(SourceError):
    """Text that does not split into rows of one length."""


class Csv(NamedTuple):
    """A file of delimited text, and how to read it."""

    file: Origin
    columns: list[str]
    header_line: int
    delimiter: str
    is_spaced: bool  # whether spaces follow each delimiter
    is_quoted: bool = True

    @classmethod
    def of(cls, file: Origin, on: str) -> "Csv":
        """The delimiter is the one that makes `on` a column."""
        with _open_text(file) as text:
            lines = enumerate(iter(partial(text.readline, _LONGEST_ROW), ""), 1)
            filled = (line for line in lines if line[1].strip(_DELIMITERS + ' "\r\n'))
            first = list(islice(filled, _LINES_FOR_A_TITLE))
        delimiters = _DELIMITERS
        if first and (stated := _DELIMITER_LINE.fullmatch(first[0][1])):
            delimiters, first = stated[1], first[1:]
        if not first:
            raise _empty(file)
        if "\0" in first[0][1]:
            raise SourceError(f"{file.name}: its encoding is not UTF-8; save it as UTF-8")

        def as_header(line: str) -> tuple[bool, str, list[str]]:
            splits = ((delimiter, _split(line, delimiter)) for delimiter in delimiters)
            choices = ((spelling_of(on, names) in names, d, names) for d, names in splits)
            return max(choices, key=lambda choice: (choice[0], len(choice[2])))

        header_line, header = first[0]
        has_key, delimiter, names = as_header(header)
        for number, line in () if has_key else first:
            if as_header(line)[0]:
                raise SourceError(
                    f"{file.name}: the header is on line {number}, under a title "
                    f"({header.strip():.60}); remove what stands above the header"
                )
        columns = _checked_columns(file.name, names, on)
        sheet = cls(file, columns, header_line, delimiter, f"{delimiter} " in header)
        # Many writers of TSV quote nothing. Quotes are then text, if they do not pair up or if
        # they would join lines that are each a whole row.
        unquoted = sheet._replace(is_quoted=False)
        rows = unquoted._row_count() if delimiter == "\t" else None
        return unquoted if rows and rows != sheet._row_count() else sheet

    def cells(self) -> Iterator[dict[str, Any]]:
        """Some rows at a time, as an Arrow array of text for each column. None is blank."""
        import pyarrow.compute as pc

        for table in self._tables():
            is_filled = reduce(pc.or_, (pc.match_substring_regex(c, r"\S") for c in table.columns))
            yield dict(zip(self.columns, table.filter(is_filled).columns, strict=True))

    def _row_count(self) -> int | None:
        with suppress(_MalformedError):
            return sum(map(len, self._tables()))
        return None

    def _tables(self) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.csv

        names = list(map(str, range(len(self.columns))))
        as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        uneven: list[Any] = []

        def skip(row: Any) -> str:
            if row.text.strip(f'{self.delimiter}" \t'):
                uneven.append(row)
            return "skip"

        dialect = pa.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char=self.is_quoted and '"',
            newlines_in_values=True,
            invalid_row_handler=skip,
        )
        for first_line, block in self._blocks():
            data = block.encode()
            whole = pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data))
            table = pa.csv.read_csv(pa.py_buffer(data), whole, dialect, as_text)
            for row in uneven:
                found = re.search(rf"(?<![^\r\n]){re.escape(row.text)}[\r\n]", block)
                raise self._malformed(
                    first_line + _count_lines(block[: found.start() if found else 0]),
                    f"it has {row.actual_columns} cells, but the header has {len(names)}. A value "
                    f"that holds {self.delimiter!r}, as a decimal comma may, must be in quotes",
                )
            yield table

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """Whole rows, with their first line. pyarrow would let a stray quote swallow rows."""
        ends, spaces = re.escape(self.delimiter) + r"\r\n", " *(?! )" if self.is_spaced else ""
        value = rf'(?!")[^{ends}]*|"[^"]*(?:""[^"]*)*"' if self.is_quoted else f"[^{ends}]*"
        cell = f"{spaces}((?:{value})[{ends}])"
        line, rest = self.header_line + 1, ""
        with _open_text(self.file) as text:
            for _ in range(self.header_line):
                text.readline()
            while len(rest) < _LONGEST_ROW and (more := text.read(_BLOCK) + text.readline()):
                block, rest = rest + more + ("" if more[-1] in "\r\n" else "\n"), ""
                if '"' in block and (rows := re.match(rf"(?:{cell})*(?<![^\r\n])", block)):
                    block, rest = rows[0], block[rows.end() :]
                if block.strip():
                    yield line, re.sub(cell, r"\1", block) if spaces else block
                line += _count_lines(block)
        if rest:
            cause = 'a cell that starts with a quote must end with one; write "" for one within it'
            raise self._malformed(line, cause)

    def _malformed(self, line: int, cause: str) -> SourceError:
        return _MalformedError(f"{self.file.name}: line {line}: {cause}")


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # a cell is too long to be a name
        (names,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [name.strip() for name in names]
    return []


def _count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


# What the text in a cell stands for. pyarrow's own guesses drop leading zeros, round large
# integers, and differ from one block to the next.

_WHOLE = "(?:0|[1-9][0-9]{0,99})"
_UNSIGNED = rf"(?:{_WHOLE}(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{{1,3}})?"
_WITH_COMMA = r"[0-9]+(?:(?:\.[0-9]{3})*,[0-9]+(?:e[-+]?[0-9]+)?|(?:,[0-9]{3})+(?:\.[0-9]+)?)"
_WITH_SPACES = "[0-9]{1,3}(?:[ \xa0\u202f][0-9]{3})+(?:[.,][0-9]+)?"
_FOR_PEOPLE = "[-+\N{MINUS SIGN}]?[$€£¥]?[ \xa0\u202f]?{}[ \xa0\u202f]?[%$€£¥]?"
# The first that fits a cell is its kind, and any other cell is a word.
_KINDS = {
    "whole": f"[-+]?{_WHOLE}",
    "fraction": f"[-+]?(?:{_UNSIGNED}|inf|infinity)",
    "truth": "true|false",
    "missing": r"|n/a|<na>|[-+]?nan|\\n|#n/?[advb]|#[a-z/0]{3,8}[!?]|err:5[0-9]{2}",
    "missing or word": "na|none|null",  # NA is also a country
    "formatted": _FOR_PEOPLE.format(f"(?:{_UNSIGNED}|{_WITH_SPACES})"),
    "comma": _FOR_PEOPLE.format(_WITH_COMMA),
}
_NUMBERS = {"whole", "fraction", "truth"}
_MISSING = {"missing", "missing or word"}
_ANY_KIND = "|".join(f"({pattern})" for pattern in _KINDS.values())


def _column_kinds(sheets: Iterable[Csv], on: str) -> dict[str, dict[str, str]]:
    """The kinds of cell that each column has in any of the files, with an example of each."""
    import pyarrow.compute as pc

    kinds = defaultdict[str, dict[str, str]](dict)
    for sheet in sheets:
        for column, cells in chain.from_iterable(some.items() for some in sheet.cells()):
            if column == on or "word" in kinds[column]:
                continue
            rest = pc.utf8_trim_whitespace(cells)
            for kind, pattern in (_KINDS | {"word": "(?s).*"}).items():
                fits = pc.match_substring_regex(rest, f"^(?:{pattern})$", ignore_case=True)
                if found := rest.filter(fits):
                    kinds[column].setdefault(kind, f"{sheet.file.name}: {found[0].as_py()!r}")
                    rest = rest.filter(pc.invert(fits))
    for column, examples in kinds.items():
        if "comma" in examples and "word" not in examples:
            raise SourceError(
                f"{examples['comma']} in the column {column!r} has a decimal comma, or one between "
                "thousands. Write numbers as in 1234.5; if these are text, attach JSON Lines or "
                "Parquet"
            )
    return kinds


def _read_csv(sheet: Csv, on: str, kinds: dict[str, dict[str, str]]) -> Iterator[Chunk]:
    yield dict.fromkeys(sheet.columns, ())
    for cells in sheet.cells():
        keys = [text.strip() or None for text in cells.pop(on).to_pylist()]
        yield {on: keys} | {
            c: _values(texts.to_pylist(), set(kinds[c])) for c, texts in cells.items()
        }


def _values(texts: list[str], kinds: set[str]) -> list[Any]:
    is_text = kinds - _NUMBERS - _MISSING or ("missing or word" in kinds and not kinds & _NUMBERS)
    if is_text:
        return [text or None for text in texts]
    parse = _number if "fraction" in kinds else int
    if kinds <= {"whole", "fraction"}:
        return list(map(parse, texts))
    marks: dict[str, int | None] = {}
    for text in set(texts):
        if (kind := _kind(text)) in _MISSING or kind == "truth":
            marks[text] = None if kind in _MISSING else int(text.strip().lower() == "true")
    return [marks[text] if text in marks else parse(text) for text in texts]


def _number(text: str) -> float:
    """An integer stays one if a float would round it."""
    number = float(text)
    whole = abs(number) >= 1 << 53 and re.fullmatch(r"\s*([-+]?[0-9]+)(?:\.0*)?\s*", text)
    return int(whole[1]) if whole else number


def _kind(text: str) -> str:
    found = re.fullmatch(_ANY_KIND, text.strip(), re.IGNORECASE)
    return list(_KINDS)[found.lastindex - 1] if found and found.lastindex else "word"
