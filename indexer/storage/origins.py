"""From a shard's location to its bytes."""

from indexer.storage import open_origin

__all__ = ["open_origin"]
