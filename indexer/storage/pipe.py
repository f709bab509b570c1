"""WebDataset's `pipe:COMMAND` sources: a command's output, kept in the cache."""

import hashlib
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress

from indexer.errors import SourceError, reason, stale
from indexer.storage.cache import Cache
from indexer.storage.compression import CHUNK
from indexer.storage.copies import DiskCopy
from indexer.storage.locations import Command
from indexer.storage.stream import Origin, Stamp, fingerprint


class PipedFile(Origin):
    """A command's output. Its version is a hash of all of it, which a later run has to match."""

    def __init__(self, location: str, command: Command | None, known: Stamp | None) -> None:
        self.name, self._command, self._cache = location, command, Cache()
        self.size, self._digest = (known.size, known.version) if known else self._fetch()
        self._copy = DiskCopy(location, self.size, self._run_again, _key(self._digest))
        if known:
            self.read(0, 0)  # if the copy is gone, a change shows now
        self.stamp = known or Stamp(
            self.size, 0, self._digest, fingerprint(self.read_many, self.size)
        )

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return self._copy.read_many(offsets, sizes)

    def check(self) -> None:
        """A copy never changes, and each new one is checked whole."""

    def _fetch(self) -> tuple[int, str]:
        last_run = f"pipe {self.name}"
        digest = (self._cache.get(last_run) or b"").decode()
        with suppress(OSError):
            return self._cache.open(_key(digest)).size, digest
        try:
            self._cache.add(self._run(), lambda: _key(self._last_output[1]))
        except OSError:
            for _chunk in self._run():
                pass
        self._cache.put({last_run: self._last_output[1].encode()})
        return self._last_output

    def _run_again(self) -> Iterator[bytes]:
        yield from self._run()
        if self._last_output != (self.size, self._digest):
            raise stale(self.name, "its command no longer prints what was indexed")

    def _run(self) -> Iterator[bytes]:
        """Sets `_last_output` to the size and hash of what it yields."""
        if self._command is None:
            raise SourceError(
                "the shard is not in the cache, and an index keeps no commands",
                shard=self.name,
                remedy="Give the pipe: source in place of the index file.",
            )
        text, folder = self._command
        try:
            process = subprocess.Popen(
                text, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
            )
        except OSError as error:
            raise SourceError(f"cannot run its command: {reason(error)}", shard=self.name) from None
        size, digest = 0, hashlib.sha256()
        with process:
            assert process.stdout is not None
            while chunk := process.stdout.read(CHUNK):
                size += len(chunk)
                digest.update(chunk)
                yield chunk
        if process.returncode:
            cause = f"its command exited with status {process.returncode}"
            raise SourceError(cause, shard=self.name)
        self._last_output: tuple[int, str] = size, digest.hexdigest()


def _key(digest: str) -> str:
    return f"download {digest}"
