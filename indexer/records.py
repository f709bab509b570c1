"""The rows of the index's offset tables.

A record is a few spans of one shard: a sample, or an archive member that belongs to no sample.
Its layout says what each span is. Most records share a handful of layouts.
"""

import hashlib
import json
from typing import Any, NamedTuple, TypeAlias

from indexer.schema import Field


class Part(NamedTuple):
    """One span of a record: a field, a file in the mount, or both."""

    field: Field | None
    suffix: str = ""  # the record's key plus this is the file's path
    mode: int = 0  # 0 if the mount does not show it
    header: int = 0  # bytes of archive header before the data


Layout: TypeAlias = tuple[Part, ...]


class Link(NamedTuple):
    """What makes a part share the bytes of another member."""

    text: str  # of a symbolic link; empty for a hard link
    member: str  # path of the member that owns the bytes; empty if the link leads to none


class Record(NamedTuple):
    """A sample, or an archive member that is in none, as the index has it."""

    shard: int
    row: int
    key: str
    layout: Layout
    spans: list[int]  # offset and size of each part
    mtimes: list[int]
    links: dict[int, Link]  # by position in the layout


def seal(value: Any) -> int:
    """A hash of some bytes or of a row, which SQLite can hold. It never changes once released."""
    data = value if isinstance(value, bytes) else json.dumps(value, default=bytes.hex).encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big") >> 1


def layout_id(layout: Layout) -> int:
    """A layout is known by its seal, so that scans on different machines agree without talking."""
    return seal(layout)
