"""What could become columns: the keys inside JSON fields, and tables beside the shards.

These are hints, so a shard or folder that fails or is slow to answer is passed over.
"""

import glob
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from indexer.building.columns import RESERVED_NAMES
from indexer.decoders.table import is_json, plain_parser
from indexer.errors import TdfsError
from indexer.oddities import Oddity
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.storage.listing import source_path
from indexer.storage.locations import is_local, public
from indexer.tables import TABLE_SUFFIXES

_PATIENCE_SECONDS = 2
_SAMPLED_SHARDS, _SAMPLES_OF_EACH = 4, 4
_LARGEST_JSON = 1 << 20
_DEEPEST_KEY = 4
_MOST_FOLDERS = 16
_DIGITS = re.compile("[0-9]+")

_Found = TypeVar("_Found")


class Prospects(NamedTuple):
    """What `tdfs info` offers to attach."""

    json_keys: dict[str, list[str]]  # by field, with nested keys joined by dots
    unattached_tables: list[str]  # files and globs

    def example_column(self, columns: Mapping[str, str]) -> str | None:
        """NAME=FIELD for one of the keys that is not among these columns."""
        taken = {name.lower() for name in (*RESERVED_NAMES, *columns)}
        for field, keys in self.json_keys.items():
            for key in keys:
                name, spec = re.sub(r"\W", "_", key), f"{field}.{key}"
                is_free = name.lower() not in taken and spec not in columns.values()
                if is_free and name.isidentifier():
                    return f"{name}={spec}"
        return None


def find_prospects(shards: OpenShards) -> Prospects:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    has_json = any(map(is_json, shards.catalog.fields))
    sampled = _sampled_shards(shards) if has_json else []
    keys = [_in_background(partial(_json_keys, shards, number)) for number in sampled]
    tables = _in_background(partial(_unattached_tables, shards))
    by_field: dict[str, list[str]] = {}
    for field, key in dict.fromkeys(pair for wait in keys for pair in wait(deadline)):
        by_field.setdefault(field, []).append(key)
    return Prospects(by_field, tables(deadline))


def _in_background(search: Callable[[], Iterator[_Found]]) -> Callable[[float], list[_Found]]:
    """Gives a function that waits until a deadline at most, for what has been found by then."""
    found: list[_Found] = []

    def collect() -> None:
        with suppress(TdfsError, OSError):
            for item in search():
                found.append(item)

    def wait(deadline: float) -> list[_Found]:
        thread.join(max(0, deadline - time.monotonic()))
        return list(found)

    thread = threading.Thread(target=collect, daemon=True)  # which the program does not wait for
    thread.start()
    return wait


def _sampled_shards(shards: OpenShards) -> list[int]:
    """Some from all over, but none that would have to be decompressed whole."""
    cheap = [
        number
        for number, row in enumerate(shards.catalog.shards())
        if row.samples and Oddity.INFLATED_INTO_CACHE not in row.oddity_counts()
    ]
    return cheap[:: max(1, -(-len(cheap) // _SAMPLED_SHARDS))]


def _json_keys(shards: OpenShards, number: int) -> Iterator[tuple[str, str]]:
    start, stop = shards.catalog.starts[number : number + 2]
    numbers = np.arange(start, min(stop, start + _SAMPLES_OF_EACH))
    for fields, rows, offsets, sizes in locate(shards.catalog, numbers, with_keys=False).groups:
        for column, field in enumerate(fields):
            if not (is_json(field) and (parse := plain_parser(field))):
                continue
            spans = rows.tolist(), offsets[:, column].tolist(), sizes[:, column].tolist()
            for row, offset, size in zip(*spans, strict=True):
                raw = shards[number].read(row, offset, size) if size <= _LARGEST_JSON else b""
                with suppress(Exception):  # `tdfs verify --decode` reports these
                    yield from (("/".join(field.name), key) for key in _keys_in(parse(raw)))


def _keys_in(value: Any, depth: int = 1) -> Iterator[str]:
    """A key with a dot of its own is left out, since no column can name it."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        if "." not in key:
            nested = list(_keys_in(inner, depth + 1)) if depth < _DEEPEST_KEY else []
            yield from [f"{key}.{rest}" for rest in nested] or [key]


def _unattached_tables(shards: OpenShards) -> Iterator[str]:
    catalog = shards.catalog
    locations = list(map(shards.location, catalog.shards()))
    known = {*locations, *(file.location for table in catalog.tables for file in table.files)}
    for folder in islice(dict.fromkeys(at.rpartition("/")[0] for at in locations), _MOST_FOLDERS):
        series: dict[str, list[str]] = {}
        for child in source_path(folder or "/", shards.access).children():
            name = child.location.rpartition("/")[2]
            if name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES) and name[0] != ".":
                series.setdefault(_DIGITS.sub("0", name), []).append(child.location)
        for name, files in sorted(series.items()):
            fresh = sorted(file for file in files if file not in known)
            if len(fresh) == len(files) > 1 and not folder.startswith("http"):  # which has no globs
                escaped = glob.escape(folder) if is_local(folder) else public(folder)
                yield f"{escaped}/{_DIGITS.sub('[0-9]*', glob.escape(name))}"
            else:
                yield from map(public, fresh)
