"""Columns that a writer has moved out of its files and into folders such as `label=3/`."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

from indexer.decoders import cells
from indexer.names import to_bytes
from indexer.storage.locations import is_http

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partitions_of(location: str) -> Iterator[tuple[str, str, bytes]]:
    """The name, kind and bytes of a cell for each such folder directly above a shard."""
    found: dict[str, str] = {}
    for folder in reversed(location.split("/")[:-1]):
        name, equals, value = (unquote(folder) if is_http(location) else folder).partition("=")
        if not (name and equals):
            break
        found.setdefault(unquote(name), unquote(value))
    for name, value in reversed(found.items()):
        if _INTEGER.fullmatch(value):
            yield name, "int64", int(value).to_bytes(8, "little", signed=True)
        elif value != _NULL:
            yield name, cells.TEXT, to_bytes(value)
