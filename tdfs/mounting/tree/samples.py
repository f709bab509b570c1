"""Samples as directories, with their nested keys as folders and files."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from indexer import Field, Kind, OpenShards, codec_of, escape_key, locate
from tdfs.mounting.tree.nodes import (
    DerivedFile,
    Directory,
    Entries,
    File,
    FixedDirectory,
    Node,
    StoredFile,
    numbered,
)
from tdfs.mounting.tree.selection import Selection

BUCKET = 1000


class Buckets(Directory):
    """The top of the `samples` view."""

    def __init__(self, shards: OpenShards, mtime: int, selection: Selection | None) -> None:
        super().__init__(mtime)
        self._shards, self._selection = shards, selection
        self._firsts = range(0, len(shards.catalog), BUCKET)

    def child(self, name: str) -> Node | None:
        first = numbered(name, self._firsts)
        return None if first is None else self._bucket(first)

    def children(self) -> Entries:
        return ((str(first), bucket) for first in self._firsts if (bucket := self._bucket(first)))

    def _bucket(self, first: int) -> Node | None:
        numbers = range(first, min(first + BUCKET, len(self._shards.catalog)))
        if self._selection and not self._selection.has_any(numbers):
            return None
        return SampleRange(self._shards, numbers, 0, self.mtime, self._selection)


class SampleRange(Directory):
    """Samples named by number. The one named n is sample `base + n`."""

    def __init__(
        self, shards: OpenShards, names: range, base: int, mtime: int, selection: Selection | None
    ) -> None:
        super().__init__(mtime)
        self._shards, self.names, self._base, self._selection = shards, names, base, selection

    def child(self, name: str) -> Node | None:
        number = numbered(name, self.names)
        return self._sample(number) if number is not None and self._shows(number) else None

    def children(self) -> Entries:
        return ((str(number), self._sample(number)) for number in self.names if self._shows(number))

    def _shows(self, number: int) -> bool:
        return not self._selection or self._selection.has_sample(self._base + number)

    def _sample(self, number: int) -> Node:
        return _Sample(self._shards, self._base + number, self.mtime)


class _Sample(Directory):
    def __init__(self, shards: OpenShards, number: int, mtime: int) -> None:
        super().__init__(mtime)
        self._shards, self._number = shards, number

    def child(self, name: str) -> Node | None:
        return self._content.child(name)

    def children(self) -> Entries:
        return self._content.children()

    @cached_property
    def _content(self) -> Directory:
        (number,), rows, _, (spans,), _ = locate(self._shards.catalog, np.array([self._number]))
        shard = self._shards[int(number)]
        content = FixedDirectory(self.mtime)
        places = zip(spans.fields, spans.offsets[0].tolist(), spans.sizes[0].tolist(), strict=True)
        for field, offset, size in places:
            if field.path:
                *folders, name = (_file_name(key, field) for key in _keys(field))
                stored = StoredFile(shard, int(rows[0]), offset, size, self.mtime)
                for ending, node in _nodes(field, stored):
                    content.add([*folders, name + ending], node)
        return content


def _keys(field: Field) -> list[str]:
    """A name such as TFRecord's `image/encoded` is meant as a path."""
    keys = list(map(str, field.path))
    is_path = field.kind == Kind.CELL and len(keys) == 1
    return keys[0].split("/") if is_path else keys


def _file_name(key: str, field: Field) -> str:
    is_usable = key.strip(".") and "/" not in key and "\0" not in key
    return key if is_usable and field.is_flat else escape_key(key)


def _nodes(field: Field, stored: File) -> Iterator[tuple[str, Node]]:
    """What shows a field, and the ending that each adds to its name."""
    if field.is_branch:
        yield "", FixedDirectory(stored.mtime)
    for ending, content in codec_of(field).files(field, stored).items():
        yield ending, stored if content is stored else DerivedFile(stored, content)
