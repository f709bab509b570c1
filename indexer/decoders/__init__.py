"""What a field's bytes mean. `table.py` has one entry for each kind of value."""

from indexer.content import Content
from indexer.decoders.dtypes import ITEM_SIZES, numpy_dtype
from indexer.decoders.file_codecs import FILE_CODECS
from indexer.decoders.files import ADDED_FILES, LEAF_SUFFIX, META, RESERVED_KEYS
from indexer.decoders.lfs import naming_pointers
from indexer.decoders.mds_columns import ArrayHeader
from indexer.decoders.serial import to_json
from indexer.decoders.table import (
    codec_of,
    extension_for,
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
    Saver,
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
    "FileBytes",
    "Opaque",
    "Parse",
    "PickleNeededError",
    "RawNestedTensor",
    "RawTensor",
    "Saver",
    "Stack",
    "Typed",
    "ValueMaker",
    "codec_of",
    "extension_for",
    "extension_of",
    "from_stored",
    "is_gzipped",
    "naming_pointers",
    "numpy_dtype",
    "plain_parser",
    "to_json",
]
