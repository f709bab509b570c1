"""Waiting for many slow things at once."""

from indexer.storage.stream import at_once, in_turn

__all__ = ["at_once", "in_turn"]
