"""How a source is written: `a::b`, `file:/a`, `~/a` and `{0..9}`, and the globs of `--exclude`."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TypeAlias
from urllib.parse import unquote

from braceexpand import braceexpand

from indexer.errors import SourceError
from indexer.names import folder_of, without_dot_slash
from indexer.storage.listing import is_pattern
from indexer.storage.locations import PIPE, as_local, as_path, is_local, is_url, public

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MOST_EXPANSIONS = 1_000_000
_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))")
_FSSPEC_CACHE = re.compile(r"(?:simplecache|filecache|blockcache|cached)::")
_FSSPEC_CHAIN = re.compile(r"(?:zip|tar|libarchive|dir|reference|dask)://")


def items_of(source: Source) -> list[str]:
    """The paths, patterns and URLs that a source lists."""
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not items:
        raise SourceError("the source is an empty list")
    texts = [text for item in items for text in _split_at_colons(os.fspath(item))]
    for text in texts:
        if not text or "\0" in text:
            raise SourceError(f"{public(text)!r} is not a path")
    return list(map(_plain, texts))


def from_any_folder(item: str) -> str:
    """An item, spelt so that it means the same whatever the working directory."""
    if not is_local(item) or os.path.isabs(item):
        return item
    return os.path.join(glob.escape(os.getcwd()) if is_pattern(item) else os.getcwd(), item)


def expand_braces(item: str) -> list[str]:
    patterns = [item]
    with suppress(ValueError):  # unbalanced braces are part of a name
        patterns = list(islice(braceexpand(item, escape=False), _MOST_EXPANSIONS + 1))
    if len(patterns) > _MOST_EXPANSIONS:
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
    from fsspec.utils import glob_translate

    path = as_path(glob) if is_url(glob) else without_dot_slash(glob).rstrip("/")
    # `**` within a name means no more than `*`, and fsspec refuses it.
    names = (name if name == "**" else re.sub(r"\*+", "*", name) for name in path.split("/"))
    return re.compile(
        ("" if path.startswith("/") else ".*/") + glob_translate("/".join(names)), re.S
    )


def _split_at_colons(text: str) -> list[str]:
    if "::" not in text or os.path.lexists(text) or _FSSPEC_CHAIN.match(text):
        return [text]
    if cache := _FSSPEC_CACHE.match(text):
        raise SourceError(f"tdfs has a cache of its own, so leave {cache[0]} out of the source")
    first, *rest = text.split("::")
    items = [first]
    for piece in rest:
        if _continues(items[-1], piece):
            items[-1] += f"::{piece}"
        else:
            items.append(piece)
    return items


def _continues(item: str, piece: str) -> bool:
    """Whether the `::` between them is part of a name, a command or an IPv6 address."""
    if item.startswith(PIPE):
        return not piece.startswith(PIPE)
    if is_local(_plain(item)):
        return os.path.lexists(f"{_plain(item)}::{piece.partition('/')[0]}")
    return is_local(piece) and not piece.startswith(("/", "./", "../", "~/", "file:/"))


def _plain(text: str) -> str:
    if os.path.lexists(text):
        return as_local(text)
    if scheme := _FILE_URL.match(text):
        path = text[scheme.end() :]
        return path if os.path.lexists(path) else unquote(path)
    return os.path.expanduser(text)
