"""Bytes and offsets: the half of tdfs that needs no torch.

This package is private. Programs import its public names from `tdfs`.
"""

__all__: list[str] = []
