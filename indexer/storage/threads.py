"""Waiting for many slow things at once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")

MOST_AT_ONCE = 64


def in_turn(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    return list(map(function, items))


def at_once(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """The threads end with the call, so calls may nest and no fork inherits a pool."""
    if len(items) < 2:
        return in_turn(function, items)
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(MOST_AT_ONCE, "tdfs")
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
