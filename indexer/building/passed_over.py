"""Which of the files in a source are not shards, and what to tell the user about them."""

import mimetypes
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from indexer.decoders.signatures import is_lfs_pointer
from indexer.errors import MissingShardError, RemoteError, ShardError, SourceError, TdfsError
from indexer.formats import other_formats
from indexer.formats.base import HEAD_BYTES, Format, Priority
from indexer.formats.detect import format_by_name, formats_by_content, is_named_as_shard
from indexer.options import BuildOptions
from indexer.storage.listing import SourcePath
from indexer.storage.stream import thread_map

_Found = TypeVar("_Found")

_LEFTOVER = re.compile(
    r"(?:\.(?:part|partial|filepart|incomplete|download|crdownload|opdownload|aria2|!qb|!ut"
    r"|tmp|temp|bak|backup|old|orig|save|swp|swo)|_?\.gstmp|\.~\d+~|~)\Z",
    re.IGNORECASE,
)
_AWS_DOWNLOAD = re.compile(r"\.(?!\d+\Z)[0-9a-fA-F]{8}\Z")
_WGET_COPY = re.compile(r"\.[1-9][0-9]?\Z")  # `.001` is a part of a split archive
_CHECKPOINT_ENDINGS = (".tar", ".bin")  # which PyTorch's tutorials and transformers give them
_CHECKPOINT_NAME = re.compile(r"\.pth?\.|ckpt|checkpoint|model|weights", re.IGNORECASE)
_METADATA_NAME = re.compile(r"metadata(?:\.[a-z][a-z0-9]*)+")
_PART = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)(?:-[0-9a-f]{6,})?([^/]*)", re.DOTALL)
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_MOST_REMOTE_LOOKS = 16  # past which the names are too irregular for an odd one to mean anything
_EXAMPLES = 3
CHOOSE_A_FORMAT = (
    "Say which are the dataset with `tdfs index --format NAME`, or format= in build_index."
)


class Reason(NamedTuple):
    """A kind of file that is passed over."""

    words: str
    looks_like_shard: bool = False


LEFTOVER = Reason("leftovers of downloads, editors or backups", True)
CHECKPOINT = Reason("torch checkpoints", True)
OTHER_REVISION = Reason("revisions in a Hugging Face cache other than refs/main")
EXCLUDED = Reason("files and folders that --exclude names")
OTHER_FORMAT = Reason("files of other formats than --format names")
JOINED = Reason("parts of an archive that is also there whole")
BOOKKEEPING = Reason("caches, logs and summaries that are in the formats of shards")
UNLISTED = Reason("files that the manifest of their folder does not list")
UNCOMMITTED = Reason("tables in folders that start with _")
METADATA = Reason("files named metadata.*")
NO_SHARD = Reason("files that are not shards")


class SourceWarning(str):
    """A note on files that look like shards, and so may have been meant as data."""

    __slots__ = ()


def classify(
    files: Mapping[SourcePath, bool],
    by_name: Mapping[SourcePath, Format | None],
    named: Container[str],
    options: BuildOptions,
) -> dict[SourcePath, Format | Reason]:
    """The format of each file, or why it is no shard. One that only a scan can judge is left out.

    Args:
        files: Each with whether it must be a shard, whatever it looks like.
        by_name: The formats that their names promise.
        named: The locations that the source names.
        options: Those of the build.
    """
    kinds: dict[SourcePath, Format | Reason] = {}
    unsure, leftovers = [], []
    for path, must_be_shard in files.items():
        if promised := by_name[path]:
            kinds[path] = promised
        elif (original := _without_leftover_ending(path, named)) is None:
            unsure += [] if must_be_shard else [path]
        elif must_be_shard or is_named_as_shard(original):
            kinds[path] = LEFTOVER
        else:
            leftovers.append(path)
    for path in _checkpoints([path for path in files if by_name[path]]):
        kinds[path] = CHECKPOINT if is_named_as_shard(path.name) else NO_SHARD
    kinds |= for_each(partial(_look_inside, chosen=options.format), unsure + leftovers)
    kinds |= {path: LEFTOVER for path in leftovers if isinstance(kinds[path], Format)}
    for path, found in kinds.items():
        if isinstance(found, Reason):
            continue
        if found.bookkeeping and found.bookkeeping.search(path.location):
            kinds[path] = BOOKKEEPING
        elif options.format not in ("", found.name):
            kinds[path] = OTHER_FORMAT
    return kinds


def outranked(formats: Mapping[SourcePath, Format | None]) -> dict[SourcePath, Reason]:
    """The one rule for a source with several formats: only those of the highest priority count."""
    highest = max((f.priority if f else Priority.SHARD for f in set(formats.values())), default=0)
    kinds = {found for found in formats.values() if found and found.priority == highest}
    if highest == Priority.LAST and len(kinds) > 1:
        sizes = Counter[Format | None]()
        for path, size in for_each(size_of, list(formats)).items():
            sizes[formats[path]] += size
        kinds = {max(kinds, key=lambda found: (sizes[found], found.name))}
    return {
        path: Reason(f"{found.label} files beside shards of other formats")
        for path, found in formats.items()
        if found and found not in kinds
    }


def size_of(path: SourcePath) -> int:
    with suppress(MissingShardError, ShardError, SourceError):  # which is for a scan to say
        return path.open().stamp.size
    return 0


def by_place(path: str, found: Format | None) -> Reason | None:
    """For a shard that no manifest lists, by its path below the source."""
    *folders, name = path.split("/")
    if found and found.is_table and any(folder.startswith("_") for folder in folders):
        return UNCOMMITTED
    return METADATA if _METADATA_NAME.fullmatch(name) else None


def check_series(locations: Iterable[str]) -> list[str]:
    """Refuses two generations of files named like `00001-of-00004`, and notes absent parts."""
    series: dict[tuple[str, str], tuple[int, dict[int, str]]] = {}
    for location in locations:
        if "of" in location and (part := _PART.fullmatch(location)):
            number, count = int(part[2]), int(part[3])
            expected, parts = series.setdefault((part[1], part[4]), (count, {}))
            if count != expected or parts.setdefault(number, location) != location:
                raise SourceError(
                    f"{parts.get(number) or min(parts.values())} and {location} are of two "
                    "generations of one series",
                    remedy="Remove the older files, or leave them out with `tdfs index --exclude`.",
                )
    return [
        SourceWarning(f"{min(parts.values())}: only {len(parts)} of the {count} parts are there")
        for count, parts in series.values()
        if len(parts) < count
    ]


def notes_on(reasons: dict[SourcePath, Reason]) -> list[str]:
    names: dict[Reason, list[str]] = {}
    once_each = {path.location: (path, reason) for path, reason in reasons.items()}
    for path, reason in once_each.values():
        names.setdefault(reason, []).append(path.location if reason.looks_like_shard else path.name)
    notes = []
    for reason, found in names.items():
        examples = ", ".join(found[:_EXAMPLES]) + " and others" * (len(found) > _EXAMPLES)
        note = f"passed over {reason.words}: {len(found):,} ({examples})"
        notes.append(SourceWarning(note) if reason.looks_like_shard else note)
    return notes


def _without_leftover_ending(path: SourcePath, named: Container[str]) -> str | None:
    """The name of the file that this is left over from, if it is."""
    if path.name.startswith("#") and path.name.endswith("#"):  # by Emacs
        return path.name[1:-1]
    if ending := _LEFTOVER.search(path.name):
        return path.name[: ending.start()]
    if ending := _AWS_DOWNLOAD.search(path.name):
        original = path.name[: ending.start()]
        return original if format_by_name(original) else None
    if ending := _WGET_COPY.search(path.name):
        beside = path.parent / path.name[: ending.start()]
        if (beside.location in named or beside.exists()) and not beside.is_folder:
            return beside.name
    return None


def _checkpoints(paths: list[SourcePath]) -> list[SourcePath]:
    """Among files that are named like shards. The first of a numbered series speaks for it.

    In a store a look takes several requests, so the main series is taken on trust.
    """
    series: dict[str, list[SourcePath]] = {}
    for path in paths:
        if path.name.lower().endswith(_CHECKPOINT_ENDINGS):
            series.setdefault(path.name.translate(_WITHOUT_DIGITS), []).append(path)
    main = max(series.values(), key=len, default=[])
    is_clear = len(main) > 1 or len(series) == 1

    def is_worth_a_look(first: SourcePath) -> bool:
        is_trusted = (first is main[0] and is_clear) or len(series) > _MOST_REMOTE_LOOKS
        return not (first.is_remote and is_trusted) or bool(_CHECKPOINT_NAME.search(first.name))

    by_first = {files[0]: files for files in series.values() if is_worth_a_look(files[0])}

    def confirmed(some: list[SourcePath]) -> list[SourcePath]:
        return [path for path, is_one in for_each(_is_checkpoint, some).items() if is_one]

    return confirmed([path for first in confirmed([*by_first]) for path in by_first[first]])


def _is_checkpoint(path: SourcePath) -> bool:
    try:
        return other_formats.is_torch_checkpoint(path.head(HEAD_BYTES))
    except (RemoteError, SourceError):
        raise
    except TdfsError:
        return False  # scanning it will say what is wrong


def _look_inside(path: SourcePath, chosen: str) -> Format | Reason:
    is_document = other_formats.is_document(path.name)
    try:
        head = b"" if is_document and path.is_remote else path.head(HEAD_BYTES)
        if is_lfs_pointer(head):
            is_known = is_document or mimetypes.guess_type(path.name)[0] is not None
            return Reason("Git LFS pointers, whose files have not been fetched", not is_known)
        if is_document or other_formats.is_torch_checkpoint(head):
            return NO_SHARD
        if found := formats_by_content(path, head):
            return min(found, key=lambda one: (one.name != chosen, one.is_dialect))
    except (RemoteError, SourceError):
        raise
    except TdfsError:
        return NO_SHARD
    if kind := other_formats.unread_format(head, path.name):
        return Reason(
            f"{kind} files, which tdfs does not read", other_formats.is_unread_archive(head)
        )
    return NO_SHARD


def for_each(
    look: Callable[[SourcePath], _Found], paths: list[SourcePath]
) -> dict[SourcePath, _Found]:
    """Looking inside a remote file takes several requests, so all are looked at together."""
    is_remote = any(path.is_remote for path in paths)
    return dict(zip(paths, thread_map(look, paths, when=is_remote), strict=True))
