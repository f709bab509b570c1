"""LMDB databases as tdfs shards. They are only read, and no lock file is made beside them.

Each entry of the main database is a sample with one field, `value`. With the option `pattern`, a
regular expression with the groups `key` and `field`, entries that share a key are one sample.
"""

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tdfs.plugins import (
    BuildOptions,
    Column,
    DamagedShardError,
    Field,
    Format,
    Kind,
    Scan,
    ShardStream,
)

_MAGIC = (0xBEEFC0DE).to_bytes(4, "little")
_END = b"."  # follows each name in an array, since NumPy drops zeros at the end of a string

# The library lets a process open a file only once, and a child would inherit an open one.
_one_at_a_time = threading.Lock()
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time.release,
)


class Lmdb(Format):
    """The shard is `data.mdb` and not its folder, where other readers write to `lock.mdb`."""

    name, label = "lmdb", "LMDB"
    options = ("pattern",)
    has_keys = True

    def is_named(self, name: str) -> bool:
        return name == "data.mdb" or name.endswith(".lmdb")

    def recognises(self, head: bytes) -> bool:
        return head[16:20] == _MAGIC

    def scan(self, stream: ShardStream, options: BuildOptions) -> Scan:
        pattern = re.compile(options.format_options.get("pattern", "(?s)(?P<key>.*)"))
        if "key" not in pattern.groupindex:
            raise ValueError("the pattern needs a group (?P<key>...)")
        scan, rows = Scan(), dict[str, int]()
        names: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        with _transaction(stream) as entries:
            for name in entries.cursor().iternext(values=False):
                found = pattern.fullmatch(name.decode(errors="backslashreplace"))
                if not found:
                    scan.oddities["entries that do not fit the pattern, left out"] += 1
                    continue
                row = rows.setdefault(found["key"], len(rows))
                field = found.groupdict().get("field") or "value"
                if names[field].setdefault(row, name + _END) != name + _END:
                    raise ValueError(f"two entries are the {field} of {found['key']!r}")
        scan.samples, scan.keys = len(rows), list(rows)
        for field, own in names.items():
            scan.fields[Field((field,), Kind.FILE)] = len(own)
            scan.arrays[field] = np.array([own.get(row, b"") for row in range(len(rows))])
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> "LmdbReader":
        return LmdbReader(stream, scan)


class LmdbReader:
    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        self._stream, self._names = stream, scan.arrays

    def take(self, rows: np.ndarray, fields: Sequence[Field]) -> list[Column]:
        columns = []
        with _transaction(self._stream) as entries:
            for field in fields:
                names = self._names[field.name[0]][rows]
                having = np.flatnonzero(names != b"")
                values = [entries.get(name.removesuffix(_END)) for name in names[having].tolist()]
                if None in values:
                    raise LookupError("an entry that was indexed is gone")
                columns.append(Column(field, values, having))
        return columns


@contextmanager
def _transaction(stream: ShardStream) -> Iterator[Any]:
    import lmdb  # here, since every tdfs command imports this module

    options = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
    with _one_at_a_time, lmdb.open(stream.local_path(), **options) as database:
        # The file is mapped, so reading past its end would kill the process.
        if (database.info()["last_pgno"] + 1) * database.stat()["psize"] > stream.size:
            raise DamagedShardError("truncated: its last pages are missing", shard=stream.name)
        with database.begin() as transaction:
            yield transaction
