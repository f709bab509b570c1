# The door: every name by which `tdfs` reaches an index or a shard, and where it is defined.
# Modules that know of neither, such as `schema`, `batch`, `errors` and `decoders`,
# it imports directly.

from .building.refresh import Indexer, Report
from .building.sources import Source
from .building.workers import ProcessPool
from .database.query import ReasonToStop
from .database.spill import SortedEntries
from .formats.base import Format, Priority, Reader, RecordReader, Scan
from .formats.mds import MAX_MDS_HEADER_BYTES, parse_mds_manifest
from .formats.registry import register_format
from .index import Build, Index, as_it_stands, build_index, latest_build, open_snapshot
from .options import BuildOptions
from .reading.keys import Location
from .reading.members import Member, Members
from .reading.snapshot import Snapshot
from .reading.subsets import Subset, parts_by_hash, scramble
from .reading.summary import FieldSummary, Summary
from .reading.timeline import Timeline
from .storage.cache import Cache, cache_folder
from .storage.cache_file import HeldFile
from .storage.extents import ShardStream
from .storage.listing import SourcePath
from .storage.locations import StorageOptions, public
from .storage.locks import hold_alone, locked
from .storage.mount_table import kernel_mounts, mount_points

__all__ = [
    "MAX_MDS_HEADER_BYTES",
    "Build",
    "BuildOptions",
    "Cache",
    "FieldSummary",
    "Format",
    "HeldFile",
    "Index",
    "Indexer",
    "Location",
    "Member",
    "Members",
    "Priority",
    "ProcessPool",
    "Reader",
    "ReasonToStop",
    "RecordReader",
    "Report",
    "Scan",
    "ShardStream",
    "Snapshot",
    "SortedEntries",
    "Source",
    "SourcePath",
    "StorageOptions",
    "Subset",
    "Summary",
    "Timeline",
    "as_it_stands",
    "build_index",
    "cache_folder",
    "hold_alone",
    "kernel_mounts",
    "latest_build",
    "locked",
    "mount_points",
    "open_snapshot",
    "parse_mds_manifest",
    "parts_by_hash",
    "public",
    "register_format",
    "scramble",
]
