"""What the index keeps of a Parquet or Arrow file: a few numbers for each group and each field."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from indexer.errors import DamagedShardError, ShardError
from indexer.formats.base import Scan
from indexer.formats.columnar.source import Source
from indexer.limits import MAX_SHARD_ROWS
from indexer.names import to_bytes
from indexer.schema import Field, FieldName, Kind
from indexer.storage.locations import is_http

_FILES_ELSEWHERE = "images or sounds that are not in their shard, and are given as paths"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Outline(NamedTuple):
    """All that a reader knows of a shard before it looks into it.

    Attributes:
        starts: Each group's first row, and then the number of rows.
        row_bytes: About how much of the cache a field takes for each row.
        in_place: The fields whose values are read where they lie.
        locates_by_group: As the shard's `Source` has it.
        partitions: The one value of each field that is a folder's name.
    """

    starts: list[int]
    row_bytes: dict[FieldName, int]
    in_place: set[FieldName]
    locates_by_group: bool
    partitions: dict[FieldName, int | bytes]

    @classmethod
    def of(cls, scan: Scan) -> "Outline":
        locates_by_group, named = json.loads(scan.arrays["about"].tobytes())
        partitions = {(k,): to_bytes(v) if isinstance(v, str) else v for k, v in named.items()}
        names = sorted(field.name for field in scan.fields if field.name not in partitions)
        row_bytes, in_place = scan.arrays["fields"].reshape(-1, 2).T.tolist()
        return cls(
            scan.arrays["starts"].tolist(),
            dict(zip(names, row_bytes, strict=True)),
            {name for name, flag in zip(names, in_place, strict=True) if flag},
            locates_by_group,
            partitions,
        )


def scan_source(source: Source) -> Scan:
    summary, shard = source.summary(), source.stream.name
    if min(summary.group_rows, default=0) < 0:
        raise DamagedShardError("a group has a negative number of rows", shard=shard)
    starts = list(accumulate(summary.group_rows, initial=0))
    if (rows := starts[-1]) > MAX_SHARD_ROWS:
        raise ShardError(f"more rows than the limit of {MAX_SHARD_ROWS:,}", shard=shard)
    scan = Scan(rows, oddities=summary.oddities)
    if summary.files_elsewhere:
        scan.oddities[_FILES_ELSEWHERE] = summary.files_elsewhere
    by_name = {}
    for leaf, found in zip(source.leaves, summary.leaves, strict=True) if rows else ():
        # A dictionary may itself hold nulls, and older writers did not count those of its rows.
        is_counted = found.count in range(rows + 1) if found.count is not None else False
        is_counted &= not pa.types.is_dictionary(leaf.type)
        scan.fields[leaf.field] = found.count if is_counted else None
        by_name[leaf.field.name] = found.decoded_bytes // rows, found.is_in_place
        if leaf.classes:
            scan.classes[leaf.field.name] = leaf.classes
    taken = {name[0] for name in by_name}
    partitions = {name: value for name, value in _partitions(shard) if rows and name not in taken}
    for name, value in partitions.items():
        kind = (Kind.TEXT, "") if isinstance(value, str) else (Kind.NUMBERS, "int64")
        scan.fields[Field((name,), *kind)] = rows
    about = json.dumps([source.locates_by_group, partitions]).encode()
    scan.arrays = {
        "starts": np.array(starts, np.int32),
        "fields": np.array([by_name[name] for name in sorted(by_name)], np.int64),
        "about": np.frombuffer(about, np.uint8),
        **summary.arrays,
    }
    return scan


def _partitions(location: str) -> Iterator[tuple[str, int | str]]:
    """Columns that a writer has moved out of its files and into folders such as `label=3/`."""
    found: dict[str, str] = {}
    for folder in reversed(location.split("/")[:-1]):
        name, equals, value = (unquote(folder) if is_http(location) else folder).partition("=")
        if not (name and equals):
            break
        found.setdefault(unquote(name), unquote(value))
    for name, value in reversed(found.items()):
        if value != _NULL_PARTITION:
            yield name, int(value) if _INTEGER.fullmatch(value) else value
