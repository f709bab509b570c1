"""The rows of an index as Python sees them. `schema.sql` says what each column holds."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from indexer.names import Split
from indexer.storage.stream import Stamp

APPLICATION_ID = int.from_bytes(b"tdfs", "big")
FORMAT_VERSION = 1
ROW_BITS = 32
ROW_MASK = (1 << ROW_BITS) - 1


class ShardRow(NamedTuple):
    name: str
    location: str
    format: str = ""
    samples: int = 0
    members: int = 0
    size: int = 0
    mtime_ns: int = 0
    version: str = ""
    fingerprint: bytes = b""
    inflated_size: int | None = None
    base_mtime: int = 0
    has_sample_records: int = 0
    grid_layout: int | None = None
    grid: str | None = None
    oddities: str = "{}"
    error: str | None = None

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.mtime_ns, self.version, self.fingerprint)


SHARD_COLUMNS = ", ".join(ShardRow._fields)


@dataclass(frozen=True)
class Options:
    """How an index was built, which a refresh keeps."""

    split: Split = "first"
    hashes: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    on_error: Literal["fail", "skip"] = "fail"

    def scans_like(self, other: "Options") -> bool:
        mine, theirs = ((o.split, o.hashes, list(o.columns.items())) for o in (self, other))
        return mine == theirs

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def row_seal(values: Sequence[Any]) -> int:
    """A checksum of a row whose damage could lead to the wrong bytes."""
    return zlib.crc32(json.dumps(values, default=bytes.hex).encode())


def id_range(shard: int) -> tuple[int, int]:
    """The first and last record id that a shard can have."""
    return shard << ROW_BITS, shard << ROW_BITS | ROW_MASK


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'
