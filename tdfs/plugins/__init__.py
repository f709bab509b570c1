"""What the author of a format or a decoder needs. The guide is docs/plugins.md.

A package offers them as entry points, in the groups `tdfs.formats` and `tdfs.decoders`.
Nothing here imports torch. `tdfs.plugins.testing` has the tests that a format should pass.
"""

from indexer import (
    BuildOptions,
    Format,
    Priority,
    Reader,
    RecordReader,
    Scan,
    ShardStream,
    SourcePath,
    register_format,
)
from indexer.batch import Column, Spans
from indexer.decoders.base import DecodeOptions, Decoder
from indexer.decoders.registry import register_decoder
from indexer.errors import DamagedShardError
from indexer.schema import Field, Kind

__all__ = [
    "BuildOptions",
    "Column",
    "DamagedShardError",
    "DecodeOptions",
    "Decoder",
    "Field",
    "Format",
    "Kind",
    "Priority",
    "Reader",
    "RecordReader",
    "Scan",
    "ShardStream",
    "SourcePath",
    "Spans",
    "register_decoder",
    "register_format",
]
