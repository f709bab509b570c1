"""Reading CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from indexer.building.cell_types import ColumnType
from indexer.building.table_rows import (
    Chunk,
    empty_file,
    in_chunks,
    require_columns,
    text_lines,
    with_spelling,
)
from indexer.errors import SourceError
from indexer.storage.stream import Origin

_Types: TypeAlias = defaultdict[str, ColumnType]

_DELIMITERS = ",;\t|"
_DELIMITER_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)  # as Excel reads it
_LINES_FOR_A_TITLE = 20
_LONGEST_CELL = 16 << 20


class _MalformedError(SourceError):
    """Text that does not split into rows of one length."""


class Spreadsheet(NamedTuple):
    """A file of delimited text, and how to read it."""

    file: Origin
    dialect: dict[str, Any]
    columns: list[str]
    header_rows: int

    @classmethod
    def of(cls, file: Origin, on: str) -> "Spreadsheet":
        """The delimiter is the one that makes `on` a column."""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        with text_lines(file) as lines:
            numbered = enumerate(iter(partial(lines.readline, _LONGEST_CELL), ""), 1)
            filled = (line for line in numbered if line[1].strip(_DELIMITERS + ' "\r\n'))
            first = list(islice(filled, _LINES_FOR_A_TITLE))
        stated = _DELIMITER_LINE.fullmatch(first[0][1]) if first else None
        if stated:
            del first[0]
        if not first:
            raise empty_file(file)
        if "\0" in first[0][1]:
            raise SourceError(f"{file.name}: its encoding is not UTF-8; save it as UTF-8")
        delimiters = stated[1] if stated else _DELIMITERS

        def header(line: str) -> tuple[str, list[str]]:
            readers = {
                d: csv.reader([line], delimiter=d, skipinitialspace=True) for d in delimiters
            }
            choices = [
                (d, with_spelling(on, [cell.strip() for cell in next(rows)]))
                for d, rows in readers.items()
            ]
            return max(choices, key=lambda choice: (on in choice[1], len(choice[1])))

        delimiter, columns = header(first[0][1])
        for number, line in first[1:] if on not in columns else ():
            if on in header(line)[1]:
                raise SourceError(
                    f"{file.name}: the header is on line {number}, under a title "
                    f"({first[0][1].strip():.60}); remove what stands above the header"
                )
        require_columns(file.name, columns, on)
        is_spaced = f"{delimiter} " in first[0][1]
        dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
        return cls(file, dialect, columns, 2 if stated else 1)

    def cells(self) -> Iterator[dict[str, tuple[str, ...]]]:
        with text_lines(self.file) as lines:
            reader = csv.reader(lines, **self.dialect)
            width = len(self.columns)

            def fitted(row: list[str]) -> list[str]:
                if len(row) < width or any(row[width:]):
                    raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                return row[:width]

            filled = (row for row in reader if "".join(row).strip())
            rows = (
                row if len(row) == width else fitted(row)
                for row in islice(filled, self.header_rows, None)
            )
            try:
                for some in in_chunks(rows):
                    yield dict(zip(self.columns, zip(*some, strict=True), strict=True))
            except csv.Error as error:
                raise _MalformedError(
                    f"{self.file.name}: line {reader.line_num}: {error}. A value that holds "
                    f"{self.dialect['delimiter']!r}, as a decimal comma may, must be in quotes"
                ) from None

    def chunks(self, on: str, types: _Types) -> Iterator[Chunk]:
        yield dict.fromkeys(self.columns, ())
        for cells in self.cells():
            keys = [text.strip() or None for text in cells.pop(on)]
            yield {on: keys} | {name: types[name].values(texts) for name, texts in cells.items()}


def column_types(sheets: Iterable[Spreadsheet], on: str) -> _Types:
    """Each column has one type in all the files. This also settles how each TSV file is quoted."""
    types: _Types = defaultdict(ColumnType)
    for sheet in sheets:
        if sheet.dialect["delimiter"] == "\t":
            types = _with_tsv(types, sheet, on)
        else:
            _see(types, sheet, on)
    for column, found in types.items():
        found.refuse_commas(column)
    return types


def _with_tsv(before: _Types, sheet: Spreadsheet, on: str) -> _Types:
    """Many writers of TSV quote nothing, so a quote may be part of a value.

    It is, if the file cannot be read otherwise, or if quotes would join lines that are whole rows.
    """
    types = deepcopy(before)
    with suppress(_MalformedError):
        joins_lines = _see(types, sheet, on)
        if not joins_lines or not _has_a_row_on_each_line(sheet):
            return types
    sheet.dialect["quoting"] = csv.QUOTE_NONE
    _see(before, sheet, on)
    return before


def _see(types: _Types, sheet: Spreadsheet, on: str) -> bool:
    """Says whether any cell has both a line break and a tab, as rows that quotes joined have."""
    joins_lines = False
    for cells in sheet.cells():
        for column, texts in cells.items():
            if column != on:
                types[column].see(texts, sheet.file.name)
            if not joins_lines and "\t" in "".join(texts):
                joins_lines = any("\t" in text and ("\n" in text or "\r" in text) for text in texts)
    return joins_lines


def _has_a_row_on_each_line(sheet: Spreadsheet) -> bool:
    try:
        deque(sheet._replace(dialect=sheet.dialect | {"quoting": csv.QUOTE_NONE}).cells(), 0)
    except _MalformedError:
        return False
    return True
