"""Telling a shard's format, by its name and by its content, and scanning it as that."""

from collections.abc import Sequence
from typing import NamedTuple

from indexer.decoders.signatures import is_lfs_pointer
from indexer.errors import DamagedShardError, ShardError, TdfsError, damaged
from indexer.formats import other_formats
from indexer.formats.base import HEAD_BYTES, Format, Priority, Scan, ScanStream
from indexer.formats.files import Files
from indexer.formats.registry import known_formats
from indexer.options import BuildOptions
from indexer.storage import compression, extents
from indexer.storage.extents import InnerFile
from indexer.storage.listing import SourcePath, listed_folder, source_path
from indexer.storage.locations import Access
from indexer.storage.loose import LooseFiles
from indexer.storage.stream import Folder, Origin

_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".br", ".snappy")


class _Start(NamedTuple):
    """The first bytes of a file once it is decompressed, and the formats that recognise them."""

    head: bytes
    codec: str | None
    formats: list[Format]


def without_compression(name: str) -> str:
    """In lower case."""
    name = name.lower()
    return name.rpartition(".")[0] if name.endswith(_COMPRESSED) else name


def format_by_name(name: str, chosen: str = "") -> Format | None:
    """The format that a file's name promises, if any. `chosen` is that of `--format`."""
    bare = without_compression(name)
    for found in [*known_formats(chosen), *known_formats()] if chosen else known_formats():
        may_be = len(bare) < len(name) or found.name == chosen
        is_named = found.is_named(bare) and (found.name == chosen or not found.is_dialect)
        if is_named or (may_be and bare.endswith(found.possible_suffixes)):
            return found
    return None


def priority_by_name(name: str) -> Priority:
    """Of a file that is taken for a shard."""
    return found.priority if (found := format_by_name(name)) else Priority.SHARD


def is_named_as_shard(name: str) -> bool:
    """Whether it is named as files are that have no other use."""
    return (found := format_by_name(name)) is not None and found.priority > Priority.LAST


def formats_by_content(path: SourcePath, head: bytes) -> list[Format]:
    """Those that recognise a file that starts with `head`. It is opened only to decompress it."""
    formats = known_formats()
    found = _recognising(head, formats)
    if found or not (head and _codec(head, path.name)):
        return found
    return _start_of(path.open(), formats).formats


def format_of_folder(folder: SourcePath, options: BuildOptions) -> Format | None:
    """The format that takes a whole folder as one shard, if any does."""
    for shard_format in known_formats(options.format):
        claimed = None if shard_format.manifest else shard_format.claim(folder, options)
        if claimed and claimed[0].location == folder.location:
            return shard_format
    return None


def open_and_scan(
    origin: Origin, access: Access, options: BuildOptions, name_in_index: str = ""
) -> tuple[Format, ScanStream, Scan]:
    path = source_path(origin.name, access)

    def scan_as(formats: list[Format], codec: str | None) -> tuple[Format, ScanStream, Scan] | None:
        cut = extents.blocks if formats[0].reads_in_blocks else extents.whole_stream
        compressed = cut(origin, codec) if codec else []
        for shard_format in formats:
            stream = ScanStream(origin, compressed, path)
            stream.shard_name = name_in_index
            if scan := _scan(shard_format, stream, options):
                return shard_format, stream, scan
        return None

    if isinstance(origin, Folder):
        is_listed = origin.is_remote and not isinstance(origin, LooseFiles)
        path = listed_folder(origin.name, origin.paths(), access) if is_listed else path
        owner = Files() if isinstance(origin, LooseFiles) else format_of_folder(path, options)
        if found := owner and scan_as([owner], None):
            return found
        raise ShardError("a folder that is not a shard of any format", shard=origin.name)

    chosen = "" if isinstance(origin, InnerFile) else options.format
    formats = known_formats(chosen)
    head, codec, recognising = _start_of(origin, formats)
    expected = formats[0] if chosen else format_by_name(path.name)
    if recognising:
        found = scan_as(recognising, codec)
    else:
        if not expected or expected.has_signature or is_lfs_pointer(head):
            name = "" if expected else origin.name
            other_formats.refuse_known(origin, head, name, is_compressed=codec is not None)
        try:  # it may have no signature, no records, or something else in front
            found = scan_as([expected], codec) if expected else None
        except DamagedShardError:
            is_zeroed = head and not any(head)  # which says less than the format's own error
            if is_zeroed or (expected and not expected.has_signature):
                raise
            found = None
    if found:
        return found
    if not head:
        raise damaged(origin.name, 0, "the file is empty")
    kind = f"{expected.label} shard" if expected else f"shard of any format ({labels(formats)})"
    article = "an" if kind[0] in "AEIOUaeiou" else "a"
    raise ShardError(
        f"at offset 0: not {article} {kind}, or one whose first header is damaged or cut short "
        f"(it starts with {head[:16]!r})",
        shard=origin.name,
        remedy="If it is a folder, end its URL with a slash." * (origin.is_remote and not expected),
    )


def labels(formats: Sequence[Format]) -> str:
    return ", ".join(sorted((found.label for found in formats), key=str.lower))


def _scan(shard_format: Format, stream: ScanStream, options: BuildOptions) -> Scan | None:
    try:
        scan = shard_format.scan(stream, options)
        if scan:
            scan.check()
        return scan
    except (TdfsError, MemoryError):
        raise
    except Exception as error:  # a plug-in's library has errors of its own
        cause = f"its scan as {shard_format.label} failed ({type(error).__name__}: {error})"
        raise ShardError(cause, shard=stream.name) from error


def _start_of(origin: Origin, formats: list[Format]) -> _Start:
    head = origin.read(0, min(HEAD_BYTES, origin.size))
    # A file that is not compressed can start like one, as a tar does by its first member's name.
    plain = _Start(head, None, _recognising(head, formats))
    codec = None if plain.formats or is_lfs_pointer(head) else _codec(head, origin.name)
    if not codec:
        return plain
    try:
        head = extents.first_bytes(origin, codec, HEAD_BYTES)
    except DamagedShardError:
        if codec == "zlib":  # which has next to no signature, so it was likely something else
            return plain
        raise
    found = _recognising(head, formats)
    return plain if codec == "zlib" and head and not found else _Start(head, codec, found)


def _recognising(head: bytes, formats: list[Format]) -> list[Format]:
    return [found for found in formats if found.recognises(head)] if any(head) else []


def _codec(head: bytes, name: str) -> str | None:
    is_zlib = len(head) > 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return compression.sniff(head, name) or ("zlib" if is_zlib else None)
