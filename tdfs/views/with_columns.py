"""`with_columns`: columns or arrays as more fields. They never replace one that a sample has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from indexer.batch import Batch, Column
from indexer.schema import Field, Integers, Kind
from tdfs.batches.columns import extended
from tdfs.decoding.tensors import from_arrays, is_numeric, to_tensor
from tdfs.views.base import FieldInfo, Request, View, ViewSchema, cannot_refresh
from tdfs.views.table import Array, ArrayColumn, Table

_USE_A_KEYWORD = "give the new one another name, as in with_columns(other='column')"


class WithColumns(View):
    """Columns as fields. Each of `given` is the name of a column, or an array with all the rows."""

    table: Table

    def __init__(self, parent: View, given: Mapping[str, Any]) -> None:
        super().__init__(parent)
        self.name, table = f"with_columns({', '.join(given)})", parent.table_for("with_columns")
        arrays = {
            name: ArrayColumn(_rows_of(name, value, len(table)), table.subset)
            for name, value in given.items()
            if not isinstance(value, str)
        }
        self._names = None if arrays else given
        self._readers = {
            name: (arrays.get(name) or table.column(value)).reader(table)
            for name, value in given.items()
        }
        self.check_new_fields([(name,) for name in given], _USE_A_KEYWORD)
        self.table = table.with_columns({n: a for n, a in arrays.items() if a.rows.ndim == 1})

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        return None if before is None else {**before, **{(n,): FieldInfo() for n in self._readers}}

    def take(self, request: Request) -> Batch:
        batch, numbers = self.parent.take(request), self.table.numbers(request.numbers)
        arrays = {name: read(numbers) for name, read in self._readers.items()}
        columns = [Column(Field((name,), Kind.VALUE), *_as_values(a)) for name, a in arrays.items()]
        with self.naming_samples(request.numbers):
            return extended(batch, columns, _USE_A_KEYWORD) if len(batch) else batch

    def over(self, *parents: View) -> View:
        if self._names is None:
            raise cannot_refresh(self, "with_columns", "an array")
        return WithColumns(parents[0], self._names)


def _as_values(cells: Array) -> tuple[Any, Integers | None]:
    """With their positions. A sample that has no array lacks the field, as None is no tensor."""
    if is_numeric(cells):
        return to_tensor(cells), None
    if cells.ndim > 1 or np.ndarray not in map(type, cells):
        return cells.tolist(), None
    having = np.flatnonzero([cell is not None for cell in cells])
    return from_arrays(list(cells[having])), None if len(having) == len(cells) else having


def _rows_of(name: str, value: Any, length: int) -> Array:
    rows = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    if rows.shape[:1] != (length,):
        raise ValueError(
            f"with_columns({name}=) needs a row for each of the {length:,} samples, "
            f"but its shape is {rows.shape}"
        )
    return rows
