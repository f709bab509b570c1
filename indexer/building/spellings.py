"""The ways of writing a source that other tools taught users: `a::b`, `file:/a` and `~/a`."""

import glob
import os
import re
from collections.abc import Iterable
from typing import TypeAlias
from urllib.parse import unquote

from indexer.errors import SourceError
from indexer.storage.listing import is_pattern
from indexer.storage.locations import PIPE, as_local, is_local, public

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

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
