"""What a URL in a SOURCE means: a shard, the shards of a prefix or glob, or an index file."""

import hashlib
import mimetypes
import os
import re
from contextlib import suppress
from pathlib import Path

from fsspec.utils import glob_translate

from indexer import limits
from indexer.database.catalog import Catalog
from indexer.database.workspace import Workspace
from indexer.errors import IndexFileError, ShardError, SourceError, reason
from indexer.formats import detect, mds
from indexer.formats.tensordict.meta import LEAF_SUFFIX
from indexer.names import folder_of, natural_key, to_bytes
from indexer.storage import locations
from indexer.storage.cache import cache_folder
from indexer.storage.locations import Access, Url
from indexer.storage.origins import open_origin
from indexer.storage.remote.clients import store_for
from indexer.storage.remote.file import RemoteObject
from indexer.storage.threads import at_once

_WILDCARD = re.compile(r"/[^/]*[*?\[]")
_KEPT_COPIES = 2
_NEVER_SHARDS = ("image/", "audio/", "video/", "text/", "application/json")


def shards_at(source: str, access: Access) -> tuple[str, list[str]]:
    """The folder that names start from, and the shards."""
    url = Url.parse(source)
    wildcard = _WILDCARD.search(url.rest)
    if wildcard:
        folder = access.admit_folder(url._replace(rest=url.rest[: wildcard.start()]).full)
        return folder, _search(folder, url.rest[wildcard.start() + 1 :], access)
    if url.rest.endswith(f"/{mds.MANIFEST}"):
        folder = access.admit_folder(url._replace(rest=folder_of(url.rest)).full)
        paths = [names[-1] for names in _manifest(folder, mds.MANIFEST, access)]
        return folder, [locations.join(folder, path) for path in paths]
    if url.rest.endswith("/") or (
        not detect.promised_format(url.rest) and store_for(source, access.options).is_folder(source)
    ):
        folder = access.admit_folder(source)
        return folder, _search(folder, "**", access)
    return folder_of(url.public), [access.admit(source)]


def fetch_index(source: str, access: Access) -> Catalog:
    """The index at a URL, from a copy that is downloaded once for each version."""
    url, location = Url.parse(source), access.admit(source)
    remote = RemoteObject(location, access)
    folder = cache_folder() / "indexes" / _digest(location)
    path = folder / f"{_digest(remote.key)}.sqlite"
    try:
        if not path.exists():
            _download(remote, path)
    except OSError as error:
        raise IndexFileError(
            f"{location}: cannot keep a copy in {folder}: {reason(error)}"
        ) from None
    try:
        beside = access.admit_folder(url._replace(rest=folder_of(url.rest)).full)
        return Catalog(path, folder=beside)
    except IndexFileError as error:
        path.unlink(missing_ok=True)
        raise type(error)(str(error).replace(str(path), location)) from None


def _download(remote: RemoteObject, path: Path) -> None:
    workspace = Workspace(path)
    with workspace.locked():
        if path.exists():
            return
        draft = workspace.new_draft()
        try:
            with draft.open("wb") as file:
                file.writelines(remote.download())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            workspace.discard(draft)
        with suppress(OSError):
            for old in sorted(path.parent.glob("*.sqlite"), key=os.path.getmtime)[:-_KEPT_COPIES]:
                old.unlink()


def _search(folder: str, pattern: str, access: Access) -> list[str]:
    url, depth = access.url(folder), None if "**" in pattern else pattern.count("/") + 1
    matches = re.compile(glob_translate(pattern), re.DOTALL).match
    listed = store_for(url, access.options).files_below(url, depth)
    paths = sorted((p for p in listed if "/." not in f"/{p}" and matches(p)), key=natural_key)
    if leaf := next((path for path in paths if path.endswith(LEAF_SUFFIX)), None):
        raise SourceError(
            f"{locations.join(folder, folder_of(leaf))}: a memmap directory is read only from a "
            "local file system; save it as a .tdz"
        )
    found = [locations.join(folder, path) for path in _by_manifests(folder, paths, access)]
    verdicts = at_once(lambda location: _is_shard(location, access), found)
    return [location for location, is_shard in zip(found, verdicts, strict=True) if is_shard]


def _by_manifests(folder: str, paths: list[str], access: Access) -> list[str]:
    """Where MDS shards have a manifest, it says which of them count."""
    present, by_folder = set(paths), {folder_of(path) for path in paths if ".mds" in path}
    listed: dict[str, list[str]] = {}
    for inner in by_folder:
        prefix = f"{inner}/" if inner else ""
        if prefix + mds.MANIFEST in present:
            listed[inner] = [
                next((prefix + n for n in names if prefix + n in present), prefix + names[-1])
                for names in _manifest(folder, prefix + mds.MANIFEST, access)
            ]
    chosen: list[str] = []
    for path in paths:
        is_listed = ".mds" in path and folder_of(path) in listed
        chosen += listed[folder_of(path)] if is_listed else [path]
        if is_listed:
            listed[folder_of(path)] = []
    return list(dict.fromkeys(chosen))


def _manifest(folder: str, path: str, access: Access) -> list[list[str]]:
    location = locations.join(folder, path)
    remote = RemoteObject(location, access)
    if remote.identity.size > limits.METADATA_BYTES:
        raise SourceError(f"{location}: over the limit of {limits.METADATA_BYTES} bytes")
    return mds.file_names(location, b"".join(remote.download()))


def _is_shard(location: str, access: Access) -> bool:
    if detect.promised_format(location):
        return True
    if (mimetypes.guess_type(location)[0] or "").startswith(_NEVER_SHARDS):
        return False  # which saves several requests for each
    try:
        return detect.holds_shard(open_origin(location, access))
    except ShardError:
        return False


def _digest(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()[:24]
