"""Checks of arguments that several classes take."""

import math
import operator
from numbers import Real
from typing import Any


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def positive(name: str, value: Any) -> int:
    number = plain(value)
    if not isinstance(number, Real) or isinstance(number, bool) or not _is_count(float(number)):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(plain(value))


def proportion(name: str, value: Any) -> float:
    number = plain(value)
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(number)


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _is_count(number: float) -> bool:
    return number >= 1 and number.is_integer()
