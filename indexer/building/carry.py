"""The attached values of packed samples, as tables for their new shards."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from indexer.building.attach import TableStep
from indexer.database.catalog import Catalog
from indexer.database.rows import Attached, TableFile
from indexer.errors import SourceError
from indexer.reading.snapshot import Snapshot
from indexer.schema import Integers
from indexer.tables import Chunk

_ROWS_PER_CHUNK = 8192


def packed_tables(
    source: Snapshot, numbers: Callable[[Integers], Integers], target: Catalog, paths: Sequence[str]
) -> list[TableStep]:
    """`numbers` gives the source's samples for places in the shards at `paths`, which are real."""
    rows = {os.path.realpath(target.location(row)): row for row in target.shards()}
    if missing := [path for path in paths if path not in rows]:
        raise SourceError(
            f"{missing[0]}: {target.path} leaves it out, so it has no attached values"
        )
    shards, columns = [rows[path] for path in paths], source.columns

    def values(name: str, some: Integers) -> list[object]:
        return list(columns.restored(name, np.array(columns.at(name, some), object)))

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        start = 0
        for shard in shards:
            for first in range(0, shard.samples, _ROWS_PER_CHUNK):
                own = np.arange(first, min(first + _ROWS_PER_CHUNK, shard.samples))
                keys, some = [f"{shard.name}/{row}" for row in own.tolist()], numbers(start + own)
                yield {"key": keys} | {name: values(name, some) for name in names}
            start += shard.samples

    files, locations = [TableFile("", uuid.uuid4().hex)], list(map(target.location, shards))
    table = Attached(None, "key", "", files, shards=locations, is_carried=True, is_by_row=True)
    groups = {tuple(own.names): own.is_many for own in source._shards.catalog.tables}
    return [
        TableStep(table._replace(is_many=is_many), chunks=partial(chunks, names), is_asked_for=True)
        for names, is_many in groups.items()
    ]
