"""`FormatWriter`: what a format is given to write, what it must do, and how it refuses a sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

from indexer.errors import TdfsError, reason
from indexer.names import Split
from indexer.schema import Field, Kind

FieldPath: TypeAlias = tuple[str | int, ...]
FieldValues: TypeAlias = list[tuple[Field, Any]]
_Encoded = TypeVar("_Encoded")

NESTED, MDS = "nested", "mds"  # kinds of field that belong to one format
BYTES = (bytes, bytearray, memoryview)
_PASSED_ON = (TdfsError, MemoryError, Warning)
ALLOW_PICKLE = "allow_pickle=True (--allow-pickle)"


class WriteError(TdfsError):
    """Shards could not be written."""


class ShardExistsError(WriteError, FileExistsError):
    """A shard's name is taken, and overwriting was not asked for."""


class RefusedSampleError(WriteError, ValueError):
    """The format cannot hold a sample. None of it was written, and writing can go on."""

    row = 0  # of the sample in its batch

    def about(self, sample: str, *, shard: str | None, key: str | None, remedy: str = "") -> Self:
        """The same refusal from a caller that knows the sample, which `sample` says in words."""
        message = f"{sample}: {self}"
        error = type(self)(message.removesuffix(".") if remedy else message, remedy=remedy)
        error.cause, error.shard, error.key, error.field = self.cause, shard, key, self.field
        return error


class ClashError(RefusedSampleError):
    """A sample cannot share a shard with those before it, but could start one."""


class refusing:  # noqa: N801  (a class, since a generator for each field would slow writing)
    """Refuses the sample for whatever an encoder raises, in the name of a field."""

    def __init__(self, path: FieldPath) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, _PASSED_ON):
            field = "/".join(map(str, self._path)) if self._path else None
            raise RefusedSampleError(reason(error), field=field) from error


class Sample(NamedTuple):
    """A sample on its way to a shard.

    Its values are as in `Batch.samples`: an array for a tensor or numbers, any Python value for a
    value, nothing for a branch, and bytes for a file, a nested tensor or an MDS column.
    """

    values: FieldValues
    key: str | None
    number: int  # stands in for the key where one is needed
    is_copy: bool = False  # read from a shard, so no name in it asks for an encoding


def leaves(values: FieldValues, format_name: str, warn: Callable[[str], None]) -> FieldValues:
    """The values without their branches, for a format that joins nested keys with dots."""
    parents = {field.path[:-1] for field, _ in values if field.path}
    for field in [field for field, _ in values] or [Field((), Kind.NODE)]:
        if field.kind in (Kind.STACK, NESTED):
            what = "a lazy stack" if field.kind == Kind.STACK else "a nested tensor"
            with refusing(field.path):
                raise TypeError(f"{format_name} cannot hold {what}; write a .tdz")
        if field.kind == Kind.NODE and field.path not in parents:
            with refusing(field.path):
                raise ValueError(
                    f"it has no fields, so {format_name} would have no trace of it; write a .tdz"
                )
        if field.kind == Kind.NODE and field.shape:
            warn(
                f"{format_name} keeps no batch sizes or dimension names: each TensorDict is one "
                "sample, and is read back with the batch size []"
            )
    return [(field, value) for field, value in values if not field.is_branch]


@dataclass(frozen=True)
class Settings:
    """What holds for every shard of a series."""

    warn: Callable[[str], None]
    allow_pickle: bool = False
    split: Split = "first"
    key_prefix: str = ""  # goes before a number that stands in for a key
    is_compressed: bool = False
    is_one_shard: bool = False  # the pattern has no number, so no other shard can follow
    earlier_columns: tuple[tuple[str, str], ...] = ()  # of the MDS shards that are appended to


class FormatWriter(ABC, Generic[_Encoded]):
    """One shard being written."""

    most_bytes: ClassVar[int | None] = None  # the format's own limit, which `fits` applies too

    @abstractmethod
    def __init__(self, file: BinaryIO, settings: Settings) -> None: ...

    def follow(self, previous: Self) -> None:
        """Take over from the shard before it whatever must hold for the whole series."""

    @staticmethod
    def as_file(path: FieldPath, value: Any, settings: Settings) -> bytes | None:
        """The file that a user's own value becomes, if the format lets its name ask for one."""
        return None

    @staticmethod
    @abstractmethod
    def encode(sample: Sample, settings: Settings) -> _Encoded:
        """Raises `RefusedSampleError` if no shard of this format can hold the sample."""

    @staticmethod
    def encode_batch(batch: Any, first: _Encoded) -> Sequence[_Encoded] | None:
        """A shortcut to what `encode` gives for each row of a TensorDict, if there is one."""
        return None

    @abstractmethod
    def fits(self, sample: _Encoded, max_bytes: int) -> bool:
        """Whether the finished file is sure to be within `max_bytes` with the sample in it."""

    @abstractmethod
    def add(self, sample: _Encoded) -> None:
        """Raises `ClashError`, having written nothing, if the sample must go in another shard."""

    @abstractmethod
    def check(self, batch: Sequence[_Encoded]) -> None:
        """Raises the refusal that adding all of a batch's rows would, and adds none."""

    def add_following(self, batch: Sequence[_Encoded], rows: range, max_bytes: int | None) -> int:
        """A shortcut to `fits` and `add` for the rows after the one that was added last.

        Returns how many of them it added, which may be fewer than would fit.
        """
        return 0

    @abstractmethod
    def mark(self) -> Callable[[], object]:
        """A function that takes back the samples added from now on. Only `finish` may follow it."""

    @abstractmethod
    def finish(self, is_new_episode: bool) -> None:
        """Write the rest of the file, with the mark `NEW_EPISODE` if that is asked for."""

    def close(self) -> None:
        """Give up what it holds besides the file."""
