"""Classes, from the folders or shards that samples are in, or from a column."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.database.lookup import column_names, look_up
from indexer.errors import QueryError, TdfsWarning
from indexer.formats import FORMATS
from indexer.names import folder_of, natural_key, to_text
from indexer.reading.column_arrays import read_column
from indexer.schema import FieldName
from indexer.units import counted

LABEL_FIELD = "label"

_KINDS_OF_FILE = re.compile(r"(?:jpeg)?images?|imgs?|frames|masks|labels|annotations|audio|data")
SPLIT_NAMES = re.compile(r"train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev")
_PAPERWORK = re.compile(r"licen[cs]e|readme|copying|notice|citation|changelog")


class FolderLabels:
    """Numbers the names in sorted order, as torchvision's ImageFolder does."""

    def __init__(self, catalog: Catalog) -> None:
        _check_has_folders(catalog)
        _check_hides_nothing(catalog, "folder")
        keys = []
        for shard, key in query.one_key_of_each_folder(catalog):
            if not _parent(key):
                raise QueryError(
                    f"labels='folder', but sample {key!r} is in no folder", shard=shard
                )
            keys.append(key)
        names = set(map(_parent, keys))
        if doubts := list(_doubts(keys, sorted(names))):
            message = f"{catalog.path}: labels='folder' may be wrong: {'; '.join(doubts)}"
            warnings.warn(message, TdfsWarning, stacklevel=3)
        self.labels = {name: label for label, name in enumerate(sorted(names))}

    def of_key(self, key: str) -> int:
        return self.labels[_parent(key)]

    def as_column(self) -> query.KeyColumns:
        return {LABEL_FIELD: lambda key: self.of_key(to_text(key))}


class ColumnLabels:
    """Numbers the values of a column in sorted order. `shard` is a column like any other.

    Attributes:
        by_number: The label of each sample of the index.
    """

    def __init__(self, catalog: Catalog, name: str) -> None:
        _check_hides_nothing(catalog, name)
        classes, places = _by_shard(catalog) if name == "shard" else _by_value(catalog, name)
        self.labels = {value: label for label, value in enumerate(classes)}
        self.by_number = places.astype(np.int64, copy=False)

    def as_column(self) -> query.KeyColumns:
        return {}  # a key does not tell the label


Labels: TypeAlias = FolderLabels | ColumnLabels


def stored_classes(catalog: Catalog, selection: Collection[FieldName] | None) -> list[str] | None:
    """Those that the shards' own schema names: for the field `label`, or else for the only one."""
    fields = [f for f in catalog.class_names if selection is None or f.name in selection]
    fields = [field for field in fields if field.name == (LABEL_FIELD,)] or fields
    names = sorted({"/".join(field.name) for field in fields})
    if len(names) > 1:
        raise QueryError(
            f"{catalog.path}: the fields {', '.join(names)} each have classes; choose with fields="
        )
    if len(fields) > 1:
        raise QueryError(f"{catalog.path}: the shards disagree about the classes of {names[0]}")
    return list(map(str, fields[0].dim_names)) if fields else None


def _by_shard(catalog: Catalog) -> tuple[list[Any], NDArray[Any]]:
    rows = [row for row in catalog.shards() if row.samples]
    names, places = np.unique(np.array([row.name for row in rows], object), return_inverse=True)
    return names.tolist(), np.repeat(places, [row.samples for row in rows])


def _by_value(catalog: Catalog, name: str) -> tuple[list[Any], NDArray[Any]]:
    names = column_names(catalog)
    if name.lower() not in map(str.lower, names):
        raise QueryError(
            f"{catalog.path}: labels must be 'folder' or a column, not {name!r}. "
            f"The columns are {', '.join(names)}"
        )
    values = read_column(catalog, name, None, query.NO_COLUMNS)
    missing = np.flatnonzero(
        np.equal(values, np.array(None)) if values.dtype == object else np.isnan(values)
    )
    if len(missing):
        (key,) = look_up(catalog, "key", missing[:1])
        lacking = f"{counted(len(missing), 'sample')}, such as {key!r}"
        raise QueryError(f"{catalog.path}: labels={name!r}, but it has no value for {lacking}")
    if values.dtype != object:
        classes, places = np.unique(values, return_inverse=True)
        return classes.tolist(), places
    # As SQL sorts them: numbers, then text, then bytes.
    ordered = sorted(set(values), key=lambda v: (isinstance(v, bytes), isinstance(v, str), v))
    labels = {value: label for label, value in enumerate(ordered)}
    return ordered, np.fromiter(map(labels.__getitem__, values), np.int64, len(values))


def _parent(key: str) -> str:
    return folder_of(key).rstrip("/").rpartition("/")[2]


def _doubts(keys: list[str], names: list[str]) -> Iterator[str]:
    """What makes the classes look unintended, given one key from each folder."""
    if len(names) == 1:
        yield f"there is one class, since every sample is in a folder named {names[0]!r}"
        return
    if stray := _stray(keys):
        yield f"sample {stray!r} is not where the others are, yet its class is {_parent(stray)!r}"
    folders = Counter(map(_parent, keys))
    if shared := [n for n in names if folders[n] > 1 and _KINDS_OF_FILE.fullmatch(n.lower())]:
        yield f"{folders[shared[0]]:,} folders named {shared[0]!r} make one class"
    elif names and all(SPLIT_NAMES.fullmatch(name.lower()) for name in names):
        yield f"the classes are the splits {', '.join(names)}"
    spellings = Counter(name.casefold().strip() for name in names)
    if twins := [name for name in names if spellings[name.casefold().strip()] > 1]:
        yield f"classes such as {twins[0]!r} differ from another only in case or spaces"
    is_numbered = len({re.sub("[0-9]+", "0", name) for name in names}) == 1
    for label, name in enumerate(sorted(names, key=natural_key) if is_numbered else ()):
        if name != names[label]:
            yield f"numbered folders are sorted as text, so {names[label]!r} has the label {label}"
            break


def _stray(keys: list[str]) -> str | None:
    """A sample that lies above other classes or at an odd depth, or is a licence or the like."""
    folders = {folder_of(key): key for key in keys}
    above = {folder_of(folder) for folder in folders}
    depths = Counter(folder.count("/") for folder in folders)
    usual = max(depths, key=lambda depth: (depths[depth], depth), default=0)
    classes = {_parent(key) for folder, key in folders.items() if folder.count("/") == usual}
    strays = (
        key
        for folder, key in folders.items()
        if folder in above
        or _parent(key) not in classes
        or _PAPERWORK.fullmatch(key.rpartition("/")[2].lower())
    )
    return next(strays, None)


def _check_has_folders(catalog: Catalog) -> None:
    for shard in catalog.shards():
        if shard.samples and not FORMATS[shard.format].has_keys:
            raise QueryError("labels='folder', but only tar and zip have folders", shard=shard.name)


def _check_hides_nothing(catalog: Catalog, labels: str) -> None:
    if any(field.name == (LABEL_FIELD,) for field in catalog.fields):
        raise QueryError(
            f"{catalog.path}: labels={labels!r} would hide the samples' own field {LABEL_FIELD!r}"
        )
