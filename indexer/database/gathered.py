"""For a user's SQL over segments: one file in the cache, with just the columns that it names."""

import json
import os
import sqlite3
from collections.abc import Collection
from contextlib import closing, suppress
from importlib import resources
from pathlib import Path

import xxhash

from indexer.database.catalog import Catalog
from indexer.database.connection import (
    STEPS_BETWEEN_PAUSES,
    Database,
    attach_as,
    fork_gate,
    pause_for_forks,
    uri,
)
from indexer.errors import QueryError, reason
from indexer.storage.cache import Cache
from indexer.storage.locks import locked

_KEPT_FILES = 4
_OF_RECORDS = {"key": ("alias", "key"), "size": ("size",), "members": ("key", "layout", "spans")}


def gathered_tables(catalog: Catalog, names: Collection[str]) -> tuple[Path | None, bool]:
    """The file, if these columns and views need any, and whether it has `records`."""
    places = catalog.column_tables[0].places
    wanted = {
        "records": sorted({column for name in names for column in _OF_RECORDS.get(name, ())}),
        "column_values": sorted(f"c{places[name]}" for name in names if name in places),
    }
    tables = {table: columns for table, columns in wanted.items() if columns}
    if not tables or not catalog.segments:
        return None, False
    key = json.dumps([tables, [segment.row for segment in catalog.segments.all]])
    path = Cache("gathered").folder / f"{xxhash.xxh3_128_hexdigest(key.encode())}.sqlite"
    try:
        with locked(path.with_suffix(".lease")):
            if not path.exists():
                _write(catalog, tables, path)
            path.touch()
    except (OSError, sqlite3.OperationalError) as error:
        cause = f"cannot gather the query's columns in {path.parent}: {reason(error)}"
        raise QueryError(f"{catalog.path}: {cause}") from None
    return path, "records" in tables


def members_view() -> str:
    """The statement that makes it, over the gathered records."""
    schema = resources.files("indexer.database").joinpath("schema.sql").read_text()
    return schema[schema.index("CREATE VIEW members") :].replace("VIEW", "TEMP VIEW", 1)


def _write(catalog: Catalog, tables: dict[str, list[str]], path: Path) -> None:
    with suppress(OSError):  # a query that has one open goes on reading it
        for old in sorted(path.parent.glob("*.sqlite"), key=os.path.getmtime)[: 1 - _KEPT_FILES]:
            old.unlink()
    (draft := path.with_suffix(".draft")).unlink(missing_ok=True)
    draft.touch(0o600)
    with fork_gate(), closing(sqlite3.connect(uri(draft, "nolock=1"), uri=True)) as db:
        db.set_progress_handler(pause_for_forks, STEPS_BETWEEN_PAUSES)
        db.execute("PRAGMA journal_mode = OFF")
        for table, columns in tables.items():
            typed = (f"{name} TEXT" if name in ("alias", "key") else name for name in columns)
            db.execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, {', '.join(typed)})")
        for segment in catalog.segments or ():
            _copy(db, segment, tables)
        db.commit()
    draft.replace(path)


def _copy(db: sqlite3.Connection, segment: Database, tables: dict[str, list[str]]) -> None:
    segment.check_intact()
    attach_as(db, "segment", segment)
    for table, columns in tables.items():
        select = f"SELECT id + ?, {', '.join(columns)} FROM segment.{table}"
        db.execute(f"INSERT INTO main.{table} {select}", (segment.shift,))
