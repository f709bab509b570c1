"""Bringing an open `Index` up to date: with its source, or with the build of another process."""

from pathlib import Path
from typing import NamedTuple

from indexer.building.discover import FoundShard
from indexer.building.jobs import Request
from indexer.building.refresh import build_of, shards_in
from indexer.database.catalog import Catalog
from indexer.errors import SourceError, StaleIndexError
from indexer.index import Index, MadeFrom, index_of, refreshed_shards
from indexer.reading.shards import OpenShards


class Build(NamedTuple):
    """What another process needs in order to have the same samples as an index."""

    source: list[str]
    path: Path
    build_id: str
    shards: list[FoundShard]
    contents: list[tuple[object, ...]]


def latest_build(index: Index) -> Index:
    """Refreshes the index of the same source. It gives `index` itself if nothing has changed."""
    shards, (items, has_own_path) = index._shards, _source_of(index)
    output = index.path if has_own_path else None
    request = Request(output, access=shards.access, is_for_a_reader=True)
    latest = refreshed_shards(items, request, shards.root)
    is_the_same = latest.catalog.build_id == shards.catalog.build_id
    return index if is_the_same else index_of(latest, index._source)


def describe_build(index: Index) -> Build:
    catalog, source = index._shards.catalog, _source_of(index).items
    shards = shards_in(catalog, is_believed=False)
    return Build(source, catalog.path, catalog.build_id, shards, _contents(catalog))


def same_build(index: Index, build: Build) -> Index:
    """`index`, brought to a build that another process got from the same source."""
    shards, source = index._shards, _source_of(index).items
    if build.build_id == shards.catalog.build_id:
        return index
    if source != build.source:
        raise SourceError(
            f"all ranks must refresh the same source, but one has {'::'.join(source)} and "
            f"rank 0 has {'::'.join(build.source)}. Make a new dataset instead"
        )
    if shards.catalog.is_downloaded:
        catalog = latest_build(index)._shards.catalog
    else:
        catalog = Catalog(build.path, build.build_id)
        try:
            catalog.database.status()
        except StaleIndexError:  # each machine has an index of its own, as in its cache folder
            catalog = build_of(build.shards, index.path, shards.access)
    if _contents(catalog) != build.contents:
        raise StaleIndexError(
            f"{index.path}: the source changed while the ranks read it; try again"
        )
    return index_of(OpenShards(catalog, shards.root, shards.access), index._source)


def _source_of(index: Index) -> MadeFrom:
    return index._source or MadeFrom([str(index.path.parent)], has_own_path=False)


def _contents(catalog: Catalog) -> list[tuple[object, ...]]:
    """Equal for builds of the same shards and tables, whichever machine made them."""
    shards = [(row.samples, row.size, row.fingerprint) for row in catalog.shards()]
    return [*shards, *(tuple(file.rows for file in table.files) for table in catalog.tables)]
