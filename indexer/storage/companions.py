"""The other files that a shard depends on, such as the `.idx` of a Megatron `.bin`."""

import json
from contextlib import suppress

from indexer.errors import MissingShardError, SourceError, stale
from indexer.storage.listing import SourcePath
from indexer.storage.local import is_same_inode
from indexer.storage.opening import PartStamps, open_origin
from indexer.storage.stream import Origin, Stamp


class Companions:
    """Files by their paths from the shard's folder, which may start with `../`.

    A scan notes each one that it asks for, also if it is absent. The shard is scanned again when
    one of them changes, comes or goes, and until then a reader that asks for it gets an error.
    """

    def __init__(self, shard: SourcePath, noted: PartStamps | None = None) -> None:
        self._shard, self._is_scan = shard, noted is None
        self._stamps = dict(noted or {})

    @property
    def shard_name(self) -> str:
        return self._shard.name

    def path(self, relative: str) -> SourcePath:
        """For a file that nothing in the index follows from."""
        folder = self._shard.parent
        while relative.startswith("../"):
            folder, relative = folder.parent, relative.removeprefix("../")
        return folder / relative if relative else folder

    def open(self, relative: str) -> Origin | None:
        file = self._now(relative)
        if self._is_scan:
            self._stamps[relative] = file.stamp if file else None
        elif _content(file.stamp if file else None) != _content(self._stamps[relative]):
            cause = f"{self.path(relative).location} has changed since it was indexed"
            raise stale(self._shard.location, cause)
        return file

    def probe(self, relative: str) -> Origin | None:
        """`open`, for a file that few shards have. A store may refuse to say that it is absent."""
        with suppress(SourceError):
            return self.open(relative)
        return None

    def may_exist(self, relative: str) -> bool:
        """For a scan. It notes only an absence, and does not ask a store, which would take long."""
        path = self.path(relative)
        return path.is_remote or path.exists() or self.open(relative) is not None

    def changed(self) -> str | None:
        """The first that has other content, or that has been written to where it is."""
        for relative, then in self._stamps.items():
            now = file.stamp if (file := self._now(relative)) else None
            is_in_place = now and then and is_same_inode(now.version, then.version)
            is_written = now and then and is_in_place and now.mtime_ns != then.mtime_ns
            if is_written or _content(now) != _content(then):
                return relative
        return None

    def to_json(self) -> str:
        return json.dumps(self._stamps, default=bytes.hex)

    def _now(self, relative: str) -> Origin | None:
        path = self.path(relative)
        with suppress(MissingShardError):
            if path.is_remote or path.exists():
                return open_origin(path.location, path.access, self._stamps.get(relative))
        return None


def _content(stamp: Stamp | None) -> tuple[int, bytes] | None:
    return (stamp.size, stamp.fingerprint) if stamp else None
