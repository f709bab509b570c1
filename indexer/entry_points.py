"""Loading what installed packages offer as plug-ins."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from indexer.errors import TdfsError, reason


def load_entry_points(group: str) -> Iterator[Any]:
    """The object that each entry point of a group, such as `tdfs.formats`, names."""
    for folder in _distributions_with_plugins():
        from importlib.metadata import Distribution

        distribution = Distribution.at(folder)
        for point in distribution.entry_points.select(group=group):
            try:
                yield point.load()
            except Exception as error:  # going on without it could leave shards out
                raise TdfsError(
                    f"the plug-in {point.name!r} ({point.value}) cannot be loaded: {reason(error)}",
                    remedy=f"Repair or uninstall the package {distribution.name}.",
                ) from error


@cache
def _distributions_with_plugins() -> list[str]:
    """`importlib.metadata.entry_points` would add a quarter to the time that `tdfs ls` takes."""
    found: dict[str, str] = {}
    for place in sys.path:
        with suppress(OSError):
            for name in sorted(os.listdir(place or ".")):
                if name.endswith((".dist-info", ".egg-info")):
                    folder = os.path.join(place, name)
                    if _has_plugins(folder):  # of two versions, the first is the one imported
                        found.setdefault(name.rpartition(".")[0].partition("-")[0], folder)
    return list(found.values())


def _has_plugins(folder: str) -> bool:
    try:
        with open(os.path.join(folder, "entry_points.txt"), "rb", buffering=0) as file:
            return b"[tdfs." in file.read()
    except OSError:
        return False
