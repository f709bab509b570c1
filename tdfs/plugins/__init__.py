"""What the author of a format or a decoder needs. The guide is docs/plugins.md.

A package offers them as entry points, in the groups `tdfs.formats` and `tdfs.decoders`.
Nothing here imports torch. `tdfs.plugins.testing` has the tests that a format should pass.
"""

from indexer import (
    BuildOptions,
    Column,
    DecodeOptions,
    Decoder,
    Field,
    Format,
    Kind,
    Priority,
    Reader,
    RecordReader,
    Scan,
    ShardStream,
    SourcePath,
    Spans,
    register_decoder,
    register_format,
)
from indexer.errors import DamagedShardError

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
