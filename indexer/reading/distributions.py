"""How the values of a column are spread: a histogram, or its commonest values."""

import math
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.conditions import LONGEST_COMPARED, Conditions
from indexer.database.lookup import look_up
from indexer.database.query import ReasonToStop
from indexer.permutation import Permutation

_SAMPLED = 10_000
_PER_LOOK_UP = 500
_COMMONEST = 8
_MOST_BINS = 24
_EXACT_DIGITS = 15  # SQLite may read a longer number as its neighbour


class Bar(NamedTuple):
    """The samples that meet a condition. `value` is theirs, or the two edges of their bin."""

    value: Any
    condition: str
    samples: int


class Distribution(NamedTuple):
    """One column. Its counts are estimates until `is_exact`."""

    column: str
    bars: list[Bar]
    missing: Bar
    is_histogram: bool
    is_exact: bool


def estimated_distribution(catalog: Catalog, column: str) -> Distribution:
    """From some samples drawn at random, so it costs the same at any size."""
    values, conditions = Counter(_sampled_values(catalog, column)), Conditions(catalog, column)
    scale = len(catalog) / max(1, values.total())
    missing = Bar(None, conditions.equals(None), round(values.pop(None, 0) * scale))
    is_histogram = _needs_bins(values)
    if is_histogram:
        bars = _bins(values, conditions)
    else:
        bars = [Bar(v, conditions.equals(v), count) for v, count in values.most_common(_COMMONEST)]
    bars = [bar._replace(samples=round(bar.samples * scale)) for bar in bars]
    return Distribution(column, bars, missing, is_histogram, is_exact=len(catalog) <= _SAMPLED)


def exact_distribution(catalog: Catalog, rough: Distribution, stop: ReasonToStop) -> Distribution:
    """The same bars, counted over every sample."""
    bars = [rough.missing, *rough.bars]
    counts = Conditions(catalog, rough.column).count([bar.condition for bar in bars], stop)
    missing, *bars = (bar._replace(samples=n) for bar, n in zip(bars, counts, strict=True))
    if not rough.is_histogram:
        bars.sort(key=lambda bar: -bar.samples)
    return rough._replace(bars=bars, missing=missing, is_exact=True)


def _sampled_values(catalog: Catalog, column: str) -> Iterator[Any]:
    drawn = Permutation(len(catalog), "distribution")[np.arange(min(len(catalog), _SAMPLED))]
    drawn.sort()
    for start in range(0, len(drawn), _PER_LOOK_UP):
        for value in look_up(catalog, column, drawn[start : start + _PER_LOOK_UP]):
            yield value[:LONGEST_COMPARED] if isinstance(value, str | bytes) else value


def _needs_bins(values: Counter[Any]) -> bool:
    if not all(isinstance(value, int | float) for value in values):
        return False
    is_long = (isinstance(v, float) and len(repr(v)) > _EXACT_DIGITS for v in values)
    return len(values) > _COMMONEST or any(is_long)


def _bins(values: Counter[Any], conditions: Conditions) -> list[Bar]:
    """The outer two are open, for infinities and for whatever was not drawn."""
    finite = list(filter(math.isfinite, values))
    edges = _round_edges(min(finite), max(finite), all(isinstance(v, int) for v in finite))
    limits = pairwise([None, *edges[1:-1], None])
    return [
        Bar(
            shown,
            conditions.between(low, high),
            sum(
                n
                for v, n in values.items()
                if (low is None or v >= low) and (high is None or v < high)
            ),
        )
        for shown, (low, high) in zip(pairwise(edges), limits, strict=True)
    ]


def _round_edges(least: float, greatest: float, are_whole: bool) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, from at most `least` to above `greatest`."""
    low, high = Decimal(repr(least)), Decimal(repr(greatest))
    finest = Decimal(1) if are_whole else max(abs(low), abs(high)).scaleb(3 - _EXACT_DIGITS)
    width = max((high - low) / _MOST_BINS, finest)
    steps = (Decimal(digit).scaleb(width.adjusted()) for digit in (1, 2, 5, 10))
    step = next(step for step in steps if step >= width)
    multiples = range(math.floor(low / step), math.floor(high / step) + 2)
    return [(int if are_whole else float)(multiple * step) for multiple in multiples]
