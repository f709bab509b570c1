"""A `cached_property` that is safe across forks."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):  # noqa: N801, TID251
    """With no lock, as from Python 3.12 on.

    That of 3.11 is held while a value is worked out, so a child that is forked just then hangs.
    """

    def __init__(self, function: Callable[[Any], _T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
