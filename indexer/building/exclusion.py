"""`--exclude`: the files of a source that are left out."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from braceexpand import braceexpand

from indexer.names import folder_of, without_dot_slash
from indexer.storage.locations import as_path, is_url


class Exclusion:
    """Globs, each matched against the end of a path, or all of it if the glob starts with `/`."""

    def __init__(self, globs: Sequence[str] = ()) -> None:
        self._patterns = list(map(_compiled, chain.from_iterable(map(_alternatives, globs))))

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


def _alternatives(glob: str) -> list[str]:
    with suppress(ValueError):  # unbalanced braces are part of a name
        return list(braceexpand(glob, escape=False))
    return [glob]


def _compiled(glob: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    path = as_path(glob) if is_url(glob) else without_dot_slash(glob).rstrip("/")
    # `**` within a name means no more than `*`, and fsspec refuses it.
    names = (name if name == "**" else re.sub(r"\*+", "*", name) for name in path.split("/"))
    return re.compile(
        ("" if path.startswith("/") else ".*/") + glob_translate("/".join(names)), re.S
    )
