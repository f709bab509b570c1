"""The `index.json` beside MDS shards, which says which of them count."""

import glob
import json
import os
from contextlib import suppress
from functools import lru_cache
from typing import Any

from indexer import limits
from indexer.errors import SourceError, reason

NAME = "index.json"


def listed_paths(folder: str, has_shards: bool) -> list[str] | None:
    """The file to read for each listed shard; None if the file is some other `index.json`."""
    try:
        entries = _entries(folder)
    except (OSError, ValueError) as error:
        if not has_shards:
            return None
        raise SourceError(f"{os.path.join(folder, NAME)}: {reason(error)}") from None
    _require_mds(os.path.join(folder, NAME), entries)
    return [_stored_file(folder, entry) for entry in entries]


def file_names(location: str, manifest: bytes) -> list[list[str]]:
    """For each listed shard, the files that it may be in."""
    try:
        entries = _parse(manifest)
    except ValueError as error:
        raise SourceError(f"{location}: {error}") from None
    _require_mds(location, entries)
    return [[file["basename"] for file in _files(entry)] for entry in entries]


def entry_of(shard: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """What the manifest beside a shard says of the shard, and of this file of it."""
    folder, name = os.path.split(shard)
    try:
        return _by_file_name(folder, _version(folder)).get(name)
    except (OSError, ValueError):
        return None


def _require_mds(location: str, entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        if entry["format"] != "mds":
            raise SourceError(
                f"{location}: lists shards of streaming's {entry['format']!r} format; "
                "only 'mds' is read"
            )


def _files(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Uncompressed first: streaming inflates shards beside their compressed form."""
    return [file for file in (entry["raw_data"], entry.get("zip_data")) if file]


def _stored_file(folder: str, entry: dict[str, Any]) -> str:
    names: list[str] = [file["basename"] for file in _files(entry)]
    for name in names:
        if os.path.exists(os.path.join(folder, name)):
            return os.path.normpath(os.path.join(folder, name))
    # `merge_index` keeps only the last folder of a deeper path.
    for name in names:
        if "/" in name:
            pattern = os.path.join(glob.escape(folder), "**", glob.escape(name))
            if len(matches := glob.glob(pattern, recursive=True)) == 1:
                return matches[0]
    return os.path.join(folder, names[-1])


def _version(folder: str) -> tuple[int, int]:
    status = os.stat(os.path.join(folder, NAME))
    return status.st_size, status.st_ctime_ns


@lru_cache(4)
def _by_file_name(
    folder: str, _version: tuple[int, int]
) -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    return {file["basename"]: (entry, file) for entry in _entries(folder) for file in _files(entry)}


def _entries(folder: str) -> list[dict[str, Any]]:
    if _version(folder)[0] > limits.METADATA_BYTES:
        raise ValueError(f"over the limit of {limits.METADATA_BYTES} bytes")
    with open(os.path.join(folder, NAME), "rb") as file:
        return _parse(file.read())


def _parse(raw: bytes) -> list[dict[str, Any]]:
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(raw)
        entries: list[dict[str, Any]] = manifest["shards"]
        if manifest["version"] == 2 and isinstance(entries, list) and all(map(_is_sound, entries)):
            return entries
    raise ValueError("not an MDS index of version 2")


def _is_sound(entry: dict[str, Any]) -> bool:
    names = [file["basename"] for file in _files(entry)]
    return "format" in entry and bool(names) and all("\0" not in name + "" for name in names)
