"""Shards behind URLs, through fsspec."""
