"""`Index` and `build_index`: the indexer as programs see it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np

from indexer.batch import to_number, to_numbers
from indexer.building.discover import shards_in
from indexer.building.found import FoundShard
from indexer.building.index_files import FOLDER_INDEXES
from indexer.building.refresh import Indexer, Report, snapshot_of
from indexer.building.sources import Source, from_any_folder
from indexer.building.workers import Progress
from indexer.cached import cached_property
from indexer.database.catalog import Catalog
from indexer.database.upgrade import open_catalog
from indexer.decoders.stored_value import stored_bytes
from indexer.errors import ShardError, SourceError, StaleIndexError, TdfsWarning
from indexer.names import Split, escape_key
from indexer.options import BuildOptions, field_spec
from indexer.reading.keys import Location
from indexer.reading.single import SingleFetcher
from indexer.reading.snapshot import Snapshot
from indexer.reading.summary import advice
from indexer.schema import Field, Fields, Selection
from indexer.storage.listing import is_pattern
from indexer.storage.locations import Access, StorageOptions, is_local
from indexer.units import counted

ColumnSpecs: TypeAlias = Mapping[str, str | tuple[str, ...]]

_INTEGERS = (int, np.int64)  # not bool, of which a list is a mask


class MadeFrom(NamedTuple):
    """The source of an index, as it can be read again from any working directory."""

    items: list[str]
    has_own_path: bool  # whether the index file was named, and does not follow from the source


class Index:
    """One build of an index. Safe to share between threads, to fork, and to pickle.

    `source` is an index file, which is opened, or shards, whose index is first brought up to
    date. `root` is the folder or URL that the shards are in now, if they have moved without the
    index. `storage_options` go to fsspec, for shards or an index behind URLs. `progress` is
    called as in `build_index`. `config` is one configuration of a Hub repository.
    """

    def __init__(
        self,
        source: "Source | Index",
        *,
        config: str | None = None,
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
        progress: Progress | None = None,
    ) -> None:
        if isinstance(source, Index):
            if config not in (None, source._snapshot.options.config):
                raise SourceError(f"{source.path}: not an index of the configuration {config!r}")
            self._snapshot: Snapshot = _reopened(source._snapshot, root, storage_options)
            self._source: MadeFrom | None = source._source
        else:
            access = Access().with_options(storage_options)
            indexer = Indexer(source, root=root, access=access, progress=progress)
            self._snapshot = _with_warnings(indexer.open(config))
            self._source = _made_from(indexer, self._snapshot)

    @property
    def path(self) -> Path:
        """The index file."""
        return self._snapshot.path

    def __len__(self) -> int:
        return len(self._snapshot)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, samples={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"_snapshot": self._snapshot, "_source": self._source}

    def read(self, indices: Any, *, fields: Fields | None = None) -> list[dict[str, bytes]]:
        """The stored bytes of each sample, by field. Nested keys are joined with `/`."""
        snapshot = self._snapshot
        selection = None if fields is None else snapshot.schema.select(fields)
        if type(indices) is list and len(indices) == 1 and type(indices[0]) in _INTEGERS:
            number = to_number(indices[0], len(snapshot))
            if fetched := self._fetchers(selection).fetch(number):
                return [fetched[1]]
        numbers = to_numbers(indices, len(self))
        samples: list[dict[str, bytes]] = [{} for _ in range(len(numbers))]
        batch = snapshot.read(numbers, selection, keys=False)
        columns = [column for column in batch.columns if not column.field.is_branch]
        names = _flat_names(tuple(column.field for column in columns))
        for name, (field, values, positions) in zip(names, columns, strict=True):
            own = samples if positions is None else map(samples.__getitem__, positions.tolist())
            try:
                stored = stored_bytes(field, values)
            except ShardError as error:  # a value that was lost when it was saved
                number = int(numbers[0 if positions is None else positions[0]])
                place = snapshot.error_place(number, field)
                raise ShardError(error.cause, remedy=error.remedy, **place) from None
            for sample, value in zip(own, stored, strict=True):
                sample[name] = value
        return samples

    def locate(self, index: SupportsIndex) -> Location:
        """The shard, row and key of a sample."""
        return self._snapshot.locate(index)

    def sql(self, query: str, /, *values: Any) -> Iterator[dict[str, Any]]:
        """The rows of a SELECT over `shards`, `samples` and `members`. `values` fill each `?`."""
        if not isinstance(query, str):
            raise TypeError(f"sql takes text, such as 'SELECT key FROM samples', not {query!r:.80}")
        # sqlite3 would bind a NumPy number as its bytes, which equal nothing.
        plain = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        rows = self._snapshot.columns.query_dicts(query, plain)
        return chain(list(islice(rows, 1)), rows)  # so that bad SQL raises now

    def attach(
        self,
        table: Any = None,
        *,
        on: str = "key",
        to: str = "key",
        many: bool = False,
        names: Sequence[str] = (),
        prefix: str = "",
        columns: ColumnSpecs | None = None,
    ) -> "Index":
        """A new build with more columns. This `Index` stays as it is.

        Args:
            table: A Parquet, CSV, TSV or JSON Lines file, a glob of them, a DataFrame, an Arrow
                table, a dict of columns or a list of dicts. Attaching it again replaces it, and
                writes nothing if it is unchanged.
            on: Its column that holds each sample's key, or the path of one of its members.
            to: The column or field of the samples that `on` must equal, in place of their key.
            many: Give each sample a list of the values in all its rows.
            names: The columns of a CSV or TSV file that has no header.
            prefix: Goes before the name of each of its columns.
            columns: Names, each with a field to take a value from, such as "jpg.width".
        """
        if table is None and not columns:
            raise TypeError("attach needs a table, or columns=")
        specs = {name: field_spec(spec) for name, spec in (columns or {}).items()}
        header = names.split(",") if isinstance(names, str) else names
        how = {"on": on, "to": to, "many": many, "names": header, "prefix": prefix}
        report = self._indexer().attach(self._snapshot, table, columns=specs, **how)
        lone = [str(found) for found in report.partners if found.lone_rows or found.lone_samples]
        for warning in lone + (report.snapshot.columns.advice() if report.is_new else []):
            warnings.warn(warning, TdfsWarning, stacklevel=2)
        return _index_of(report.snapshot, self._source)

    def close(self) -> None:
        """Give up open files. A later read opens them again."""
        self._snapshot._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    @cached_property
    def _fetchers(self) -> Callable[[Selection], SingleFetcher]:
        return lru_cache(64)(partial(self._snapshot.single_reader, names=_flat_names))

    def _followed_by(self, snapshot: Snapshot) -> "Index":
        """A later build of the same source, which may be in another file."""
        folder = MadeFrom([str(self.path.parent)], has_own_path=False)
        return _index_of(snapshot, self._source or (None if snapshot.path == self.path else folder))

    def _indexer(self, *, keeps_path: bool = False) -> Indexer:
        items, has_own_path = self._source or MadeFrom([str(self.path.parent)], has_own_path=False)
        shards, output = self._snapshot._shards, self.path if has_own_path or keeps_path else None
        return Indexer(items, output=output, root=shards.root, access=shards.access)


def build_index(
    source: Source,
    *,
    output: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    hash: bool | None = None,
    on_error: Literal["fail", "skip"] | None = None,
    split: Split | None = None,
    key: str | None = None,
    key_field: str | tuple[str, ...] | None = None,
    recursive: bool | None = None,
    exclude: str | Iterable[str | os.PathLike[str]] | None = None,
    order: Literal["name", "arrival"] | None = None,
    format: str | None = None,
    format_options: Mapping[str, Any] | None = None,
    config: str | None = None,
    locate: bool | None = None,
    segment_samples: int | None = None,
    columns: ColumnSpecs | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions | None = None,
) -> Index:
    """Build the index of some shards, or bring it up to date, and open it.

    The options from `hash` to `columns` stay as the index has them unless they are given.
    `key` is a regular expression whose group `key` finds a sample's key in each member's path.
    `key_field` is the field that is the key in shards of rows.
    `recursive` makes a shard of each tar or zip inside an archive.
    `exclude` has globs of files to leave out, and `order="arrival"` puts new shards last.
    `format` takes only the files of one format as shards, and `format_options` go to the format.
    `config` is one configuration of a Hub repository, which has an index of its own.
    `locate` finds the large values of Parquet now, and not on each machine that reads them.
    `segment_samples` makes the index a folder of segments, each of about so many samples.
    `progress` is called with the number of shards done and the number in all.
    `executor` scans the shards in place of local processes; `jobs` then says how many it can take.
    """
    options = BuildOptions.of(
        hashes=hash,
        on_error=on_error,
        split=split,
        key=key,
        key_field=key_field,
        recursive=recursive,
        exclude=exclude,
        order=order,
        format=format,
        format_options=format_options,
        config=config,
        locate=locate,
        segment_samples=segment_samples,
        columns=columns,
    )
    access = Access().with_options(storage_options)
    indexer = Indexer(
        source, output=output, access=access, jobs=jobs, executor=executor, progress=progress
    )
    snapshot = _with_warnings(indexer.update(options))
    return _index_of(snapshot, _made_from(indexer, snapshot))


def open_snapshot(source: Source | Index | Snapshot) -> Snapshot:
    """What lies behind an `Index`, for the rest of tdfs."""
    if isinstance(source, Snapshot):
        return source
    return (source if isinstance(source, Index) else Index(source))._snapshot


def latest_build(index: Index) -> Index:
    """Refreshes the index of the same source. It gives `index` itself if nothing has changed."""
    latest = _with_warnings(index._indexer().reopen(index._snapshot))
    is_the_same = latest.build_id == index._snapshot.build_id
    return index if is_the_same else index._followed_by(latest)


def as_it_stands(index: Index) -> Index:
    """The build that its file has now. No shard is looked at."""
    shards = index._snapshot._shards
    catalog = open_catalog(index.path, shards.catalog.given_folder)
    return index._followed_by(snapshot_of(catalog, shards.root, shards.access))


class Build(NamedTuple):
    """What another process needs in order to have the same samples as an index."""

    source: list[str]
    path: Path
    build_id: str
    shards: list[FoundShard]
    contents: list[tuple[object, ...]]

    @classmethod
    def of(cls, index: Index) -> "Build":
        catalog, source = index._snapshot._catalog, index._indexer().items
        shards = shards_in(catalog, is_indexed=False)
        return cls(source, catalog.path, catalog.build_id, shards, _contents(catalog))

    def matching(self, index: Index) -> Index:
        """An index of the same source, brought to this build."""
        shards, indexer = index._snapshot._shards, index._indexer(keeps_path=True)
        if self.build_id == shards.catalog.build_id:
            return index
        if indexer.items != self.source:
            raise SourceError(
                f"all ranks must refresh the same source, but one has {'::'.join(indexer.items)} "
                f"and rank 0 has {'::'.join(self.source)}. Make a new dataset instead"
            )
        if shards.catalog.is_downloaded:
            snapshot = latest_build(index)._snapshot
        else:
            try:
                catalog = Catalog(self.path, self.build_id)
                catalog.database.status()
                snapshot = snapshot_of(catalog, shards.root, shards.access)
            except StaleIndexError:  # each machine has an index of its own, as in its cache folder
                snapshot = indexer.copy_build(self.shards).snapshot
        if _contents(snapshot._catalog) != self.contents:
            raise StaleIndexError(
                f"{index.path}: the source changed while the ranks read it; try again"
            )
        return index._followed_by(snapshot)


def _contents(catalog: Catalog) -> list[tuple[object, ...]]:
    """Equal for builds of the same shards and tables, whichever machine made them."""
    shards = [(row.samples, row.size, row.fingerprint) for row in catalog.shards()]
    return [*shards, *(tuple(file.rows for file in table.files) for table in catalog.tables)]


def _index_of(snapshot: Snapshot, source: MadeFrom | None) -> Index:
    index = Index.__new__(Index)
    index._snapshot, index._source = snapshot, source
    return index


def _made_from(indexer: Indexer, snapshot: Snapshot) -> MadeFrom | None:
    """None for the folder that the index is in, which keeps a pickle small."""
    whole, path = list(map(from_any_folder, indexer.items)), snapshot.path
    if len(whole) == 1 and Path(whole[0]) == path.parent and path.name in FOLDER_INDEXES:
        return None
    # The place of a glob's index follows from its spelling, which may now be another.
    has_globs = any(map(is_pattern, filter(is_local, indexer.items)))
    return MadeFrom(whole, indexer.output is not None or has_globs or bool(snapshot.options.config))


def _with_warnings(report: Report) -> Snapshot:
    """Skipped shards are warned of at every opening, and all else only when the index changes."""
    catalog, messages = report.snapshot._catalog, []
    if skipped := catalog.skipped_shards():
        messages.append(
            f"{catalog.path}: {counted(len(skipped), 'shard')} skipped at indexing; "
            f"`tdfs info` lists them. The first is {skipped[0].name}: {skipped[0].error}"
        )
    if report.is_new:
        messages += report.warnings
        messages += [f"{catalog.path}: {text}" for text in advice(catalog)]
    for message in messages:
        warnings.warn(message, TdfsWarning, stacklevel=3)
    return report.snapshot


def _reopened(
    snapshot: Snapshot, root: str | os.PathLike[str] | None, options: StorageOptions | None
) -> Snapshot:
    if root is None and options is None:
        return snapshot
    shards = snapshot._shards
    return snapshot_of(shards.catalog, root or shards.root, shards.access.with_options(options))


@lru_cache(1024)
def _flat_names(fields: tuple[Field, ...]) -> list[str]:
    paths = [list(map(str, field.path)) for field in fields if not field.is_branch]
    names = ["/".join(path) for path in paths]
    if len(set(names)) < len(set(map(tuple, paths))):  # as with the keys "a/b" and ("a", "b")
        return ["/".join(map(escape_key, path)) for path in paths]
    return names
