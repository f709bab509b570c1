"""Indexes and shards: the half of tdfs that needs no torch.

This package is private, and programs import its public names from `tdfs`. `tdfs` in turn reaches an
index or a shard only through the names in `__init__.pyi`. Each is loaded when it is first used, so
that a command pays for no more than it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
