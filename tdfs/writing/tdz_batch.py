"""A dense batch as rows of a `.tdz`, without taking it apart row by row."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import KEY_FIELD, Field, Kind, Opaque, to_json
from tdfs.writing.target import FieldPath, RefusedSampleError
from tdfs.writing.tdz_rows import MAX_JSON_BYTES, Row
from tdfs.writing.typed import typed

# Each row's bytes: a matrix, which may be the user's own tensor, or else a list of JSON texts.
Cells: TypeAlias = NDArray[np.uint8] | list[bytes]


class DenseRows(Sequence[Row]):
    """Rows that all have the fields of the first, kept by column."""

    def __init__(self, first: Row, columns: list[Cells]) -> None:
        self.fields, self.columns, self._rank = first.fields, columns, first.rank
        self.tensor_bytes = sum(c.shape[1] for c in columns if not isinstance(c, list))  # of a row
        texts = [column for column in columns if isinstance(column, list)]
        self.json_columns = len(texts)
        self._json_ends = np.zeros(len(self) + 1, np.int64)
        for column in texts:
            self._json_ends[1:] += np.cumsum(list(map(len, column)))

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: Any) -> Any:
        return Row(self.fields, tuple(bytes(column[row]) for column in self.columns), self._rank)

    def json_bytes(self, rows: range) -> int:
        return int(self._json_ends[rows.stop] - self._json_ends[rows.start])


def dense_rows(batch: Any, first: Row) -> DenseRows | None:
    """None if the rows may differ in more than their values, or if one may be refused."""
    values = dict(_entries(batch, ()))
    if values.keys() != {field.path for field in first.fields}:
        return None
    columns = []
    for field in first.fields:
        cells = _cells(field, values[field.path], len(batch))
        if cells is None:
            return None
        columns.append(cells)
    return DenseRows(first, columns)


def _entries(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    import tensordict

    if tensordict.is_tensorclass(value) and not tensordict.utils.is_non_tensor(value):
        value = value.to_tensordict(retain_none=False)
    yield path, value
    if isinstance(value, tensordict.TensorDict):
        for key, child in value.items():
            yield from _entries(child, (*path, key))


def _cells(field: Field, value: Any, rows: int) -> Cells | None:
    import tensordict
    import torch

    if field.kind == Kind.NODE and isinstance(value, tensordict.TensorDict):
        return np.empty((rows, 0), np.uint8)
    if field.kind == Kind.JSON and tensordict.utils.is_non_tensor(value):
        return _texts(field, value, rows)
    if field.kind != Kind.TENSOR or not isinstance(value, torch.Tensor):
        return None
    if value.is_nested or value.layout is not torch.strided or value.shape != (rows, *field.shape):
        return None
    if not value.numel():
        return np.empty((rows, 0), np.uint8)
    dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Even a contiguous tensor may have any stride where its size is 1.
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().reshape(rows, -1)


def _texts(field: Field, value: Any, rows: int) -> list[bytes] | None:
    import tensordict

    is_stack = isinstance(value, tensordict.NonTensorStack)
    texts = []
    try:
        for member in map(typed, value.unbind(0) if is_stack else [value]):
            if not isinstance(member, Opaque) or member.batch != field.shape:
                return None
            if field.path == (KEY_FIELD,) and not isinstance(member.value, str):
                return None
            texts.append(to_json(member.value))
    except (TypeError, ValueError, RecursionError, RefusedSampleError):
        return None  # taken row by row, the value is pickled, or refused by name
    if max(map(len, texts)) > MAX_JSON_BYTES:
        return None
    return texts if is_stack else texts * rows
