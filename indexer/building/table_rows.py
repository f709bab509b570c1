"""What the readers of every kind of table share: lines, a header, and rows in chunks."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, TypeAlias

from indexer.errors import SourceError, reason
from indexer.storage.stream import Origin, StreamFile

# Some rows, by column. The column that rows are matched on holds text.
Chunk: TypeAlias = dict[str, Sequence[Any]]

ROWS_PER_CHUNK = 8192


def spelling_of(on: str, columns: Sequence[str]) -> str:
    """The name that `on` has among `columns`. Capitals count only if they tell two apart."""
    alike = [column for column in columns if column.lower() == on.lower()]
    return alike[0] if len(alike) == 1 else on


def with_spelling(on: str, columns: Sequence[str]) -> list[str]:
    theirs = spelling_of(on, columns)
    return [on if column == theirs else column for column in columns]


def empty_file(file: Origin) -> SourceError:
    return SourceError(f"{file.name}: the file is empty")


def require_columns(name: str, columns: Sequence[str], on: str) -> None:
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


def in_chunks(rows: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, ROWS_PER_CHUNK)), [])


@contextmanager
def text_lines(file: Origin) -> Iterator[IO[str]]:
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
