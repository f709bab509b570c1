"""Naming the function that would keep a spawned worker from starting."""

import pickle
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

NamedFunction: TypeAlias = tuple[str, Any]  # where the user gave it, and the function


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
