"""Going: its user moves to `indexer.storage.locations`."""

from indexer.storage.locations import is_on_hub

__all__ = ["is_on_hub"]
