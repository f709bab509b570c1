"""What a format must do to be written."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, Generic, TypeVar

from indexer.names import Split
from tdfs.writing.values import Sample

_Encoded = TypeVar("_Encoded")


@dataclass(frozen=True)
class Settings:
    warn: Callable[[str], None]
    allow_pickle: bool = False
    split: Split = "first"


class Target(ABC, Generic[_Encoded]):
    """One shard being written. Only `add` and `finish` change what it holds."""

    @abstractmethod
    def __init__(self, file: BinaryIO, settings: Settings) -> None: ...

    @staticmethod
    @abstractmethod
    def encode(sample: Sample, settings: Settings) -> _Encoded:
        """Raises `RefusedSampleError` if no shard of this format can hold the sample."""

    @abstractmethod
    def fits(self, sample: _Encoded, max_bytes: int) -> bool:
        """Whether the finished file is sure to be within `max_bytes` with the sample in it."""

    @abstractmethod
    def add(self, sample: _Encoded) -> None:
        """Raises `ClashError`, having written nothing, if the sample must go in another shard."""

    @abstractmethod
    def finish(self) -> None:
        """Write the rest of the file."""

    def close(self) -> None:
        """Give up what it holds besides the file."""
