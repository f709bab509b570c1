"""Where a source's index is, and opening one that is named by a path or a URL."""

import hashlib
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

from indexer.building.loose import possible_shards
from indexer.database.catalog import Catalog
from indexer.database.connection import SQLITE_MAGIC, DamagedIndexError, is_index
from indexer.database.rows import ShardRow
from indexer.database.segments import MANIFEST, download_once, remove_unless_needed
from indexer.database.upgrade import open_catalog
from indexer.decoders.signatures import is_lfs_pointer
from indexer.errors import IndexFileError, SourceError, TdfsError, reason
from indexer.formats import other_formats
from indexer.formats.base import HEAD_BYTES, Priority
from indexer.formats.detect import format_by_name, format_of_folder
from indexer.formats.files import is_decoded
from indexer.formats.registry import known_formats
from indexer.names import INDEX_SUFFIXES, folder_of
from indexer.options import AS_BEFORE
from indexer.storage.cache import cache_folder
from indexer.storage.listing import DiskPath, SourcePath, absolute, is_pattern
from indexer.storage.locations import PIPE, Access, Url, is_local, is_url, public
from indexer.storage.locks import remove_unless_held
from indexer.storage.mount_table import mount_points
from indexer.storage.opening import open_origin

FOLDER_INDEX = "tdfs.sqlite"
FOLDER_INDEXES = (FOLDER_INDEX, "_tdfs.sqlite")  # the second is one that pyarrow passes over
_HAS_VALUES = "has-attached-values"
_KEPT_COPIES = 2


def index_paths(items: list[str], config: str = "") -> list[Path]:
    """Where a source's index may be when nobody names a file for it. A new one goes in the last."""
    first = DiskPath(absolute(items[0]), Access())
    is_one_folder = len(items) == 1 and first.is_folder and not format_of_folder(first, AS_BEFORE)
    folder = Path(items[0]).resolve() if is_one_folder else None
    names = [str(folder)] if folder else list(map(_lasting_name, items))
    cached = cached_index([*names, "", config] if config else names)
    if not folder or config:
        return [cached]
    own = [folder / name for name in FOLDER_INDEXES if os.path.exists(folder / name)][:1]
    if not os.access(folder, os.W_OK):
        return [*own, cached]
    return own or [
        cached if os.path.exists(cached) or _is_read_by_others(folder) else folder / FOLDER_INDEX
    ]


def cached_index(names: list[str]) -> Path:
    return (cache_folder() / "indexes" / _digest("\0".join(names))).resolve() / FOLDER_INDEX


def note_attached_values(index: Catalog) -> None:
    """So that `index_before_move` need not open every index in the cache."""
    cache = cache_folder() / "indexes"
    if (index.tables or index.options.key) and index.path.parent.parent == cache.resolve():
        index.path.with_name(_HAS_VALUES).touch()


def index_before_move(folder: str) -> Catalog | None:
    """One in the cache with attached values or keys, whose shards have moved to this folder."""
    for mark in cache_folder().glob(f"indexes/*/{_HAS_VALUES}") if os.path.isdir(folder) else ():
        index = intact_index_at(mark.with_name(FOLDER_INDEX))
        for row in index.shards()[:1] if index else ():
            if index and _has_moved(row, index.location(row), os.path.join(folder, row.name)):
                return index
    return None


def _has_moved(row: ShardRow, then: str, now: str) -> bool:
    if not is_local(then):
        return False
    if row.is_loose:
        is_gone = not os.path.exists(folder_of(then)) and os.path.isdir(folder_of(now))
        return is_gone and open_origin(now, Access()).stamp == row.stamp
    is_gone = not os.path.exists(then) and os.path.isfile(now)
    return is_gone and open_origin(now, Access()).stamp.fingerprint == row.fingerprint


def _is_read_by_others(folder: Path) -> bool:
    """Whether it is loose files, or mostly tables. An index there breaks ImageFolder or polars."""
    leads, unnamed = Counter[bool](), None  # of formats that come last, and of the others
    pending, has_loose = list[SourcePath]([DiskPath(str(folder), Access())]), False
    seen = {str(folder), *map(str, folder.parents), *mount_points()}
    while pending:
        path = pending.pop()
        with suppress(SourceError):  # which discovery will raise
            shown = (one for one in path.subfolders() if one.name[0] != ".")
            new = {one.real_location(): one for one in shown if one.real_location() not in seen}
            pending += new.values()
            seen.update(new)
            has_loose = has_loose or any(map(is_decoded, path.survey().counts))
            owner = format_of_folder(path, AS_BEFORE)
            for file in path.children() if owner else map(path.__truediv__, possible_shards(path)):
                name = file.name
                if found := owner or format_by_name(name):
                    with suppress(OSError):
                        size = os.path.getsize(file.location)
                        leads[found.priority == Priority.LAST] += size if found.is_table else -size
                elif not unnamed and "." not in name and name[0] != "_" and not name.isupper():
                    unnamed = file.location  # as Hive and Athena name theirs
    tables = (one for one in known_formats() if one.is_table)
    if not leads[False] and unnamed and any(one.recognises(_head(unnamed)) for one in tables):
        return True
    return (leads[False] or leads[True] or has_loose) > 0


def is_index_file(source: str) -> bool:
    """Whether it is meant as one; opening it tells whether it is."""
    has_index_name = public(source).endswith(INDEX_SUFFIXES)
    if not is_local(source):
        return has_index_name
    return os.path.isfile(source) and (has_index_name or _head(source).startswith(SQLITE_MAGIC))


def open_index(source: str, access: Access) -> Catalog:
    return _fetch_index(source, access) if is_url(source) else _open(Path(source).absolute())


def manifest_at(source: str, access: Access) -> str | None:
    """For a URL that has no shards: that of the manifest, if it is the folder of an index."""
    if is_url(source) and not is_pattern(source) and not format_by_name(public(source)):
        url = Url.parse(source)
        manifest = url._replace(rest=f"{url.rest.rstrip('/')}/{MANIFEST}").full
        with suppress(TdfsError):
            open_index(manifest, access)
            return manifest
    return None


def intact_index_at(path: Path) -> Catalog | None:
    """A damaged index is as good as none, but no other kind of file may be overwritten."""
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        catalog = _open(path)
        catalog.shards()
        _ = catalog.options
    except DamagedIndexError:
        if not is_index(_head(str(path))):
            raise
        return None
    return catalog


def _open(path: Path, folder: str | None = None) -> Catalog:
    try:
        return open_catalog(path, folder)
    except IndexFileError:
        if is_lfs_pointer(_head(str(path))):
            cause = other_formats.about_lfs_pointer(folder or str(path))
            raise IndexFileError(cause, index=path) from None
        raise


def _fetch_index(source: str, access: Access) -> Catalog:
    """From a copy that is downloaded once for each version."""
    from indexer.storage.remote.objects import RemoteObject

    url, location = Url.parse(source), access.register(source)
    remote = RemoteObject(location, access)
    folder = cache_folder() / "indexes" / _digest(location)
    path = folder / f"{_digest(remote.key)}.sqlite"
    try:
        if not path.exists():
            download_once(remote.download, path)
            _remove_old_copies(folder)
    except OSError as error:
        cause = f"cannot keep a copy in {folder}: {reason(error)}"
        raise IndexFileError(f"{location}: {cause}") from None
    try:
        return _open(path, folder=access.admit_folder(url._replace(rest=folder_of(url.rest)).full))
    except IndexFileError as error:
        path.unlink(missing_ok=True)
        raise type(error)(error.cause, index=location, remedy=error.remedy) from None


def _remove_old_copies(folder: Path) -> None:
    with suppress(OSError):
        for old in sorted(folder.glob("*.sqlite"), key=os.path.getmtime)[:-_KEPT_COPIES]:
            remove_unless_held(old)
    for segments in folder.glob("*.segments"):
        remove_unless_needed(segments, folder.glob("*.sqlite"))


def _lasting_name(item: str) -> str:
    """The same from any folder, and after a signature is renewed."""
    if item.startswith(PIPE):
        return f"{os.getcwd()} {item}"
    return absolute(item) if is_local(item) else public(item)


def _head(path: str) -> bytes:
    return DiskPath(path, Access()).head(HEAD_BYTES)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]
