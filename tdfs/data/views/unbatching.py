"""Taking what a `map_batches` function returned apart again, for those who ask for samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from tdfs.data.assembly import as_sample
from tdfs.data.transfer import Ragged


class Unbatched:
    def __init__(self, batch: Any, count: int, step: str) -> None:
        self._batch, self._count, self._step = batch, count, step

    def __len__(self) -> int:
        return self._count

    def collated(self) -> Any:
        return self._batch

    def sample(self, position: int) -> Any:
        return self._row(self._batch, position)

    def _row(self, value: Any, position: int) -> Any:
        if self._has_rows(value) and not self._is_tuple_of_columns(value):
            row = value[position]
            return as_sample(row) if isinstance(row, TensorDictBase) else row
        if isinstance(value, Mapping) and not isinstance(value, TensorDictBase):
            return {key: self._row(part, position) for key, part in value.items()}
        if isinstance(value, tuple | list):
            parts = [self._row(part, position) for part in value]
            return getattr(value, "_make", tuple)(parts)
        raise TypeError(
            f"{self._step} gave something without a row for each of its {self._count} samples: "
            f"{value!r:.80}. Such batches come whole from make_loader or collate_fn=tdfs.collate."
        )

    def _has_rows(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor | np.ndarray | TensorDictBase):
            return tuple(value.shape[:1]) == (self._count,)
        return isinstance(value, list) and len(value) == self._count

    def _is_tuple_of_columns(self, value: Any) -> bool:
        """Collation turns tuples into a list, which may happen to be as long as the batch."""
        is_plain_list = isinstance(value, list) and not isinstance(value, Ragged)
        return is_plain_list and all(map(self._has_rows, value))
