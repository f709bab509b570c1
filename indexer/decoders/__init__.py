"""What a field's bytes mean. `table.py` has one entry for each kind of value."""

from indexer.content import Content
from indexer.decoders.base import DecodeOptions, Decoder
from indexer.decoders.dtypes import ITEM_SIZES, numpy_dtype
from indexer.decoders.file_codecs import FILE_CODECS
from indexer.decoders.files import ADDED_FILES, LEAF_SUFFIX, META, RESERVED_KEYS
from indexer.decoders.lfs import naming_pointers
from indexer.decoders.mds_columns import ArrayHeader
from indexer.decoders.registry import decoder_for, named_decoders, register_decoder
from indexer.decoders.stored import StoredValue, describe, stored_bytes
from indexer.decoders.table import (
    codec_of,
    extension_of,
    from_stored,
    is_gzipped,
    plain_parser,
)
from indexer.decoders.values import (
    Branch,
    FileBytes,
    Opaque,
    Parse,
    PickleNeededError,
    RawNestedTensor,
    RawTensor,
    Stack,
    Typed,
    ValueMaker,
)

__all__ = [
    "ADDED_FILES",
    "FILE_CODECS",
    "ITEM_SIZES",
    "LEAF_SUFFIX",
    "META",
    "RESERVED_KEYS",
    "ArrayHeader",
    "Branch",
    "Content",
    "DecodeOptions",
    "Decoder",
    "FileBytes",
    "Opaque",
    "Parse",
    "PickleNeededError",
    "RawNestedTensor",
    "RawTensor",
    "Stack",
    "StoredValue",
    "Typed",
    "ValueMaker",
    "codec_of",
    "decoder_for",
    "describe",
    "extension_of",
    "from_stored",
    "is_gzipped",
    "named_decoders",
    "naming_pointers",
    "numpy_dtype",
    "plain_parser",
    "register_decoder",
    "stored_bytes",
]
