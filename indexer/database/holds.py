"""Going: its users move to `indexer.storage.locks`."""

from indexer.storage import locks
from indexer.storage.locks import remove_unless_held
from indexer.storage.pool import Descriptor

__all__ = ["hold", "remove_unless_held"]


def hold(file: Descriptor) -> None:
    locks.hold(file.fd)
