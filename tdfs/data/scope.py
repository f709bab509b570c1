"""Which of an index's samples a dataset holds. Nothing here reads a shard."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer import (
    KEY_FIELD,
    LABEL_FIELD,
    Catalog,
    FieldName,
    FolderLabels,
    Integers,
    KeyColumns,
    OpenShards,
    Parameters,
    QueryError,
    Subset,
    key_error,
    matching,
    partition,
    read_column,
    sample_with_key,
    samples_with_key,
    select_fields,
    with_fields,
)
from tdfs.data.arguments import plain
from tdfs.data.naming import nested_names
from tdfs.data.steps import Name


@dataclass(frozen=True, eq=False)
class Scope:
    """An index, the names that a dataset gives its fields, and a subset of its samples."""

    shards: OpenShards
    nested: bool
    labels: FolderLabels | None
    subset: Subset | None = None
    splits: int = 0  # a split of a split needs a hash of its own, or it would not be even

    @property
    def catalog(self) -> Catalog:
        return self.shards.catalog

    def __len__(self) -> int:
        return len(self.catalog if self.subset is None else self.subset)

    def numbers(self, positions: Integers) -> Integers:
        """In the whole dataset."""
        return positions if self.subset is None else self.subset[positions]

    def where(self, condition: str, parameters: Parameters) -> "Scope":
        # sqlite3 would bind a NumPy number as its bytes, which equal nothing.
        if isinstance(parameters, Mapping):
            parameters = {name: plain(value) for name, value in parameters.items()}
        else:
            parameters = list(map(plain, parameters))
        return self._within(matching(self.catalog, condition, parameters, extra=self._extra))

    def having(self, choices: Sequence[Sequence[Name]]) -> "Scope":
        given = {KEY_FIELD, LABEL_FIELD} if self.labels else {KEY_FIELD}
        stored = [self._stored(names) for names in choices if given.isdisjoint(names)]
        return self._within(with_fields(self.catalog, stored))

    def split(self, fractions: Mapping[str, float], seed: int) -> dict[str, "Scope"]:
        names = sorted(fractions)  # so that the order of the arguments does not matter
        subsets = partition(self.catalog, [fractions[name] for name in names], seed, self.splits)
        deeper = replace(self, splits=self.splits + 1)
        return {name: deeper._within(subsets[names.index(name)]) for name in fractions}

    def column(self, name: str) -> NDArray[Any]:
        return read_column(self.catalog, name, self.subset, self._extra)

    def find(self, key: str, shard: str | None) -> int:
        """The position of the one sample in scope with this key."""
        if self.subset is None:
            return sample_with_key(self.shards, key, shard).index
        found = np.array([at.index for at in samples_with_key(self.shards, key, shard)], np.int64)
        inside = found[self.subset.holds(found)]
        if len(found) and not len(inside):
            raise key_error(
                self.catalog, key, f"the sample with the key {key!r} is not in this view"
            )
        if len(inside) != 1:
            sample_with_key(self.shards, key, shard)  # says that it is absent or ambiguous
        return int(self.subset.count_below(inside)[0])

    def shard_starts(self) -> Integers:
        starts = self.catalog.starts
        return starts if self.subset is None else self.subset.count_below(starts)

    def identity(self) -> str:
        """From the shards' content, so that it outlives a move or a rebuild of the index."""
        shards = [shard for shard in self.catalog.shards() if shard.samples]
        parts = [part for s in shards for part in (s.samples, s.size, s.fingerprint)]
        if self.subset is not None and len(self) < len(self.catalog):
            parts.append(self.subset.words.tobytes())
        return digest(*parts)

    @property
    def _extra(self) -> KeyColumns:
        return self.labels.as_column() if self.labels else {}

    def _within(self, subset: Subset) -> "Scope":
        return replace(self, subset=subset if self.subset is None else subset & self.subset)

    def _stored(self, names: Sequence[Name]) -> frozenset[FieldName]:
        """The fields that any of the names mean. It is an error if none means any."""
        renamed = nested_names(self.catalog.fields) if self.nested else {}
        found: frozenset[FieldName] = frozenset()
        for name in names:
            with suppress(QueryError):
                found |= select_fields(self.catalog.fields, [name], renamed) or found
        return found or select_fields(self.catalog.fields, names, renamed) or found


def digest(*parts: bytes | str | int) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        raw = part if isinstance(part, bytes) else str(part).encode()
        hashed.update(b"%d:" % len(raw))
        hashed.update(raw)
    return hashed.hexdigest()
