"""Counts, extremes, means and deviations that can be combined without losing precision."""

from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_VALUES_AT_ONCE = 1 << 17  # so that their float64 copies stay in the CPU's cache


class Moments(NamedTuple):
    """A summary of some numbers for each cell of an array. NaNs and infinities are only counted.

    The mean is kept as its distance from the minimum, which is exact. So a large offset, as of
    timestamps in nanoseconds, costs no precision. Where `finite` is 0 the extremes mean nothing.
    """

    finite: Array  # how many
    low: Array
    high: Array
    rise: Array  # from `low` to the mean
    squares: Array  # the sum of the squared distances from the mean
    nans: Array
    infs: Array

    @classmethod
    def of_rows(cls, matrix: Array, is_present: Array | None = None) -> "Moments":
        """A cell for each row, of which none is empty. Entries that are not present are ignored."""
        step = max(1, _VALUES_AT_ONCE // len(matrix))
        spans = (np.s_[:, at : at + step] for at in range(0, matrix.shape[1], step))
        pieces = (
            cls._of_piece(matrix[s], None if is_present is None else is_present[s]) for s in spans
        )
        return reduce(Moments.merged, pieces)

    @classmethod
    @np.errstate(all="ignore")
    def _of_piece(cls, piece: Array, is_present: Array | None) -> "Moments":
        values: Array = piece.astype(_widest(piece.dtype), order="C")
        is_finite = np.isfinite(piece) if is_present is None else np.isfinite(piece) & is_present
        where: Array | bool = True
        if is_finite.all():
            finite = np.full(len(values), values.shape[1])
            nans = infs = np.zeros(len(values), np.int64)
            low, high = values.min(1), values.max(1)
        else:
            finite, where = is_finite.sum(1), is_finite
            counts: Array | bool = True if is_present is None else is_present
            nans, infs = (test(values).sum(1, where=counts) for test in (np.isnan, np.isinf))
            least, most = _limits(values.dtype)
            low = values.min(1, where=is_finite, initial=most)
            high = values.max(1, where=is_finite, initial=least)
        rises = _distance(low[:, None], values)
        rise = rises.sum(1, where=where) / np.maximum(finite, 1)
        rises -= rise[:, None]
        squares = np.square(rises, out=rises).sum(1, where=where)
        return cls(finite, low, high, rise, squares, nans, infs)

    @property
    @np.errstate(all="ignore")
    def mean(self) -> Array:
        return np.where(self.finite, self.low + self.rise, np.nan)

    @property
    @np.errstate(all="ignore")
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.squares / self.finite))

    @property
    def extremes(self) -> tuple[Array, Array]:
        """NaN where there is no finite value."""
        if self.finite.all():
            return self.low, self.high
        return np.where(self.finite, self.low, np.nan), np.where(self.finite, self.high, np.nan)

    def reshaped(self, shape: tuple[int, ...]) -> "Moments":
        return Moments(*(part.reshape(shape) for part in self))

    def merged(self, other: "Moments") -> "Moments":
        """Cell by cell."""
        both = Moments(*map(np.array, zip(self, other, strict=True)))
        return both.pooled((0,)).reshaped(self.finite.shape)

    def overall(self) -> "Moments":
        return self.reshaped((-1,)).pooled((0,)).reshaped(())

    @np.errstate(all="ignore")
    def pooled(self, axes: tuple[int, ...]) -> "Moments":
        """With one cell along each of these axes."""

        def total(values: Array) -> Array:
            return np.asarray(values.sum(axes, keepdims=True))

        finite, has_values = total(self.finite), self.finite > 0
        least, most = _limits(self.low.dtype)
        low = self.low.min(axes, keepdims=True, where=has_values, initial=most)
        rises = np.where(self.finite, _distance(low, self.low) + self.rise, 0)
        rise = total(self.finite * rises) / np.maximum(finite, 1)
        squares = total(self.squares + self.finite * np.square(rises - rise))
        high = self.high.max(axes, keepdims=True, where=has_values, initial=least)
        return Moments(finite, low, high, rise, squares, total(self.nans), total(self.infs))


def _widest(dtype: np.dtype[Any]) -> type:
    return np.float64 if dtype.kind == "f" else np.uint64 if dtype == np.uint64 else np.int64


def _limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _distance(low: Array, values: Array) -> Array:
    """Between integers it is taken before rounding. It fits uint64 even if int64 overflows."""
    gap: Array = values - low
    return gap if gap.dtype.kind == "f" else gap.view(np.uint64).astype(np.float64)
