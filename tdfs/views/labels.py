"""`labels=`: classes from the folders or shards that samples are in, or from a column."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from indexer import Snapshot, Subset
from indexer.batch import Batch
from indexer.errors import QueryError, TdfsWarning
from indexer.names import folder_of, to_text
from indexer.schema import KEY, Integers, Selection, is_within
from indexer.units import counted
from tdfs.views.table import Array, Table, TableColumn

LABEL_FIELD = "label"

# `rtrim` takes off every character but `/`, which leaves the key's folder.
_KEY_OF_EACH_FOLDER = (
    "SELECT shard, key FROM samples GROUP BY rtrim(key, replace(key, '/', '')), shard"
)


class Labels(TableColumn):
    """Each sample's place in `classes`."""

    classes: list[Any]

    def of(self, batch: Batch, numbers: Integers) -> Array:
        """For samples that have been read, with their keys."""
        return self.at(numbers)

    def is_as_before(self, table: Table, count: int) -> bool:
        used = np.unique(self.array(Table(table.index))[:count])
        return bool((used == np.arange(len(used))).all())  # no later class sorts among them


def labels_by(snapshot: Snapshot, name: str, split: str | None = None) -> Labels:
    """The classes come from every split, though only the samples of `split` need to have one."""
    split = split if split in snapshot.splits else None
    if any(field.name == (LABEL_FIELD,) for field in snapshot.schema.fields):
        raise QueryError(
            f"{snapshot.path}: labels={name!r} would hide the samples' own field {LABEL_FIELD!r}"
        )
    return (
        _FolderLabels(snapshot, split) if name == "folder" else _ColumnLabels(snapshot, name, split)
    )


def stored_classes(snapshot: Snapshot, selection: Selection) -> list[str] | None:
    """Those that the shards' own schema names: for the field `label`, or else for the only one."""
    known = snapshot.schema.classes
    names = sorted(name for name in known if is_within(name, selection))
    names = [(LABEL_FIELD,)] if (LABEL_FIELD,) in names else names
    listed = ", ".join(map("/".join, names))
    if len(names) > 1:
        raise QueryError(
            f"{snapshot.path}: the fields {listed} each have classes; choose with fields="
        )
    return list(min(known[names[0]])) if names else None


class _FolderLabels(Labels):
    """Numbers the innermost folders in sorted order, as torchvision's ImageFolder does."""

    def __init__(self, snapshot: Snapshot, split: str | None) -> None:
        splits = {row.name: row.declared_split for row in snapshot.shards()}
        for row in snapshot.shards():
            if row.samples and split in (None, row.declared_split) and not snapshot.has_keys(row):
                cause = "labels='folder', but its samples have no paths, as those of tar and zip do"
                raise QueryError(cause, shard=row.name)
        keys = {}  # one from each folder
        for shard, key in map(dict.values, snapshot.columns.query_dicts(_KEY_OF_EACH_FOLDER)):
            if split and splits[shard] != split and not (splits[shard] and _folder(key)):
                continue
            if not _folder(key):
                cause = f"labels='folder', but sample {key!r} is in no folder"
                raise QueryError(cause, shard=shard)
            keys[folder_of(key)] = key
        self._snapshot, self.classes = snapshot, sorted(set(map(_folder, keys.values())))
        self._labels = {name: label for label, name in enumerate(self.classes)}
        if warning := next(_warnings(keys, self.classes), None):
            message = f"{snapshot.path}: with labels='folder', {warning}"
            warnings.warn(message, TdfsWarning, stacklevel=5)

    def of(self, batch: Batch, numbers: Integers) -> Array:
        return self._of_keys(key for c in batch.columns if c.field == KEY for key in c.values)

    def at(self, numbers: Integers) -> Array:
        return self._of_keys(self._snapshot.columns.at("key", numbers))

    def array(self, table: Table) -> Array:
        labels = np.empty(table.total, np.int64)
        for numbers, keys in self._snapshot.columns.chunks("key", table.subset):
            labels[numbers] = self._of_keys(keys)
        return labels[table.numbers()]

    def _of_keys(self, keys: Iterable[str | bytes]) -> Array:
        texts = (key if isinstance(key, str) else to_text(key) for key in keys)
        return np.array([self._labels[_folder(key)] for key in texts], np.int64)


class _ColumnLabels(Labels):
    """Numbers the values of a column in sorted order."""

    def __init__(self, snapshot: Snapshot, name: str, split: str | None) -> None:
        self.classes, labels = (
            _by_shard(snapshot) if name == "shard" else _by_value(snapshot, name, split)
        )
        self._labels = labels.astype(np.int64, copy=False)

    def at(self, numbers: Integers) -> Array:
        return self._labels[numbers]


def _folder(key: str) -> str:
    return folder_of(key).rstrip("/").rpartition("/")[2]


def _warnings(keys: dict[str, str], classes: list[str]) -> Iterator[str]:
    """What would make labels wrong without a word, given a key from each folder."""
    if len(classes) == 1:
        yield f"there is one class, since every sample is in a folder named {classes[0]!r}"
    for inner in (folder for folder in keys if folder_of(folder) in keys):
        yield f"the class of {keys[inner]!r} is a folder in that of {keys[folder_of(inner)]!r}"
    spellings = Counter(name.casefold().strip() for name in classes)
    for name in (name for name in classes if spellings[name.casefold().strip()] > 1):
        yield f"classes such as {name!r} differ from another only in case or spaces"
    numbers = sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes
    for label, name in enumerate(classes):
        if name != numbers[label]:
            yield f"numbered folders are sorted as text, so {name!r} has the label {label}"


def _by_shard(snapshot: Snapshot) -> tuple[list[Any], Array]:
    rows = [row for row in snapshot.shards() if row.samples]
    names, places = np.unique(np.array([row.name for row in rows], object), return_inverse=True)
    return names.tolist(), np.repeat(places, [row.samples for row in rows])


def _by_value(snapshot: Snapshot, name: str, split: str | None) -> tuple[list[Any], Array]:
    names = snapshot.columns.names
    if name.lower() not in [*map(str.lower, names), *snapshot.columns.fields]:
        raise QueryError(
            f"{snapshot.path}: labels must be 'folder' or a column, not {name!r}. "
            f"The columns are {', '.join(names)}"
        )
    values = snapshot.columns.array(name)
    is_null = np.equal(values, np.array(None)) if values.dtype == object else np.isnan(values)
    missing = np.flatnonzero(is_null)
    missing = missing[snapshot.in_split(split).holds(missing)] if split else missing
    if len(missing):
        lacking = f"{counted(len(missing), 'sample')}, such as {snapshot.locate(missing[0]).key!r}"
        raise QueryError(f"{snapshot.path}: labels={name!r}, but it has no value for {lacking}")
    places = np.full(len(values), -1)
    if is_null.any():  # read again, since a null makes floats of integers
        values = snapshot.columns.array(name, Subset.of_mask(~is_null))
    classes, places[~is_null] = _numbered(values)
    return classes, places


def _numbered(values: Array) -> tuple[list[Any], Array]:
    if values.dtype != object:
        classes, places = np.unique(values, return_inverse=True)
        return classes.tolist(), places
    # As SQL sorts them: numbers, then text, then bytes.
    ordered = sorted(set(values), key=lambda v: (isinstance(v, bytes), isinstance(v, str), v))
    labels = {value: label for label, value in enumerate(ordered)}
    return ordered, np.fromiter(map(labels.__getitem__, values), np.int64, len(values))
