"""The files that show a field in the tree: its own bytes, or dressed for `numpy.load` and `cat`."""

import json
from functools import cached_property
from math import prod
from typing import Any, TypeAlias

import numpy as np

from indexer.content import Content, InMemory
from indexer.decoders import mds_columns, preview
from indexer.decoders.dtypes import ITEM_SIZES, npy_header, numpy_dtype, to_array
from indexer.decoders.values import Shape
from indexer.schema import Field

# tensordict's own names, which the tree shows and the writer and the scanner agree on.
LEAF_SUFFIX = ".memmap"
META = "meta.json"
RESERVED_KEYS = ("shape", "device", "_type")  # which its metadata uses for itself


Files: TypeAlias = dict[str, Content]  # by the ending that each adds to the field's name


class _Text(InMemory):
    def __init__(self, text: str) -> None:
        super().__init__(text.encode(errors="replace"))


class _Npy:
    """Raw values, which start `skip` bytes into `source`, behind a `.npy` header."""

    def __init__(self, source: Content, dtype: str, shape: Shape, skip: int = 0) -> None:
        self._source, self._dtype, self._skip = source, dtype, skip
        self._shown: np.dtype[Any] = numpy_dtype(dtype)
        self._header = npy_header(self._shown, shape)
        self.size = len(self._header) + prod(shape) * self._shown.itemsize

    def read(self, offset: int, size: int) -> bytes:
        head = self._header[offset : offset + size]
        start, size = max(0, offset - len(self._header)), size - len(head)
        shown, stored = self._shown.itemsize, ITEM_SIZES[self._dtype]
        first, last = start // shown, -(-(start + size) // shown)
        raw = self._source.read(self._skip + first * stored, (last - first) * stored)
        values = raw if shown == stored else to_array(raw, self._dtype).tobytes()
        return head + values[start % shown : start % shown + size]


class _Preview:
    """Raw values as text, of which none is read until the text is."""

    def __init__(self, source: Content, dtype: str, shape: Shape) -> None:
        self.size = preview.size(dtype, shape)
        self._source, self._dtype, self._shape = source, dtype, shape

    def read(self, offset: int, size: int) -> bytes:
        return self._content[offset : offset + size]

    @cached_property
    def _content(self) -> bytes:
        return preview.render(self._dtype, self._shape, self._source.read)


# What stands beside a tensor's raw values.
ADDED_FILES: dict[str, type[_Npy | _Preview]] = {".npy": _Npy, ".txt": _Preview}


def of_tensor(field: Field, stored: Content) -> Files:
    added = {end: kind(stored, field.dtype, field.shape) for end, kind in ADDED_FILES.items()}
    return {LEAF_SUFFIX: stored, **added}


def of_nested_tensor(field: Field, stored: Content) -> Files:
    return of_tensor(field._replace(shape=(stored.size // ITEM_SIZES[field.dtype],)), stored)


def of_json(_: Field, stored: Content) -> Files:
    value = json.loads(stored.read(0, stored.size))
    if isinstance(value, str):
        return {".txt": _Text(value)}
    return {".json": _Text(json.dumps(value, ensure_ascii=False))}


def of_mds_array(field: Field, stored: Content) -> Files:
    head = stored.read(0, min(stored.size, mds_columns.LONGEST_ARRAY_HEADER))
    try:
        dtype, shape, length = mds_columns.array_header(field.dtype, head, stored.size)
    except ValueError:  # the writer lets bytes into any column
        return {".bin": stored}
    if field.dtype in mds_columns.SCALARS:
        return {".txt": _Text(f"{np.frombuffer(head, dtype)[0]!s}\n")}
    return {".npy": _Npy(stored, dtype.name, shape, skip=length)}
