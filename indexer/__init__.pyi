# The door: every name that `tdfs` may import from `indexer`, and where it is defined.

from .batch import Batch, Column, Spans
from .building.attaching import Attachment
from .building.refresh import Indexer, Report
from .building.sources import Source
from .building.workers import ProcessPool
from .content import Content, ContentFile, InMemory, peek
from .database.members import Member
from .database.query import Parameters, ReasonToStop, run_query
from .database.rows import ShardRow
from .database.spill import SortedEntries
from .database.upgrade import open_catalog
from .decoders.base import DecodeOptions, Decoder, PickleNeededError
from .decoders.dtypes import ITEM_SIZES, numpy_dtype
from .decoders.files import ADDED_FILES, LEAF_SUFFIX
from .decoders.lfs import real_failure
from .decoders.mds_columns import ArrayHeader
from .decoders.media import extension_by_content
from .decoders.pictures import Orientation, Picture, picture_parser
from .decoders.preview import render
from .decoders.registry import register_decoder
from .decoders.sounds import Sound
from .decoders.stored import StoredValue
from .decoders.table import EXTENSIONS_BY_DECODER, from_stored, inflating
from .decoders.values import Parse, RawNestedTensor, RawTensor
from .errors import (
    CheckpointError,
    DamagedShardError,
    DecodeError,
    IndexFileError,
    MountError,
    QueryError,
    RemoteError,
    SampleKeyError,
    ShardError,
    SourceError,
    StaleIndexError,
    StaleShardError,
    TdfsError,
    TdfsWarning,
    describe_place,
    reason,
)
from .extras import MissingExtraError, import_extra
from .formats.base import Format, Priority, Reader, Scan
from .formats.mds import MAX_MDS_HEADER_BYTES, parse_mds_manifest
from .formats.registry import register_format
from .index import Build, Index, build_index, latest_build, open_snapshot
from .key_pattern import KeyPattern
from .limits import MAX_FIELD_BYTES, MAX_PATH_DEPTH
from .names import (
    Split,
    escape_key,
    natural_key,
    normalise,
    split_path,
    to_bytes,
    to_text,
    without_dot_slash,
)
from .options import BuildOptions
from .permutation import Permutation, scramble
from .reading.findings import found_once
from .reading.keys import Location, key_error, sample_with_key, to_number, to_numbers
from .reading.legacy_fetch import Fetched, Group, fetch
from .reading.members import Members
from .reading.shards import Shard
from .reading.single import SingleFetcher
from .reading.snapshot import Snapshot
from .reading.subsets import Subset, partition, partition_by
from .reading.summary import FieldSummary, Summary, gives_text
from .reading.timeline import USUAL_END, USUAL_IDS, Timeline
from .records import Record
from .schema import (
    ANY_BYTES,
    ANY_LENGTH,
    KEY,
    KEY_FIELD,
    Field,
    FieldName,
    Fields,
    Integers,
    Kind,
    Schema,
    Selection,
    select_fields,
)
from .storage.cache import Cache, cache_folder
from .storage.checked import HeldFile
from .storage.extents import INDIRECT, ShardStream
from .storage.listing import SourcePath
from .storage.locations import Access, StorageOptions, is_local, public
from .storage.locks import hold_alone, locked
from .storage.mounts import kernel_mounts, mount_points
from .storage.stream import at_once, in_turn
from .units import counted, format_size, parse_size

__all__ = [
    "ADDED_FILES",
    "ANY_BYTES",
    "ANY_LENGTH",
    "EXTENSIONS_BY_DECODER",
    "INDIRECT",
    "ITEM_SIZES",
    "KEY",
    "KEY_FIELD",
    "LEAF_SUFFIX",
    "MAX_FIELD_BYTES",
    "MAX_MDS_HEADER_BYTES",
    "MAX_PATH_DEPTH",
    "USUAL_END",
    "USUAL_IDS",
    "Access",
    "ArrayHeader",
    "Attachment",
    "Batch",
    "Build",
    "BuildOptions",
    "Cache",
    "CheckpointError",
    "Column",
    "Content",
    "ContentFile",
    "DamagedShardError",
    "DecodeError",
    "DecodeOptions",
    "Decoder",
    "Fetched",
    "Field",
    "FieldName",
    "FieldSummary",
    "Fields",
    "Format",
    "Group",
    "HeldFile",
    "InMemory",
    "Index",
    "IndexFileError",
    "Indexer",
    "Integers",
    "KeyPattern",
    "Kind",
    "Location",
    "Member",
    "Members",
    "MissingExtraError",
    "MountError",
    "Orientation",
    "Parameters",
    "Parse",
    "Permutation",
    "PickleNeededError",
    "Picture",
    "Priority",
    "ProcessPool",
    "QueryError",
    "RawNestedTensor",
    "RawTensor",
    "Reader",
    "ReasonToStop",
    "Record",
    "RemoteError",
    "Report",
    "SampleKeyError",
    "Scan",
    "Schema",
    "Selection",
    "Shard",
    "ShardError",
    "ShardRow",
    "ShardStream",
    "SingleFetcher",
    "Snapshot",
    "SortedEntries",
    "Sound",
    "Source",
    "SourceError",
    "SourcePath",
    "Spans",
    "Split",
    "StaleIndexError",
    "StaleShardError",
    "StorageOptions",
    "StoredValue",
    "Subset",
    "Summary",
    "TdfsError",
    "TdfsWarning",
    "Timeline",
    "at_once",
    "build_index",
    "cache_folder",
    "counted",
    "describe_place",
    "escape_key",
    "extension_by_content",
    "fetch",
    "format_size",
    "found_once",
    "from_stored",
    "gives_text",
    "hold_alone",
    "import_extra",
    "in_turn",
    "inflating",
    "is_local",
    "kernel_mounts",
    "key_error",
    "latest_build",
    "locked",
    "mount_points",
    "natural_key",
    "normalise",
    "numpy_dtype",
    "open_catalog",
    "open_snapshot",
    "parse_mds_manifest",
    "parse_size",
    "partition",
    "partition_by",
    "peek",
    "picture_parser",
    "public",
    "real_failure",
    "reason",
    "register_decoder",
    "register_format",
    "render",
    "run_query",
    "sample_with_key",
    "scramble",
    "select_fields",
    "split_path",
    "to_bytes",
    "to_number",
    "to_numbers",
    "to_text",
    "without_dot_slash",
]
