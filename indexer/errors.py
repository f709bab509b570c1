"""Every error that tdfs raises about data. Each holds as data what its message says in words."""


class TdfsError(Exception):
    """Base of all errors about shards, indexes, samples and mounts.

    The message is the place, the cause and the remedy, as far as they are given. A `row` stands
    in it for a key that is only SHARD/ROW. An error that torch has rebuilt from a DataLoader
    worker's message knows no place.

    Attributes:
        shard: The path or URL of the shard that the error is about, or None.
        key: The sample's key, or None.
        field: The field's name, with nested keys joined by `/`, or None.
    """

    def __init__(
        self,
        cause: object = "",
        *more: object,
        shard: str | None = None,
        key: str | None = None,
        row: int | None = None,
        field: str | None = None,
        remedy: str = "",
    ) -> None:
        self.shard, self.key, self.field = shard, key, field
        self.cause, self.remedy = str(cause), remedy
        place = describe_place(shard, key, row, field)
        message = f"{place}: {cause}" if place else cause
        super().__init__(f"{message}. {remedy}" if remedy else message, *more)


class SourceError(TdfsError):
    """A source names no shards, or names something that cannot be reached."""


class AttachedValueError(SourceError):
    """A refresh would remove an attached value, or give it to another sample."""


class ChangedValueError(AttachedValueError):
    """A refresh would change an attached value."""


class ShardError(TdfsError):
    """A shard is damaged, unreadable, or of a kind that tdfs does not read."""


class DamagedShardError(ShardError):
    """A shard breaks its format's rules, so an intact copy of it would help."""


class StaleShardError(TdfsError):
    """A shard is no longer what was indexed."""


class MissingShardError(StaleShardError):
    """There is nothing where a shard should be."""


class TouchedShardError(StaleShardError):
    """An open shard may have changed, or only its attributes may have. Opening it again tells."""


class RemoteError(TdfsError):
    """A store kept failing in a way that may pass."""


class IndexFileError(TdfsError):
    """An index file cannot be read or written."""

    def __init__(self, cause: object = "", *, index: object = None, remedy: str = "") -> None:
        super().__init__(cause if index is None else f"{index}: {cause}", remedy=remedy)
        self.cause = str(cause)


class StaleIndexError(TdfsError):
    """The build of the index that a reader opened has been replaced and removed."""


class DecodeError(TdfsError):
    """A field's bytes could not be turned into a value."""


class QueryError(TdfsError, ValueError):
    """A field, column or SQL query does not fit the index."""


class SampleKeyError(TdfsError, KeyError):
    """A key names no sample, or more than one."""

    __str__ = Exception.__str__  # KeyError would print the message in quotes


class CheckpointError(TdfsError, ValueError):
    """A loader's saved state is unreadable, or is not for this data or this order."""


class MountError(TdfsError):
    """Mounting or unmounting failed."""


class TdfsWarning(UserWarning):
    """Something about the data deserves a look, such as shards that were skipped."""


def describe_place(
    shard: str | None, key: str | None = None, row: int | None = None, field: str | None = None
) -> str:
    """As in `a.tar: sample '0007', field 'jpg'`."""
    named = {"sample": key, "field": field} if row is None else {"row": row, "field": field}
    inside = ", ".join(f"{noun} {name!r}" for noun, name in named.items() if name is not None)
    return ": ".join(filter(None, [shard, inside]))


def damaged(shard: str, offset: int, cause: str) -> ShardError:
    return DamagedShardError(f"at offset {offset}: {cause}", shard=shard)


def unsupported(shard: str, offset: int, cause: str) -> ShardError:
    """For a shard that may well be intact, such as one that is encrypted or past a limit."""
    return ShardError(f"at offset {offset}: {cause}", shard=shard)


def stale(shard: str, cause: str, kind: type[StaleShardError] = StaleShardError) -> StaleShardError:
    remedy = "Restore the shard, or run `tdfs index` on the shards again."
    return kind(cause, shard=shard, remedy=remedy)


def reason(error: BaseException) -> str:
    """What went wrong, without the errno and file name that `OSError` adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
