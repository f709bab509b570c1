"""Globs and braces, as `--exclude` and manifests have them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice

from braceexpand import braceexpand

from indexer.errors import SourceError
from indexer.names import folder_of, without_dot_slash
from indexer.storage.locations import as_path, is_url, public

_MOST_EXPANSIONS = 1_000_000
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}")


def expand_braces(item: str) -> list[str]:
    patterns = [item]
    # braceexpand holds all of a range in memory before it gives the first name.
    steps = (abs(int(b) - int(a)) // (int(by or 1) or 1) for a, b, by in _RANGE.findall(item))
    is_long = max(steps, default=0) >= _MOST_EXPANSIONS
    if not is_long:
        with suppress(ValueError):  # unbalanced braces are part of a name
            patterns = list(islice(braceexpand(item, escape=False), _MOST_EXPANSIONS + 1))
    if is_long or len(patterns) > _MOST_EXPANSIONS:
        raise SourceError(f"{public(item)}: expands to more than {_MOST_EXPANSIONS:,} names")
    return patterns


class Exclusion:
    """Globs, each matched against the end of a path, or all of it if the glob starts with `/`."""

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self._patterns = list(map(_compiled, chain.from_iterable(map(expand_braces, globs))))

    def covers(self, location: str, top: str) -> bool:
        """Whether a glob names the file, or a folder that it is in below the folder `top`."""
        if not self._patterns:
            return False
        path, above = as_path(location), as_path(top).rstrip("/") + "/"
        while not any(pattern.match(path) for pattern in self._patterns):
            path = folder_of(path)
            if not path.startswith(above):
                return False
        return True


def _compiled(glob: str) -> re.Pattern[str]:
    path = as_path(glob) if is_url(glob) else without_dot_slash(glob).rstrip("/")
    return glob_pattern(path, "" if path.startswith("/") else ".*/")


def glob_pattern(path: str, prefix: str = "") -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    # `**` within a name means no more than `*`, and fsspec refuses it.
    names = (name if name == "**" else re.sub(r"\*+", "*", name) for name in path.split("/"))
    return re.compile(prefix + glob_translate("/".join(names)), re.S)
