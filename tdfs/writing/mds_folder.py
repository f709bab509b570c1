"""A folder of MDS shards, whose one `index.json` lists those of every writer."""

import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from indexer import locked, parse_mds_manifest
from indexer.names import NEW_EPISODE, natural_key
from tdfs.writing.base import WriteError
from tdfs.writing.folder import OutputFolder, Pattern, appeared, plain_name
from tdfs.writing.mds import Columns

_Json: TypeAlias = dict[str, Any]

_MANIFEST = "index.json"
_LOCK = ".tdfs-manifest.lease"
_ELSEWHERE = "Write to another folder."


class MdsFolder(OutputFolder):
    """A shard is listed only once it has its name, and is unlisted before it is removed.

    Writers take turns to name a shard and list it, and `index.json` changes by rename.
    """

    def __init__(self, pattern: Pattern, *, overwrite: bool, append: bool) -> None:
        self._manifest = pattern.folder / _MANIFEST
        super().__init__(pattern, overwrite=overwrite, append=append)
        try:
            entries = self._read()["shards"]
        except BaseException:
            self.release()
            raise
        own = [e for e in entries if append and e["samples"] and self._is_own(_name_in(e))]
        self.earlier_columns: Columns = ()
        if own:
            last = own[-1]
            self.earlier_columns = tuple(
                zip(last["column_names"], last["column_encodings"], strict=True)
            )

    def _publish(self, draft: Path) -> None:
        with locked(self._pattern.folder / _LOCK):
            manifest = self._read()
            if not self._manifest.exists():  # or a crash could leave a shard with no manifest
                self._write(manifest)
            if self._append:
                self._number = max(self._number, self._pattern.next_number())
            elif other := self._in_another_form(self._pattern.path(self._number)):
                if not self._overwrite:
                    raise appeared(other)
                other.unlink()
            super()._publish(draft)
            try:
                self._write(_with_shards(manifest, self.published[-1:]))
            except OSError:
                self.published.pop().unlink()
                self._number -= 1
                raise

    def _replace(self, old: list[Path], new: dict[Path, Path]) -> None:
        with locked(self._pattern.folder / _LOCK):
            manifest = self._read()
            manifest["shards"] = [e for e in manifest["shards"] if not self._is_own(_name_in(e))]
            self._write(manifest)
            super()._replace(old, new)
            self._write(_with_shards(manifest, list(new)))

    def _in_another_form(self, path: Path) -> Path | None:
        others = (other for other in self._pattern.existing() if other != path)
        return next((o for o in others if plain_name(o.name) == plain_name(path.name)), None)

    def _is_own(self, name: str) -> bool:
        return self._pattern.number_of(name) is not None

    def _read(self) -> _Json:
        """The manifest, without those shards of this pattern that someone has deleted."""
        folder, self._seen = self._pattern.folder, self._version()
        # Listed first, since another writer makes the manifest before it names a shard.
        present = {plain_name(name) for name in os.listdir(folder)} if folder.exists() else set()
        try:
            manifest = parse_mds_manifest(self._manifest.read_bytes())
        except FileNotFoundError:
            self._require_none_hidden(present)
            return {"shards": [], "version": 2}
        except ValueError as error:
            cause = f"the name is needed for the list of shards, but this file is another: {error}"
            raise WriteError(cause, shard=str(self._manifest), remedy=_ELSEWHERE) from None
        if kinds := {entry["format"] for entry in manifest["shards"]} - {"mds"}:
            cause = f"it lists shards of streaming's {min(kinds)!r} format"
            raise WriteError(cause, shard=str(self._manifest), remedy=_ELSEWHERE)
        manifest["shards"] = [
            entry
            for entry in manifest["shards"]
            if _name_in(entry) in present or not self._is_own(_name_in(entry))
        ]
        return manifest

    def _require_none_hidden(self, present: set[str]) -> None:
        for name in sorted(name for name in present if name.endswith(".mds")):
            if not name.startswith(".") and not (self._overwrite and self._is_own(name)):
                raise WriteError(
                    f"it has MDS shards such as {name} but no {_MANIFEST}, and one that "
                    "lists only the new shards would hide them",
                    shard=str(self._pattern.folder),
                    remedy=_ELSEWHERE,
                )

    def _write(self, manifest: _Json) -> None:
        draft = self._drafts / _MANIFEST
        with open(draft, "w") as file:
            file.write(json.dumps(manifest, sort_keys=True))
            file.flush()
            os.fsync(file.fileno())
        if self._version() != self._seen:  # a writer that is stopped for long loses its turn
            raise OSError(f"another writer changed {_MANIFEST} meanwhile")
        draft.replace(self._manifest)
        self._seen = self._version()
        self._sync()

    def _version(self) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            status = self._manifest.stat()
            return status.st_ino, status.st_mtime_ns
        return None


def _name_in(entry: _Json) -> str:
    name: str = (entry["raw_data"] or entry["zip_data"])["basename"]
    return plain_name(name)


def _with_shards(manifest: _Json, shards: list[Path]) -> _Json:
    """Shards go by name, as a folder's tars do, and the order of those already listed is kept."""
    names = {plain_name(shard.name) for shard in shards}
    entries = [entry for entry in manifest["shards"] if _name_in(entry) not in names]
    for shard in shards:
        place, key = len(entries), natural_key(plain_name(shard.name))
        while place and natural_key(_name_in(entries[place - 1])) > key:
            place -= 1
        entries.insert(place, _entry(shard))
    return manifest | {"shards": entries}


def _entry(shard: Path) -> _Json:
    """A shard describes itself, all but for the names of its files."""
    import zstandard

    name = plain_name(shard.name)
    is_compressed = name != shard.name
    with open(shard, "rb") as file:
        inflated = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
        read = inflated.read if is_compressed else file.read
        samples, start = struct.unpack("<II", read(8))
        rest = read(start - 8)
    (size,) = struct.unpack_from("<I", rest, 4 * (samples - 1))
    stored = {"basename": shard.name, "bytes": shard.stat().st_size, "hashes": {}}
    described: _Json = json.loads(rest[4 * samples :])
    described.pop(NEW_EPISODE, None)  # streaming refuses a key that it does not know
    return described | {
        "samples": samples,
        "raw_data": {"basename": name, "bytes": size, "hashes": {}},
        "zip_data": stored if is_compressed else None,
    }
