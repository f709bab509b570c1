"""How a source is written: `a::b`, a wids list, a Hub cache."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from indexer.database.segments import MANIFEST
from indexer.errors import MissingShardError, ShardError, SourceError
from indexer.formats.base import HEAD_BYTES, read_side_file
from indexer.names import to_text
from indexer.storage.listing import SourcePath, is_pattern, named_path, source_path
from indexer.storage.locations import (
    PIPE,
    as_local,
    is_http,
    is_local,
    is_url,
    join,
    public,
)

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_FILE_URL = re.compile(r"file:(?://localhost(?=/)|//|(?=/))")
_FSSPEC_CACHE = re.compile(r"(?:simplecache|filecache|blockcache|cached)::")
_FSSPEC_CHAIN = re.compile(r"(?:zip|tar|libarchive|dir|reference|dask)://")
HUB_FOLDERS = ("blobs", "refs", "snapshots")
_HUB_NAME = re.compile(r"(?:datasets|models|spaces)--")
_COMMIT = re.compile(r"[0-9a-f]{40}")


def items_of(source: Source) -> list[str]:
    """The paths, patterns and URLs that a source lists. An index in segments is its manifest."""
    items = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not items:
        raise SourceError("the source is an empty list")
    texts = [text for item in items for text in _split_at_colons(os.fspath(item))]
    for text in texts:
        if not text or "\0" in text:
            raise SourceError(f"{public(text)!r} is not a path")
    manifests = ((item, os.path.join(item, MANIFEST)) for item in map(_plain, texts))
    return [manifest if os.path.isfile(manifest) else item for item, manifest in manifests]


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


# Other tools' ways of saying which shards count


def hub_snapshots(folder: SourcePath) -> list[SourcePath]:
    """If this is the cache of one repository: the snapshot that it means, then the others."""
    inside = {c.name: c for c in folder.subfolders() if c.name in HUB_FOLDERS}
    if "snapshots" not in inside:
        return []
    snapshots = inside["snapshots"].subfolders()
    is_named_so = _HUB_NAME.match(folder.name)
    if not is_named_so and (len(inside) < 2 or not any(_COMMIT.match(s.name) for s in snapshots)):
        return []
    main = folder / "refs/main"
    if not main.exists():  # as when a commit or a tag was downloaded
        if len(snapshots) < 2:
            return snapshots
        cause = "has no refs/main, and several snapshots"
    else:
        file = main.open()
        commit = to_text(file.read(0, min(file.size, HEAD_BYTES))).strip()
        if any(snapshot.name == commit for snapshot in snapshots):
            return sorted(snapshots, key=lambda snapshot: snapshot.name != commit)
        cause = "lacks the snapshot that refs/main names"
    raise SourceError(
        f"{folder.location}: this Hugging Face cache {cause}; name one folder of snapshots/"
    )


def wids_shards(file: SourcePath) -> list[SourcePath] | None:
    """The shards that a wids description lists. None if the file is something else."""
    description = _description(file)
    if description is None:
        return None
    try:
        return list(_listed(description, file))
    except (LookupError, TypeError, AttributeError, ValueError):
        raise SourceError(f"{file.location}: a damaged wids description") from None


def _description(file: SourcePath) -> dict[str, Any] | None:
    try:
        text = read_side_file(file.open())
        parsed = json.loads(text) if b'"shardlist"' in text or b'"wids_version"' in text else None
    except (MissingShardError, ShardError, ValueError, RecursionError):
        return None
    return (
        parsed if isinstance(parsed, dict) and {"shardlist", "wids_version"} & set(parsed) else None
    )


def _listed(description: dict[str, Any], file: SourcePath) -> Iterator[SourcePath]:
    if description.get("wids_version", 1) != 1:
        raise SourceError(f"{file.location}: only version 1 of wids's description is read")
    yield from _own_shards(description, file)
    for dataset in description.get("datasets", []):
        if "source_url" not in dataset:
            yield from _own_shards(dataset, file)
            continue
        other = _resolve(dataset["source_url"], file.parent, file)
        if (nested := _description(other)) is None or "datasets" in nested:
            raise SourceError(f"{other.location}: missing, or not a plain list of wids shards")
        yield from _own_shards(nested, other)


def _own_shards(dataset: dict[str, Any], file: SourcePath) -> Iterator[SourcePath]:
    base = _resolve(dataset["base"], file.parent, file) if dataset.get("base") else file.parent
    return (_resolve(shard["url"], base, file) for shard in dataset.get("shardlist", []))


def _resolve(url: str, base: SourcePath, file: SourcePath) -> SourcePath:
    # A description is data: it may not run a command, nor, from afar, name this machine's files.
    if url.startswith(PIPE) or "\0" in url or (url.startswith("file:") and file.is_remote):
        raise SourceError(f"{file.location}: lists {public(url)!r}, which a description may not")
    if url.startswith("file:"):
        return source_path(join("/", "/" + unquote(url[5:]).lstrip("/")), file.access)
    if is_url(url):
        return named_path(url.rstrip("/"), file.access, may_be_folder=False)
    path = unquote(url) if is_http(base.location) else url
    return source_path(join(base.location, path), file.access)
