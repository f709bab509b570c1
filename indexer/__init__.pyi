# The door: every name that `tdfs` may import from `indexer`, and where it is defined.

from .batch import Batch, Column, Spans
from .building.refresh import Indexer, Report
from .building.sources import Source
from .content import Content, ContentFile, InMemory, peek
from .database.members import Member
from .database.query import ReasonToStop
from .database.spill import SortedEntries
from .decoders.base import DecodeOptions, Decoder, PickleNeededError
from .decoders.dtypes import ITEM_SIZES, numpy_dtype
from .decoders.media import extension_by_content
from .decoders.preview import render
from .decoders.registry import register_decoder
from .decoders.stored import StoredValue
from .formats.base import Format, Priority, Reader, RecordReader, Scan
from .formats.mds import MAX_MDS_HEADER_BYTES, parse_mds_manifest
from .formats.registry import register_format
from .index import Build, Index, build_index, latest_build, open_snapshot
from .options import BuildOptions
from .reading.keys import Location, to_number, to_numbers
from .reading.members import Members
from .reading.snapshot import Snapshot
from .reading.subsets import Subset, scramble
from .reading.summary import FieldSummary, Summary
from .reading.timeline import USUAL_END, USUAL_IDS, Timeline
from .schema import ANY_BYTES, KEY, KEY_FIELD, Field, FieldName, Fields, Integers, Kind, Selection
from .storage.cache import Cache, cache_folder
from .storage.checked import HeldFile
from .storage.extents import ShardStream
from .storage.listing import SourcePath, kernel_mounts, mount_points
from .storage.locations import StorageOptions, public
from .storage.locks import hold_alone, locked
from .storage.stream import at_once, in_turn

__all__ = [
    "ANY_BYTES",
    "ITEM_SIZES",
    "KEY",
    "KEY_FIELD",
    "MAX_MDS_HEADER_BYTES",
    "USUAL_END",
    "USUAL_IDS",
    "Batch",
    "Build",
    "BuildOptions",
    "Cache",
    "Column",
    "Content",
    "ContentFile",
    "DecodeOptions",
    "Decoder",
    "Field",
    "FieldName",
    "FieldSummary",
    "Fields",
    "Format",
    "HeldFile",
    "InMemory",
    "Index",
    "Indexer",
    "Integers",
    "Kind",
    "Location",
    "Member",
    "Members",
    "PickleNeededError",
    "Priority",
    "Reader",
    "ReasonToStop",
    "RecordReader",
    "Report",
    "Scan",
    "Selection",
    "ShardStream",
    "Snapshot",
    "SortedEntries",
    "Source",
    "SourcePath",
    "Spans",
    "StorageOptions",
    "StoredValue",
    "Subset",
    "Summary",
    "Timeline",
    "at_once",
    "build_index",
    "cache_folder",
    "extension_by_content",
    "hold_alone",
    "in_turn",
    "kernel_mounts",
    "latest_build",
    "locked",
    "mount_points",
    "numpy_dtype",
    "open_snapshot",
    "parse_mds_manifest",
    "peek",
    "public",
    "register_decoder",
    "register_format",
    "render",
    "scramble",
    "to_number",
    "to_numbers",
]
