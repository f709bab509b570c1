"""Files that tdfs does not read, known by their first bytes so that a message can name them."""

import re

from indexer.decoders.signatures import LFS_CAUSE, is_lfs_pointer
from indexer.errors import ShardError
from indexer.storage.locations import is_local
from indexer.storage.stream import Stream

_ARCHIVES = {
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "rar",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x1f\x9d\x90": "Unix compress (.Z)",
    b"LZIP\x01": "lzip",
    b"\x89LZO\0": "lzop",
    b"hsqs": "SquashFS",
    b"07070": "cpio",
    b"MSCF\0\0\0\0": "cab",
}
_TABLES = {b"FEA1": "Feather 1", b"Obj\x01": "Avro"}
_BY_ENDING = {
    ".mdb": "LMDB",
    ".beton": "FFCV",
    ".iso": "ISO 9660",
}
# Zips inside, but nobody who keeps one beside their shards means it as a shard.
_DOCUMENT_ENDINGS = (
    ".npz", ".pt", ".pth", ".pt2", ".ckpt", ".keras", ".whl", ".egg", ".jar",
    ".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".epub",
)  # fmt: skip
# torch pads every header of its zips with an extra field called FB. Before 1.6 it wrote pickles.
_TORCH_ZIP = re.compile(rb"PK\x03\x04.{26}[^/]+/[\w./]+FB..Z*", re.DOTALL)
_TORCH_PICKLE = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def refuse_known(file: Stream, head: bytes, name: str, *, is_compressed: bool) -> None:
    """For a file that no `Format` recognises. Raises if it is known to be something else."""
    if is_lfs_pointer(head):
        cause = about_lfs_pointer(file.name)
    elif kind := unread_format(head, name):
        advice = "; unpack it, or make a tar of it" if is_unread_archive(head) else ""
        cause = f"its format is {kind}, which tdfs does not read{advice}"
    elif is_torch_checkpoint(head):
        cause = "a torch checkpoint, not a shard"
    elif not is_compressed and _is_consolidated(file):
        cause = (
            "a consolidated TensorDict, which is not read; load it with "
            "TensorDict.from_consolidated and save it as a .tdz"
        )
    else:
        return
    raise ShardError(cause, shard=file.name)


def unread_format(head: bytes, name: str) -> str | None:
    """The name of the format, for a file that no `Format` recognises."""
    by_magic = (kind for magic, kind in (_ARCHIVES | _TABLES).items() if head.startswith(magic))
    by_name = (kind for ending, kind in _BY_ENDING.items() if name.lower().endswith(ending))
    return next(by_magic, None) or next(by_name, None)


def is_document(name: str) -> bool:
    return name.lower().endswith(_DOCUMENT_ENDINGS)


def is_unread_archive(head: bytes) -> bool:
    return head.startswith(tuple(_ARCHIVES))


def is_torch_checkpoint(head: bytes) -> bool:
    if head.startswith(b"\x80"):
        return _TORCH_PICKLE in head[:32]
    name_end = 30 + int.from_bytes(head[26:28], "little")
    return head.startswith(b"FB", name_end) and _TORCH_ZIP.match(head) is not None


def _is_consolidated(file: Stream) -> bool:
    """Whether this is what `TensorDict.consolidate(filename=...)` writes."""
    length = int.from_bytes(file.read(file.size - 8, 8), "little") if file.size > 8 else 0
    if not 0 < length <= file.size - 8:
        return False
    return b'"cls' in file.read(file.size - 8 - length, min(length, 4096))


def about_lfs_pointer(location: str) -> str:
    advice = "run `git lfs pull`" if is_local(location) else "give the URL of the file itself"
    return f"{LFS_CAUSE}; {advice}"
