"""Every error tdfs raises about data.

Each is built from one message, so that it leaves a DataLoader worker as itself.
"""


class TdfsError(Exception):
    """Base of all errors about shards, indexes, samples and mounts."""


class SourceError(TdfsError):
    """A source names no shards, or names something that cannot be reached."""


class ShardError(TdfsError):
    """A shard is damaged, unreadable, or of a kind that tdfs does not read."""


class StaleShardError(TdfsError):
    """A shard is no longer what was indexed."""


class MissingShardError(StaleShardError):
    """There is nothing where a shard should be."""


class RemoteError(TdfsError):
    """A store kept failing in a way that may pass."""


class IndexFileError(TdfsError):
    """An index file cannot be read or written."""


class StaleIndexError(TdfsError):
    """The build of the index that a reader opened has been replaced and removed."""


class DecodeError(TdfsError):
    """A field's bytes could not be turned into a value."""


class QueryError(TdfsError, ValueError):
    """A field, column or SQL query does not fit the index."""


class SampleKeyError(TdfsError, KeyError):
    """A key names no sample, or more than one."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class MountError(TdfsError):
    """Mounting or unmounting failed."""


class TdfsWarning(UserWarning):
    """Something about the data deserves a look, such as shards that were skipped."""


def damaged(shard: str, offset: int, cause: str) -> ShardError:
    return ShardError(f"{shard}: at offset {offset}: {cause}")


def stale(shard: str, cause: str, kind: type[StaleShardError] = StaleShardError) -> StaleShardError:
    return kind(f"{shard}: {cause}. Restore the shard, or run `tdfs index` on the shards again.")


def reason(error: BaseException) -> str:
    """What went wrong, without the errno and file name that `OSError` adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
