"""The shard formats, and telling a file's format from its content.

A new format is a module or package with a `Format`, and an entry in `FORMATS`.
"""

from typing import NamedTuple

from indexer.decoders.lfs import is_lfs_pointer
from indexer.errors import ShardError, damaged
from indexer.formats import foreign
from indexer.formats.base import HEAD_BYTES, Format, Scan, ScanStream
from indexer.formats.columnar import Arrow, Parquet
from indexer.formats.mds import Mds
from indexer.formats.tar import Tar
from indexer.formats.tensordict import TensorDictFormat, is_consolidated
from indexer.formats.tfrecord import NUMBERED, TfRecord, is_zlib_compressed
from indexer.formats.zip import Zip, find_end
from indexer.options import BuildOptions
from indexer.storage import compression, extents
from indexer.storage.extents import blocks, whole_stream
from indexer.storage.listing import SourcePath, source_path
from indexer.storage.local import LocalFolder
from indexer.storage.locations import Access
from indexer.storage.stream import Origin

# Tried in order: a .tdz is also a zip, and a tar or a TFRecord may hold one near its start.
FORMATS: dict[str, Format] = {
    f.name: f for f in (Tar(), TfRecord(), TensorDictFormat(), Zip(), Mds(), Parquet(), Arrow())
}

_COMPRESSED = ("", ".gz", ".zst", ".zstd", ".bz2", ".xz", ".br", ".snappy")
_SHARD_ENDINGS = {
    suffix + compression: shard_format
    for shard_format in FORMATS.values()
    for suffix in shard_format.suffixes
    for compression in _COMPRESSED
}


class Detected(NamedTuple):
    candidates: list[Format]
    codec: str | None


def promised_format(path: str) -> Format | None:
    """The format that a file's name promises, if any."""
    name = path.lower()
    if ".tfrec" in name:
        name = NUMBERED.sub("", name)
    last = name.rfind(".")
    endings = name[last:], name[name.rfind(".", 0, max(last, 0)) :]
    return _SHARD_ENDINGS.get(endings[0]) or _SHARD_ENDINGS.get(endings[1])


def is_numbered(name: str) -> bool:
    """Whether it is like `train-00000-of-01024`, as TFRecord files often are."""
    return NUMBERED.search(name) is not None


def format_by_content(path: SourcePath, head: bytes) -> Format | None:
    """Of a file that starts with `head`, once it is decompressed."""
    if head and _codec(head, path.name):
        head = _inflated_head(path.open())[0]
    return next((f for f in FORMATS.values() if any(head) and f.recognises(head)), None)


def is_shard_folder(folder: SourcePath) -> bool:
    return any(found.folder_is_shard(folder) for found in FORMATS.values())


def detect(origin: Origin) -> Detected:
    if isinstance(origin, LocalFolder):
        return Detected([FORMATS["tensordict"]], None)
    head, codec = _inflated_head(origin)
    promised = promised_format(origin.name)
    candidates = [found for found in FORMATS.values() if found.recognises(head)]
    if not any(head) and promised is not FORMATS["tar"]:
        candidates = []
    if candidates:
        return Detected(candidates, codec)
    if not head and (promised is FORMATS["tfrecord"] or is_numbered(origin.name)):
        return Detected([FORMATS["tfrecord"]], codec)  # what TensorFlow writes for no records
    if not head:
        raise damaged(origin.name, 0, "the file is empty")
    if is_lfs_pointer(head):
        raise ShardError(foreign.about_lfs_pointer(origin.name), shard=origin.name)
    # Before looking for a zip's end, which an archive that holds a zip may have as well.
    if kind := foreign.unread_format(head, origin.name):
        advice = "; unpack it, or make a tar of it" if foreign.is_unread_archive(head) else ""
        raise ShardError(
            f"its format is {kind}, which tdfs does not read{advice}", shard=origin.name
        )
    if foreign.is_torch_checkpoint(head):
        raise ShardError("a torch checkpoint, not a shard", shard=origin.name)
    if not codec and is_consolidated(origin):
        raise ShardError(
            "a consolidated TensorDict, which is not read; load it with "
            "TensorDict.from_consolidated and save it as a .tdz",
            shard=origin.name,
        )
    may_be_zip = promised is not FORMATS["tar"] and not (promised and promised.gives_way)
    if not codec and may_be_zip and find_end(origin) is not None:
        return Detected([FORMATS["tensordict"], FORMATS["zip"]], None)  # with something in front
    raise ShardError(
        f"at offset 0: not {_expected(promised)}, or one whose "
        f"first header is damaged or cut short (it starts with {head[:16]!r})",
        shard=origin.name,
    )


def _expected(promised: Format | None) -> str:
    if promised and promised.gives_way:
        return f"a shard in the {promised.label} format"
    return "a tar, zip, TensorDict or MDS shard"


def _codec(head: bytes, name: str) -> str | None:
    return compression.sniff(head, name) or ("zlib" if is_zlib_compressed(head) else None)


def _inflated_head(origin: Origin) -> tuple[bytes, str | None]:
    head = origin.read(0, min(HEAD_BYTES, origin.size))
    # A tar's first name, a record's length or an MDS shard's count can look like a codec's magic.
    is_known = any(head) and any(FORMATS[name].recognises(head) for name in ("tar", "tfrecord"))
    is_plain = is_known or is_lfs_pointer(head)
    codec = None if is_plain else _codec(head, origin.name)
    if codec and origin.name.endswith(".mds") and FORMATS["mds"].recognises(head):
        codec = None
    return (extents.first_bytes(origin, codec, HEAD_BYTES) if codec else head), codec


def open_and_scan(
    origin: Origin, access: Access, options: BuildOptions, *, scanner: int | None = None
) -> tuple[Format, ScanStream, Scan]:
    """`scanner` is the index format whose rules to scan by, where they are not today's."""
    candidates, codec = detect(origin)
    extents = []
    if codec:
        cut = blocks if candidates[0].reads_in_blocks else whole_stream
        extents = cut(origin, codec)
    for shard_format in candidates:
        stream = ScanStream(origin, extents, source_path(origin.name, access), shard_format.decode)
        stream.has_format_1_rules = scanner == 1
        if contents := shard_format.scan(stream, options):
            return shard_format, stream, contents
    raise ShardError("not a shard of any format that tdfs reads", shard=origin.name)
