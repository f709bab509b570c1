"""Checks of what users pass: numbers, and functions that a spawned worker must be able to load."""

import math
import operator
import pickle
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any, TypeAlias

NamedFunction: TypeAlias = tuple[str, Any]  # where the user gave it, and the function


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def positive(name: str, value: Any) -> int:
    number = plain(value)
    is_number = isinstance(number, Real) and not isinstance(number, bool)
    if not is_number or number < 1 or not float(number).is_integer():
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(number)


def proportion(name: str, value: Any) -> float:
    number = plain(value)
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(number)


def plain(value: Any) -> Any:
    """A NumPy or torch scalar as Python's own."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or f"{function!r:.80}")


def check_picklable(functions: Iterable[NamedFunction]) -> None:
    for place, function in functions:
        if cause := _obstacle(function):
            raise TypeError(
                f"{place}: {name_of(function)} cannot be pickled for spawned workers ({cause}). "
                "Define it at the top level of a module, or use multiprocessing_context='fork'."
            )


def _obstacle(function: Any) -> str | None:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return str(error)
    except RuntimeError:
        return None  # locks and shared values pickle only while a process is being started
    is_in_main = getattr(function, "__module__", None) == "__main__"
    if is_in_main and not hasattr(sys.modules["__main__"], "__file__"):
        return "workers cannot import from an interactive session"
    return None
