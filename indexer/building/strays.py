"""Which of the files in a source are not shards, and what to tell the user about them."""

import mimetypes
import re
from collections.abc import Container
from itertools import chain, compress
from typing import NamedTuple

from indexer.decoders.lfs import is_lfs_pointer
from indexer.errors import RemoteError, SourceError, TdfsError
from indexer.formats import foreign, promised_format
from indexer.formats.base import HEAD_BYTES, Format
from indexer.formats.detect import formats_by_content
from indexer.storage.listing import SourcePath
from indexer.storage.stream import at_once, in_turn

_LEFTOVER = re.compile(
    r"(?:\.(?:part|partial|filepart|incomplete|download|crdownload|opdownload|aria2|!qb|!ut"
    r"|tmp|temp|bak|backup|old|orig|save|swp|swo)|_?\.gstmp|\.~\d+~|~)\Z",
    re.IGNORECASE,
)
_AWS_DOWNLOAD = re.compile(r"\.(?!\d+\Z)[0-9a-fA-F]{8}\Z")
_WGET_COPY = re.compile(r"\.[1-9][0-9]?\Z")  # `.001` is a part of a split archive
_CHECKPOINT_NAME = re.compile(r"\.pth?\.|ckpt|checkpoint|model|weights", re.IGNORECASE)
# Of datasets, Spark, Delta Lake and TensorBoard.
_BOOKKEEPING = re.compile(
    r"/(?:cache-[^/]*\.arrow|tmp[a-z0-9_]{8}|_(?:common_)?metadata|_delta_log/[^/]*|[^/]*\.tfevents\.[^/]*)\Z"
)
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_MOST_REMOTE_LOOKS = 16  # past which the names are too irregular for an odd one to mean anything
_EXAMPLES = 3
# Zips inside, but nobody who keeps one beside their shards means it as a shard.
_DOCUMENT_ENDINGS = (
    ".npz", ".pt", ".pth", ".pt2", ".bin", ".ckpt", ".keras", ".whl", ".egg", ".jar",
    ".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".epub",
)  # fmt: skip


class Stray(NamedTuple):
    """A kind of file that is passed over."""

    words: str
    looks_like_shard: bool = False
    gives_way: bool = False  # whether it is passed over only if there are other shards


LEFTOVER = Stray("leftovers of downloads, editors or backups", True)
CHECKPOINT = Stray("torch checkpoints", True)
OTHER_REVISION = Stray("revisions in a Hugging Face cache other than refs/main")
EXCLUDED = Stray("files and folders that --exclude names")
JOINED = Stray("parts of an archive that is also there whole")
BOOKKEEPING = Stray("caches, logs and summaries that are in the formats of shards")
NO_SHARD = Stray("files that are not shards")
NUMBERED = Stray("files that are numbered like TFRecord shards, but do not start as one", True)


class SourceWarning(str):
    """A remark on files that look like shards, and so may have been meant as data."""

    __slots__ = ()


def without_leftover_ending(path: SourcePath, named: Container[str]) -> str | None:
    """The name of the file that this is left over from, if it is. `named` are known locations."""
    if path.name.startswith("#") and path.name.endswith("#"):  # by Emacs
        return path.name[1:-1]
    if ending := _LEFTOVER.search(path.name):
        return path.name[: ending.start()]
    if ending := _AWS_DOWNLOAD.search(path.name):
        original = path.name[: ending.start()]
        return original if promised_format(original) else None
    if ending := _WGET_COPY.search(path.name):
        beside = path.parent / path.name[: ending.start()]
        if (beside.location in named or beside.exists()) and not beside.is_folder:
            return beside.name
    return None


def possible_checkpoints(tars: list[SourcePath]) -> list[SourcePath]:
    """The files named `.tar` that are worth a look. The first of a numbered series speaks for it.

    In a store a look takes several requests, so the main series is taken on trust.
    """
    series: dict[str, list[SourcePath]] = {}
    for path in tars:
        series.setdefault(path.name.translate(_WITHOUT_DIGITS), []).append(path)
    main = max(series.values(), key=len, default=[])
    is_clear = len(main) > 1 or len(series) == 1

    def starts_with_checkpoint(paths: list[SourcePath]) -> bool:
        is_trusted = (paths is main and is_clear) or len(series) > _MOST_REMOTE_LOOKS
        if paths[0].is_remote and is_trusted and not _CHECKPOINT_NAME.search(paths[0].name):
            return False
        return look_inside(paths[0]) is CHECKPOINT

    groups = list(series.values())
    each = at_once if any(paths[0].is_remote for paths in groups) else in_turn
    return list(chain.from_iterable(compress(groups, each(starts_with_checkpoint, groups))))


def giving_way(path: SourcePath, shard_format: Format) -> Stray:
    """For a file of a format that is as often a table of labels as it is a shard."""
    if _BOOKKEEPING.search(path.location):
        return BOOKKEEPING
    return Stray(f"{shard_format.label} files beside shards of other formats", gives_way=True)


def look_inside(path: SourcePath) -> Stray | None:
    """None for a shard. A file whose name promises one is one, unless it is a checkpoint."""
    is_promised = promised_format(path.name) is not None
    no_shard = (
        NUMBERED
        if re.search("-[0-9]+-of-[0-9]+", path.name) and "." not in path.name.removesuffix(".gz")
        else NO_SHARD
    )
    is_document = path.name.lower().endswith(_DOCUMENT_ENDINGS)
    try:
        head = b"" if is_document and path.is_remote else path.head(HEAD_BYTES)
        if is_promised:
            return CHECKPOINT if foreign.is_torch_checkpoint(head) else None
        if is_lfs_pointer(head):
            is_known = is_document or mimetypes.guess_type(path.name)[0] is not None
            return Stray("Git LFS pointers, whose files have not been fetched", not is_known)
        if is_document or foreign.is_torch_checkpoint(head):
            return NO_SHARD
        for found in formats_by_content(path, head):
            return giving_way(path, found) if found.gives_way else None
    except (RemoteError, SourceError):
        raise
    except TdfsError:
        return None if is_promised else no_shard  # scanning it will say what is wrong
    if kind := foreign.unread_format(head, path.name):
        return Stray(f"{kind} files, which tdfs does not read", foreign.is_unread_archive(head))
    return no_shard if head else NO_SHARD


def remarks_on(strays: dict[SourcePath, Stray]) -> list[str]:
    names: dict[Stray, list[str]] = {}
    once_each = {path.location: (path, stray) for path, stray in strays.items()}
    for path, stray in once_each.values():
        names.setdefault(stray, []).append(path.location if stray.looks_like_shard else path.name)
    remarks = []
    for stray, found in names.items():
        examples = ", ".join(found[:_EXAMPLES]) + " and others" * (len(found) > _EXAMPLES)
        remark = f"passed over {stray.words}: {len(found):,} ({examples})"
        remarks.append(SourceWarning(remark) if stray.looks_like_shard else remark)
    return remarks
