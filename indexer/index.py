"""`Index` and `build_index`: the indexer as programs see it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeAlias

import numpy as np

from indexer.building.attaching import Attachment
from indexer.building.discover import sole_index
from indexer.building.index_files import FOLDER_INDEXES, index_paths
from indexer.building.jobs import Progress, Request
from indexer.building.refresh import Outcome, attach, refresh, shards_of
from indexer.building.spellings import Source, from_any_folder, items_of
from indexer.building.strays import SourceWarning
from indexer.database.catalog import Catalog
from indexer.database.query import query_dicts
from indexer.database.upgrade import open_catalog
from indexer.errors import TdfsWarning
from indexer.names import Split, escape_key
from indexer.reading import keys
from indexer.reading.column_arrays import column_advice
from indexer.reading.keys import to_number, to_numbers
from indexer.reading.shards import OpenShards
from indexer.reading.single import SingleFetcher
from indexer.reading.snapshot import Snapshot
from indexer.reading.summary import advice
from indexer.schema import Field, Fields, Kind, Selection, select_fields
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
    index. `storage_options` go to fsspec, for shards or an index behind URLs.
    """

    def __init__(
        self,
        source: "Source | Index",
        *,
        root: str | os.PathLike[str] | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if isinstance(source, Index):
            self._shards: OpenShards = _reopen(source._shards, root, storage_options)
            self._source: MadeFrom | None = source._source
        else:
            request = Request(access=Access().with_options(storage_options), is_for_a_reader=True)
            items = items_of(source)
            self._shards = refreshed_shards(items, request, root)
            self._source = _made_from(items, None, self.path)

    @property
    def path(self) -> Path:
        """The index file."""
        return self._shards.catalog.path

    def __len__(self) -> int:
        return len(self._shards.catalog)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, samples={len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in ("_shards", "_source")}

    def read(self, indices: Any, *, fields: Fields | None = None) -> list[dict[str, bytes]]:
        """The stored bytes of each sample, by field. Nested keys are joined with `/`."""
        shards = self._shards
        selection = None if fields is None else select_fields(shards.catalog.fields, fields)
        if type(indices) is list and len(indices) == 1 and type(indices[0]) in _INTEGERS:
            number = to_number(indices[0], len(shards.catalog))
            if stored := self._fetchers(selection).fetch(number):
                return [stored[1]]
        numbers = to_numbers(indices, len(self))
        samples: list[dict[str, bytes]] = [{} for _ in range(len(numbers))]
        batch = self._snapshot.read(numbers, selection, keys=False)
        columns = [column for column in batch.columns if not column.field.is_branch]
        names = _flat_names(tuple(column.field for column in columns))
        for name, (field, values, positions) in zip(names, columns, strict=True):
            own = samples if positions is None else map(samples.__getitem__, positions.tolist())
            if field.kind in (Kind.TENSOR, Kind.NUMBERS):
                values = [value.tobytes() for value in values]
            for sample, value in zip(own, values, strict=True):
                sample[name] = value
        return samples

    def locate(self, index: SupportsIndex) -> keys.Location:
        """The shard, row and key of a sample."""
        return keys.location_of(self._shards, index)

    def sql(self, query: str, /, *values: Any) -> Iterator[dict[str, Any]]:
        """The rows of a SELECT over `shards`, `samples` and `members`. `values` fill each `?`."""
        if not isinstance(query, str):
            raise TypeError(f"sql takes text, such as 'SELECT key FROM samples', not {query!r:.80}")
        # sqlite3 would bind a NumPy number as its bytes, which equal nothing.
        plain = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
        rows = query_dicts(self._shards.catalog, query, plain)
        return chain(list(islice(rows, 1)), rows)  # so that bad SQL raises now

    def attach(
        self,
        table: Any = None,
        *,
        on: str = "key",
        prefix: str = "",
        columns: ColumnSpecs | None = None,
    ) -> "Index":
        """A new build with more columns. This `Index` stays as it is.

        Args:
            table: A Parquet, CSV, TSV or JSON Lines file, a glob of them, a DataFrame or an Arrow
                table. Attaching it again replaces it, and writes nothing if it is unchanged.
            on: Its column that holds each sample's key, or the path of one of its members.
            prefix: Goes before the name of each of its columns.
            columns: Names, each with a field to take a value from, such as "jpg.width".
        """
        if table is None and not columns:
            raise TypeError("attach needs a table, or columns=")
        shards = self._shards
        outcome = attach(shards, Attachment(table, on, prefix, _specs(columns or {})))
        lone = [str(found) for found in outcome.partners if found.lone_rows or found.lone_samples]
        for warning in lone + (column_advice(outcome.catalog) if outcome.is_new else []):
            warnings.warn(warning, TdfsWarning, stacklevel=2)
        return index_of(OpenShards(outcome.catalog, shards.root, shards.access), self._source)

    def close(self) -> None:
        """Give up open files. A later read opens them again."""
        self._shards.close()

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
    def _snapshot(self) -> Snapshot:
        return Snapshot(self._shards)

    @cached_property
    def _fetchers(self) -> Callable[[Selection], SingleFetcher]:
        return lru_cache(64)(partial(SingleFetcher, self._shards, names=_flat_names))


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
    columns: ColumnSpecs | None = None,
    progress: Progress | None = None,
    executor: Executor | None = None,
    storage_options: StorageOptions | None = None,
) -> Index:
    """Build the index of some shards, or bring it up to date, and open it.

    The options from `hash` to `columns` stay as the index has them unless they are given.
    `key` is a regular expression whose group `key` finds a sample's key in each member's path.
    `key_field` is the field that is the key in MDS and TensorDict shards.
    `recursive` makes a shard of each tar or zip inside an archive.
    `exclude` has globs of files to leave out, and `order="arrival"` puts new shards last.
    `progress` is called with the number of shards done and the number in all.
    `executor` scans the shards in place of local processes; `jobs` then says how many it can take.
    """
    globs = [exclude] if isinstance(exclude, str) else exclude
    options = {
        "hashes": hash,
        "on_error": on_error,
        "split": split,
        "key": key,
        "key_field": "/".join(key_field) if isinstance(key_field, tuple) else key_field,
        "recursive": recursive,
        "exclude": None if globs is None else [os.fspath(glob) for glob in globs if glob],
        "order": order,
        "columns": None if columns is None else _specs(columns),
    }
    access = Access().with_options(storage_options)
    target = None if output is None else Path(output)
    request = Request(target, jobs, options, progress, access, executor)
    items = items_of(source)
    shards = refreshed_shards(items, request, None)
    return index_of(shards, _made_from(items, target, shards.catalog.path))


def index_of(shards: OpenShards, source: MadeFrom | None) -> Index:
    index = Index.__new__(Index)
    index._shards, index._source = shards, source
    return index


def open_index_for_command(
    source: str, root: str | None, progress: Progress
) -> tuple[Index, Outcome]:
    """As `Index(source)`, but with progress, and leaving it to the caller what to say."""
    items, request = items_of(source), Request(progress=progress, is_for_a_reader=True)
    outcome = refresh(items, request)
    shards = shards_of(outcome.catalog, root, request.access)
    return index_of(shards, _made_from(items, None, outcome.catalog.path)), outcome


def index_at_hand(source: str, root: str | None) -> Index | None:
    """A local source's index as it stands, if it has one. Nothing is scanned, fetched or run."""
    items, access = items_of(source), Access()
    if not all(map(is_local, items)):
        return None
    found = (open_catalog(path) for path in reversed(index_paths(items)) if path.exists())
    catalog = sole_index(items, access)
    catalog = next(found, None) if catalog is None else catalog
    return None if catalog is None else index_of(OpenShards(catalog, root, access), None)


def _made_from(items: list[str], output: Path | None, path: Path) -> MadeFrom | None:
    """None for the folder that the index is in, which keeps a pickle small."""
    whole = list(map(from_any_folder, items))
    if len(whole) == 1 and Path(whole[0]) == path.parent and path.name in FOLDER_INDEXES:
        return None
    # The place of a glob's index follows from its spelling, which may now be another.
    return MadeFrom(whole, output is not None or any(map(is_pattern, filter(is_local, items))))


def open_shards(source: Source | Index) -> OpenShards:
    """What lies behind an `Index`, for the rest of tdfs."""
    return (source if isinstance(source, Index) else Index(source))._shards


def open_snapshot(source: Source | Index) -> Snapshot:
    """What lies behind an `Index`, for the rest of tdfs."""
    return (source if isinstance(source, Index) else Index(source))._snapshot


def skipped_warning(catalog: Catalog) -> str | None:
    skipped = catalog.skipped_shards()
    if not skipped:
        return None
    return (
        f"{catalog.path}: {counted(len(skipped), 'shard')} skipped at indexing; "
        f"`tdfs info` lists them. The first is {skipped[0].name}: {skipped[0].error}"
    )


def source_warnings(outcome: Outcome) -> list[str]:
    """On what looked like shards but was passed over. Opening a current index says none of it."""
    return [text for text in outcome.remarks if outcome.is_new and isinstance(text, SourceWarning)]


def refreshed_shards(
    source: Source, request: Request, root: str | os.PathLike[str] | None
) -> OpenShards:
    outcome = refresh(source, request)
    catalog = outcome.catalog
    remarks = [f"{catalog.path}: {text}" for text in advice(catalog)] if outcome.is_new else []
    for warning in filter(None, [skipped_warning(catalog), *source_warnings(outcome), *remarks]):
        warnings.warn(warning, TdfsWarning, stacklevel=3)
    return shards_of(catalog, root, request.access)


def _specs(columns: ColumnSpecs) -> dict[str, str]:
    """A tuple is a nested key."""
    return {n: "/".join(spec) if isinstance(spec, tuple) else spec for n, spec in columns.items()}


def _reopen(
    opened: OpenShards, root: str | os.PathLike[str] | None, options: StorageOptions | None
) -> OpenShards:
    if root is None and options is None:
        return opened
    return OpenShards(opened.catalog, root or opened.root, opened.access.with_options(options))


@lru_cache(1024)
def _flat_names(fields: tuple[Field, ...]) -> list[str]:
    paths = [list(map(str, field.path)) for field in fields if not field.is_branch]
    names = ["/".join(path) for path in paths]
    if len(set(names)) < len(set(map(tuple, paths))):  # as with the keys "a/b" and ("a", "b")
        return ["/".join(map(escape_key, path)) for path in paths]
    return names
