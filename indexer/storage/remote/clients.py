"""One `Store` for each protocol and set of options in each process."""

from indexer.storage.remote.store import store_for

__all__ = ["store_for"]
