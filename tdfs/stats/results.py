"""What `ds.stats()` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tdfs.batches.columns import Name, flat_key, spelled
from tdfs.stats.scan import StatsScan
from tdfs.stats.tally import Array, Tally
from tdfs.views.base import View


class Overall(NamedTuple):
    """Of all the dimensions of a field together."""

    min: float
    max: float
    mean: float
    std: float


@dataclass(frozen=True)
class FieldStats:
    """Of the finite values of a field or column. The tensors broadcast against its values.

    Attributes:
        samples: How many samples have any value.
        count: How many finite values there are in all.
        std: Divides by the count, as NumPy's does.
        first_nan: The number in the dataset of the first sample with a NaN, or None.
    """

    samples: int
    count: int
    min: torch.Tensor
    max: torch.Tensor
    mean: torch.Tensor
    std: torch.Tensor
    overall: Overall
    nans: int
    infs: int
    first_nan: int | None
    first_inf: int | None

    @classmethod
    def of(cls, tally: Tally) -> "FieldStats":
        def tensor(values: Array) -> torch.Tensor:
            """A float64 mean would make a float32 batch float64."""
            dtype = tally.float_type if values.dtype.kind == "f" else values.dtype
            return torch.from_numpy(np.array(values, np.float64 if dtype.itemsize > 8 else dtype))

        each, whole = tally.moments, tally.moments.overall()
        low, high = each.extremes
        return cls(
            tally.samples,
            int(whole.finite),
            tensor(low),
            tensor(high),
            tensor(each.mean),
            tensor(each.std),
            Overall(*(value.item() for value in (*whole.extremes, whole.mean, whole.std))),
            int(whole.nans),
            int(whole.infs),
            tally.first_nan,
            tally.first_inf,
        )


class DatasetStats(dict[str, FieldStats]):
    """By name. A nested key is "obs/state", and ("obs", "state") finds it too.

    Attributes:
        skipped: How many samples were left out because they would not decode.
    """

    skipped = 0

    def __missing__(self, name: Any) -> FieldStats:
        if isinstance(name, tuple):
            return self[_spelled(name)]
        raise KeyError(name)


def stats_of(view: View, names: Sequence[Name]) -> DatasetStats:
    scan = StatsScan(view, list(map(_spelled, names)))
    scan.run()
    stats = DatasetStats({n: FieldStats.of(t) for n, t in (scan.fields | scan.columns).items()})
    stats.skipped = scan.skipped
    return stats


def _spelled(name: Name) -> str:
    if not isinstance(name, str | tuple):
        raise TypeError(f"a field is named like 'jpg', 'obs/x' or ('obs', 'x'), not {name!r}")
    return spelled(flat_key(name))
