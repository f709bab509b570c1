"""How the values of a column are spread: a histogram, or its commonest values."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from indexer import ReasonToStop, Snapshot
from indexer.errors import QueryError
from indexer.names import to_bytes
from tdfs.permutation import Permutation

_SAMPLED = 10_000
_PER_LOOK_UP = 500
_COMMONEST = 8
_MOST_CLASSES = 32  # all of which are listed
_MOST_BINS = 24
_EXACT_DIGITS = 15  # SQLite may read a longer number as its neighbour
_LONGEST_COMPARED = 200  # characters or bytes; a condition has to fit in an address
_TIME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}($|[ T][0-9]{2}:[0-9]{2}:[0-9]{2})")
_BARE_NAME = re.compile(r"(?!null$|current_)[a-z_][a-z0-9_]*", re.IGNORECASE)


class Bar(NamedTuple):
    """Samples that meet a condition. `value` is theirs, the two edges of their bin, or None."""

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


def estimated_distribution(snapshot: Snapshot, column: str) -> Distribution:
    """From some samples drawn at random, so it costs the same at any size."""
    values, conditions = Counter(_sampled_values(snapshot, column)), _Conditions(snapshot, column)
    scale = len(snapshot) / max(1, values.total())
    missing = Bar(None, conditions.equals(None), round(values.pop(None, 0) * scale))
    if edges := _edges_of_numbers(values) or _edges_of_times(values):
        bars = _bins(values, edges, conditions)
    else:
        listed = values.most_common(None if len(values) <= _MOST_CLASSES else _COMMONEST)
        bars = [Bar(value, conditions.equals(value), count) for value, count in listed]
        rest = values.total() - sum(bar.samples for bar in bars)
        bars.append(Bar(None, conditions.none_of(bars), rest))  # with any that were not drawn
    bars = [bar._replace(samples=round(bar.samples * scale)) for bar in bars]
    return Distribution(column, bars, missing, bool(edges), is_exact=len(snapshot) <= _SAMPLED)


def exact_distribution(snapshot: Snapshot, rough: Distribution, stop: ReasonToStop) -> Distribution:
    """The same bars, counted over every sample."""
    bars = [rough.missing, *rough.bars]
    counts = _Conditions(snapshot, rough.column).count([bar.condition for bar in bars], stop)
    missing, *bars = (bar._replace(samples=n) for bar, n in zip(bars, counts, strict=True))
    if not rough.is_histogram:
        bars.sort(key=lambda bar: (bar.value is None, -bar.samples))
    return rough._replace(bars=bars, missing=missing, is_exact=True)


def _sampled_values(snapshot: Snapshot, column: str) -> Iterator[Any]:
    drawn = Permutation(len(snapshot), "distribution")[np.arange(min(len(snapshot), _SAMPLED))]
    drawn.sort()
    for start in range(0, len(drawn), _PER_LOOK_UP):
        for value in snapshot.columns.at(column, drawn[start : start + _PER_LOOK_UP]):
            yield value[:_LONGEST_COMPARED] if isinstance(value, str | bytes) else value


def _edges_of_numbers(values: Collection[Any]) -> list[float]:
    """Empty unless they are numbers that are too many or too long to list."""
    if not all(isinstance(value, int | float) for value in values):
        return []
    is_long = (isinstance(v, float) and len(repr(v)) > _EXACT_DIGITS for v in values)
    if len(values) <= _COMMONEST and not any(is_long):
        return []
    finite = list(filter(math.isfinite, values))
    return _round_edges(min(finite), max(finite), all(isinstance(v, int) for v in finite))


def _edges_of_times(values: Collection[Any]) -> list[str]:
    """A column holds dates and times as text that sorts as they do, and so do these."""
    if len(values) <= _COMMONEST or not all(isinstance(v, str) and _TIME.match(v) for v in values):
        return []
    least, greatest = min(values)[:19], max(values)[:19]
    try:
        ends = np.array([least, greatest], "datetime64[s]")
    except ValueError:
        return []
    in_units = [ends.astype(f"datetime64[{unit}]") for unit in "YMDms"]
    low, high = next((own for own in in_units if np.ptp(own).astype(int) > 4), in_units[-1])
    span = int((high - low).astype(int))
    step = span // _MOST_BINS + 1
    edges = (low.astype(int) + np.arange(0, span + step + 1, step)).astype(low.dtype)
    return [str(edge).replace("T", least[10:11]) for edge in edges]


def _bins(values: Counter[Any], edges: Sequence[Any], conditions: "_Conditions") -> list[Bar]:
    """The outer two are open, for infinities and for whatever was not drawn."""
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


class _Conditions:
    """Conditions on one column, as a user would write them."""

    def __init__(self, snapshot: Snapshot, column: str) -> None:
        self._columns, self._name = snapshot.columns, '"' + column.replace('"', '""') + '"'
        if _BARE_NAME.fullmatch(column):  # and then only SQLite knows whether it is a keyword
            with suppress(QueryError), self._columns.query(f"SELECT {column} FROM samples LIMIT 0"):
                self._name = column

    def equals(self, value: Any) -> str:
        """A text of `_LONGEST_COMPARED` stands for all that start with it."""
        if value is None:
            return f"{self._name} IS NULL"
        if isinstance(value, str | bytes) and len(value) >= _LONGEST_COMPARED:
            return f"substr({self._name}, 1, {len(value)}) = {_literal(value)}"
        return f"{self._name} = {_literal(value)}"

    def none_of(self, bars: Sequence[Bar]) -> str:
        either = " OR ".join(bar.condition for bar in bars)
        return f"NOT ({either})" if bars else f"{self._name} IS NOT NULL"

    def between(self, low: float | str | None, high: float | str | None) -> str:
        """From `low` up to just below `high`."""
        bounds = {">=": low, "<": high}
        tests = [f"{self._name} {sign} {at!r}" for sign, at in bounds.items() if at is not None]
        return " AND ".join(tests) or f"{self._name} IS NOT NULL"

    def count(self, conditions: Sequence[str], stop: ReasonToStop) -> list[int]:
        """In one pass."""
        counts = ", ".join(f"count(CASE WHEN {condition} THEN 1 END)" for condition in conditions)
        # Without the LIMIT, SQLite would look a sample's value up again for each condition.
        query = f"SELECT {counts} FROM (SELECT {self._name} FROM samples LIMIT -1)"
        with self._columns.query(query, stop=stop) as result:
            return list(next(result.chunks)[0])


def _literal(value: str | bytes | float) -> str:
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if not isinstance(value, str):
        return repr(value).replace("inf", "9e999")
    if not value.isprintable():  # which a box for one line of text would lose
        return f"CAST({_literal(to_bytes(value))} AS TEXT)"
    return "'" + value.replace("'", "''") + "'"
