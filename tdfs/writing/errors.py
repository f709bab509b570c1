"""What can go wrong in writing."""

from collections.abc import Iterator
from contextlib import contextmanager

from indexer.errors import TdfsError, reason


class WriteError(TdfsError):
    """Shards could not be written."""


class ShardExistsError(WriteError, FileExistsError):
    """A shard's name is taken, and overwriting was not asked for."""


class RefusedSampleError(WriteError, ValueError):
    """The target cannot hold a sample. None of it was written, and writing can go on."""


class ClashError(RefusedSampleError):
    """A sample cannot share a shard with those before it, but could start one."""


@contextmanager
def blaming(path: tuple[str | int, ...]) -> Iterator[None]:
    """Refuses the sample, in the name of the innermost field that fails."""
    try:
        yield
    except (TdfsError, MemoryError, Warning):
        raise
    except Exception as error:  # each encoder has errors of its own
        field = f"field {'/'.join(map(str, path))!r}: " if path else ""
        raise RefusedSampleError(field + reason(error)) from error
