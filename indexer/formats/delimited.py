"""CSV and TSV, as shards and as tables to attach. A row is a sample, and the header names fields.

pyarrow splits rows into cells. It is imported where it is used, since that takes long.
"""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from indexer.batch import positions_by_value
from indexer.errors import SourceError
from indexer.formats.base import Scan, ScanStream, json_array, json_in
from indexer.formats.lines import (
    NOT_UTF8,
    Block,
    LineFormat,
    LineReader,
    LineScanner,
    TextFile,
    split_lines,
)
from indexer.options import BuildOptions
from indexer.schema import EXACT_IN_A_FLOAT, Field, Integers, Kind
from indexer.storage.extents import ShardStream

# For each column, the kinds of cell that it has, with an example of each.
CellKinds: TypeAlias = defaultdict[str, dict[str, str]]

_DELIMITERS = ",;\t|"
_DELIMITER_LINE = re.compile(r'"?sep=([!#-~\t])"?[,;\s]*', re.IGNORECASE)  # as Excel reads it
_LINES_FOR_A_TITLE = 20
_OPEN_QUOTE = 'a cell that starts with a quote must end with one; write "" for one within it'


class Delimited(LineFormat):
    name, label = "csv", "CSV"
    suffixes = (".csv", ".tsv")
    options = ("names",)

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        scanner, file, kinds = LineScanner(stream), TextFile.of(stream), CellKinds(dict)
        dialect = CsvDialect.of(file, names=options.format_options.get("names"))
        for block in dialect.blocks(file):
            cells, failures = dialect.cells(block.rows)
            scanner.add(block, failures)
            add_cell_kinds(kinds, cells)
        if "" in dialect.columns[1:] and kinds[""].keys() - _MISSING:  # the first is pandas's index
            cause = f"line {dialect.header_line} does not name every column, so it may be a title"
            raise SourceError(cause, shard=file.name, remedy="Remove it, or add the names.")
        fields = (field_of(name, kinds[name].keys()) for name in dialect.columns if name)
        scan = scanner.finish({field: None for field in fields if field})
        scan.arrays["dialect"] = json_array(dialect[1:])
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":
        return _Reader(stream, scan)

    def common(self, fields: Collection[Field]) -> Field:
        order = [Kind.TEXT, "float64", Kind.VALUE, "int64", "bool"]
        return min(fields, key=lambda field: order.index(field.dtype or field.kind))


class _Reader(LineReader):
    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        super().__init__(stream, scan)
        self._dialect = CsvDialect(stream.name, *json_in(scan.arrays["dialect"]))

    @classmethod
    def parsed(
        cls, readers: Sequence[Self], rows: Integers, data: list[bytes], fields: Sequence[Field]
    ) -> Iterable[list[Any]]:
        texts = {field: [""] * len(rows) for field in fields}
        for _, positions in positions_by_value(np.array(list(map(id, readers)))):
            own, reader = positions.tolist(), readers[positions[0]]
            cells, failures = reader._dialect.cells(
                [reader._dialect.split(data[at])[0] for at in own]
            )
            for at, cause in failures.items():
                raise reader.bad_line(rows.item(own[at]), cause)
            for field in reader.fields.intersection(fields):
                for at, text in zip(own, cells[field.name[0]].to_pylist(), strict=True):
                    texts[field][at] = text
        return [cell_values(texts[field], field) for field in fields]


class CsvDialect(NamedTuple):
    """How to read one file."""

    name: str
    columns: list[str]
    header_line: int
    delimiter: str
    is_spaced: bool  # whether spaces follow each delimiter
    is_quoted: bool = True

    @classmethod
    def of(cls, file: TextFile, on: str = "", names: Sequence[str] | None = None) -> "CsvDialect":
        """The delimiter is the one that makes `on` a column. With `names` there is no header."""
        first, delimiters = _first_lines(file), _DELIMITERS
        if first and (stated := _DELIMITER_LINE.fullmatch(first[0][1])):
            delimiters, first = stated[1], first[1:]
        if not first:
            raise SourceError("the file is empty", shard=file.name)
        usual = "\t" if ".tsv" in file.name.lower()[-9:] else ""

        def fit(line: str, delimiter: str) -> tuple[int, bool, int]:
            cells = _split(line, delimiter)
            fitting = int(bool(on) and on.lower() in map(str.lower, cells))
            if names:
                fitting = sum(len(_split(row, delimiter)) == len(names) for _, row in first)
            return fitting, delimiter == usual, len(cells)

        def is_header(line: tuple[int, str]) -> bool:
            return any(fit(line[1], delimiter)[0] for delimiter in delimiters)

        header_line, header = first[0]
        delimiter = max(delimiters, key=partial(fit, header))
        columns = list(map(str, names or _split(header, delimiter)))
        if names:
            header_line -= 1
        elif not on and columns and _kind(columns[0]) in ("whole", "fraction"):
            raise SourceError(
                f"its first line is no header ({header.strip():.60})",
                shard=file.name,
                remedy="Name the columns, as with format_options={'names': ['label', 'text']}.",
            )
        elif (below := next(filter(is_header, first), first[0])[0]) != header_line:
            raise SourceError(
                f"the header is on line {below}, under a title ({header.strip():.60}); "
                "remove what stands above the header",
                shard=file.name,
            )
        if repeated := [name for name, count in Counter(columns).items() if name and count > 1]:
            raise SourceError(f"two columns are called {repeated[0]!r}", shard=file.name)
        is_spaced = not names and f"{delimiter} " in header
        dialect = cls(file.name, columns, header_line, delimiter, is_spaced)
        return dialect._quoted_or_not(file) if delimiter in "\t|" else dialect

    def blocks(self, file: TextFile) -> Iterator[Block]:
        blank = re.compile(rb'(?:[\s%b]|"\s*"(?!"))*+' % re.escape(self.delimiter.encode()))
        for block in file.blocks(self.split, blank.fullmatch, self.header_line):
            if not re.fullmatch(self._row, block.rows[-1].rstrip(b"\r\n") + b"\n"):
                raise SourceError(f"line {block.lines[-1]}: {_OPEN_QUOTE}", shard=self.name)
            yield block

    def split(self, data: bytes) -> list[bytes]:
        """Into rows, and then whatever is left. pyarrow would let a stray quote swallow rows."""
        if self.is_quoted and b'"' in data:
            return re.findall(self._row + rb"|(?s:.+)", data)
        return split_lines(data)

    def cells(self, rows: list[bytes]) -> tuple[dict[str, Any], dict[int, str]]:
        """An Arrow array of text for each column, and why any rows are left out, by place."""
        import pyarrow as pa
        import pyarrow.csv

        def skip(row: Any) -> str:
            failures[row.number - 1] = (
                f"it has {row.actual_columns} cells, but the header has {len(names)}. A value "
                f"that holds {self.delimiter!r}, as a decimal comma may, must be in quotes"
            )
            return "skip"

        names, failures = list(map(str, range(len(self.columns)))), dict[int, str]()
        data = b"\n".join([b"", *(row.rstrip(b"\r\n") for row in rows), b""])
        if self.is_spaced:
            ends = re.escape(self.delimiter.encode()) + rb"\r\n"
            data = re.sub(rb" *+(%b[%b])" % (self._cell, ends), rb"\1", data)
        _decoded(data, self.name)
        table = pa.csv.read_csv(
            pa.py_buffer(data[1:]),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pa.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=self.is_quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=skip,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return dict(zip(self.columns, table.columns, strict=True)), failures

    @property
    def _cell(self) -> bytes:
        plain = rb"[^%b\r\n]*+" % re.escape(self.delimiter.encode())
        return rb'(?:(?!")%b|"[^"]*+(?:""[^"]*+)*+")' % plain if self.is_quoted else plain

    @property
    def _row(self) -> bytes:
        cell = b" *+" * self.is_spaced + self._cell
        return rb"%b(?:%b%b)*+(?:\r\n?|\n)" % (cell, re.escape(self.delimiter.encode()), cell)

    def _quoted_or_not(self, file: TextFile) -> "CsvDialect":
        """Many writers of TSV quote nothing.

        Quotes are then text, if they do not pair up or would join lines that are each a whole row.
        """

        def tally(dialect: CsvDialect) -> tuple[int, int]:
            found = [(len(dialect.cells(b.rows)[1]), len(b.rows)) for b in dialect.blocks(file)]
            return sum(bad for bad, _ in found), sum(rows for _, rows in found)

        if not any(b'"' in chunk for chunk in file.chunks()):
            return self
        unquoted = self._replace(is_quoted=False)
        bad, rows = tally(unquoted)
        with suppress(SourceError):
            bad_if_quoted, rows_if_quoted = tally(self)
            return unquoted if bad <= bad_if_quoted and rows != rows_if_quoted else self
        return unquoted


def _first_lines(file: TextFile) -> list[tuple[int, str]]:
    blocks = file.blocks(is_blank=lambda line: not line.strip(b',;\t| "\r\n'))
    lines = chain.from_iterable(zip(b.lines.tolist(), b.rows, strict=True) for b in blocks)
    return [(n, _decoded(line, file.name)) for n, line in islice(lines, _LINES_FOR_A_TITLE)]


def _decoded(data: bytes, shard: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        near = data[max(0, error.start - 20) : error.end + 20]
        raise SourceError(f"{NOT_UTF8} (near {near!r})", shard=shard) from None


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # a cell is too long to be a name
        (names,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [name.strip() for name in names]
    return []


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
_DTYPES = {"fraction": "float64", "whole": "int64", "truth": "bool"}
_NUMBERS = {*_DTYPES, "huge"}  # the last is a whole number that is no int64
_MISSING = {"missing", "missing or word"}
_ANY_KIND = "|".join(f"({pattern})" for pattern in _KINDS.values())


def add_cell_kinds(kinds: CellKinds, cells: Mapping[str, Any]) -> None:
    import pyarrow.compute as pc

    for column in (column for column in cells if "word" not in kinds[column]):
        rest = pc.utf8_trim_whitespace(cells[column])
        for kind, pattern in (_KINDS | {"word": "(?s).*"}).items():
            fits = pc.match_substring_regex(rest, f"^(?:{pattern})$", ignore_case=True)
            if found := rest.filter(fits):
                kinds[column].setdefault(kind, found[0].as_py())
                rest = rest.filter(pc.invert(fits))
                long = found.filter(pc.match_substring_regex(found, "[0-9]{19}"))
                if kind == "whole" and any(abs(int(n)) >= 1 << 63 for n in long.to_pylist()):
                    kinds[column].setdefault("huge", "")


def field_of(name: str, kinds: Collection[str]) -> Field | None:
    """For a column with these kinds of cell. None if it has no values."""
    has_words = any(kind not in _NUMBERS | _MISSING for kind in kinds)
    if has_words or ("missing or word" in kinds and _NUMBERS.isdisjoint(kinds)):
        return Field((name,), Kind.TEXT)
    if "huge" in kinds and "fraction" not in kinds:
        return Field((name,), Kind.VALUE)
    dtypes = [dtype for kind, dtype in _DTYPES.items() if kind in kinds]
    return Field((name,), Kind.NUMBERS, dtypes[0]) if dtypes else None


def cell_values(texts: list[str], field: Field | None) -> list[Any]:
    if field and field.kind == Kind.TEXT:
        return [text or None for text in texts]
    parse = _float if field and field.dtype == "float64" else int

    def value(text: str) -> float | None:
        try:
            return parse(text)
        except ValueError:
            if (kind := _kind(text)) == "truth":
                return int(text.strip().lower() == "true")
            if kind in _MISSING:
                return None
            raise

    with suppress(ValueError):  # most columns hold nothing but numbers
        return list(map(parse, texts))
    values = {text: value(text) for text in set(texts)}
    return list(map(values.__getitem__, texts))


def _float(text: str) -> float | None:
    """NaN is a missing value. An integer stays one if a float would round it."""
    number = float(text)
    if abs(number) < EXACT_IN_A_FLOAT:
        return number
    whole = re.fullmatch(r"\s*([-+]?[0-9]+)(?:\.0*)?\s*", text)
    return int(whole[1]) if whole else None if math.isnan(number) else number


def _kind(text: str) -> str:
    found = re.fullmatch(_ANY_KIND, text.strip(), re.IGNORECASE)
    return list(_KINDS)[found.lastindex - 1] if found and found.lastindex else "word"
