"""Telling which files are the parts of one archive, as `split` and 7-Zip name them."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from string import ascii_lowercase, digits
from typing import NamedTuple, TypeAlias

from indexer.errors import ShardError, SourceError
from indexer.formats.base import HEAD_BYTES
from indexer.formats.detect import format_by_name, formats_by_content
from indexer.formats.registry import known_formats
from indexer.storage import compression
from indexer.storage.listing import SourcePath, source_path
from indexer.storage.opening import JoinedFile
from indexer.storage.stream import Origin

_PART = re.compile(r"(.+?)([._-]part[._-]?|[._-])([a-z]{2,6}|[0-9]{1,6})", re.DOTALL)
_EARLY_COUNT = re.compile(r"a+[a-z]|0[0-9]+")  # unlike `.gz`, `.asc` or wget's `.1`
_LIKE_A_COUNT = re.compile(r"(?:[._-]|part)a+[a-z]\Z|[0-9]\Z")
# After any prefix, as in `xaa`, `photos_part_00` and `x.tar.gzaa`.
_FIRST_PART = re.compile(r"(.*?)([._-]?)(a{2,6}|0{1,5}[01])", re.DOTALL)

# Files by their count, under the archive's location, what precedes the count, and if it is digits.
_Series: TypeAlias = dict[tuple[str, str, bool], dict[str, SourcePath]]


class SplitArchive(NamedTuple):
    """Files that make one shard, which has the name that they share."""

    whole: SourcePath
    endings: tuple[str, ...]  # in order, with the first that is missing if any is
    files: list[SourcePath]


def split_archives(paths: Mapping[str, SourcePath]) -> Iterator[SplitArchive]:
    """Among paths by their locations. A part that is named alone brings those beside it."""
    has_counts = any(_LIKE_A_COUNT.search(location[-10:]) for location in paths)  # most have none
    named = list(_named_as_parts(_series(paths.values()))) if has_counts else []
    yield from named
    taken = {file.location for archive in named for file in archive.files}
    for location in sorted(at for at in paths if at.endswith(("aa", "00", "01"))):
        if location not in taken and (found := _with_any_prefix(paths[location], paths)):
            taken.update(file.location for file in found.files)
            yield found


def _named_as_parts(series: _Series) -> Iterator[SplitArchive]:
    by_folder: dict[str, _Series] = {}
    for (location, mark, is_numeric), files in series.items():
        first = next(iter(files.values()))
        is_marked = is_numeric and "part" in mark
        if not is_marked and not any(map(_EARLY_COUNT.fullmatch, files)):
            continue
        if len(files) == 1 and not first.is_remote:
            if first.parent.location not in by_folder:
                by_folder[first.parent.location] = _series(first.parent.children())
            files = by_folder[first.parent.location].get((location, mark, is_numeric), {}) | files
        counts = _in_order(files, is_marked=is_marked)
        present = [files[count] for count in counts if count in files]
        if all(map(_is_whole, present[1:] + present[:1])):
            continue
        if (
            counts[0].lstrip("0") == "1"
            and counts[0] in files
            and not _starts_an_archive(present[0])
        ):
            counts.insert(0, "0" * len(counts[0]))
        endings = tuple(mark + count for count in counts)
        yield SplitArchive(source_path(location, first.access), endings, present)


def _with_any_prefix(first: SourcePath, paths: Mapping[str, SourcePath]) -> SplitArchive | None:
    """Such names may as well be those of separate shards, so the content must show a cut."""
    match = _FIRST_PART.fullmatch(first.name)
    if not match or not match[1] or not first.location.endswith(match[2] + match[3]):
        return None
    prefix = first.location.removesuffix(match[3])
    whole = source_path(prefix.removesuffix(match[2]), first.access)

    def part(count: str) -> SourcePath | None:
        if first.is_remote:
            return paths.get(prefix + count)
        path = source_path(prefix + count, first.access)
        return path if os.path.isfile(path.location) else None

    def run(count: str | None) -> Iterator[tuple[str, SourcePath]]:
        while count and (path := part(count)):
            yield match[2] + count, path
            count = next(filter(part, _successors(count)), None)

    is_promised = format_by_name(whole.name) is not None
    if not is_promised and (whole.location in paths or whole.exists()):
        return None
    pair = [path for _, path in islice(run(match[3]), 2)]
    if len(pair) < 2 or not _is_cut_between(*pair, is_promised=is_promised):
        return None
    parts = dict(run(match[3]))
    return SplitArchive(whole, tuple(parts), list(parts.values()))


def _is_cut_between(first: SourcePath, second: SourcePath, *, is_promised: bool) -> bool:
    """A glance cannot tell if compressed data is whole, so the name or equal sizes must agree."""
    if _starts_an_archive(second) or not _starts_an_archive(first):
        return False
    is_compressed = compression.sniff(first.head(HEAD_BYTES), first.name) is not None
    if not any(second.head(HEAD_BYTES)) or (not is_compressed and _is_whole(first)):
        return False
    return is_promised or first.open().size == second.open().size


def require_not_first_part(origin: Origin, error: ShardError) -> None:
    """For a single file that seems damaged, but whose name may be that of a first part."""
    name = os.path.basename(origin.name)
    if _FIRST_PART.fullmatch(name) and not (format_by_name(name) or isinstance(origin, JoinedFile)):
        raise ShardError(
            error.cause,
            shard=origin.name,
            remedy="If it is the first part of a split archive, give the parts the archive's name, "
            "a dot and their count, as in data.tar.gz.aa and data.tar.gz.ab.",
        ) from None


def require_last_part(origin: Origin) -> None:
    """For an archive that ends too soon. Only its last part would be smaller than the first."""
    if isinstance(origin, JoinedFile) and origin.files[-1].size == origin.files[0].size:
        last = origin.endings[-1]
        match = _PART.fullmatch("x" + last)
        mark, count = match.group(2, 3) if match else ("", last)
        missing = origin.name + mark + _successors(count)[0]
        cause = f"the archive is cut short or damaged; its part {missing} seems to be missing"
        raise SourceError(cause, shard=origin.name) from None


def _series(paths: Iterable[SourcePath]) -> _Series:
    series: _Series = {}
    for path in paths:
        match = _PART.fullmatch(path.name)
        if match and format_by_name(match[1]) and path.location.endswith(match[2] + match[3]):
            whole = path.location.removesuffix(match[2] + match[3])
            series.setdefault((whole, match[2], match[3].isdigit()), {})[match[3]] = path
    return series


def _in_order(files: dict[str, SourcePath], *, is_marked: bool) -> list[str]:
    early = (count for count in files if is_marked or _EARLY_COUNT.fullmatch(count))
    lowest = min(early, key=lambda count: (len(count), count))
    width = len(lowest)
    counts = [("0" if int(lowest) == 0 else "1").zfill(width) if lowest.isdigit() else "a" * width]
    while counts[-1] in files:
        following = _successors(counts[-1])
        counts.append(next((count for count in following if count in files), following[0]))
    # Beyond the run, `x.tar.gz` is a shard of its own and `x.tar.sig` is no part either.
    later = [
        count
        for count in sorted(files.keys() - set(counts))
        if count.isdigit()
        or (
            len(count) == width
            and not format_by_name(files[count].name)
            and count[:-2] in "a" * width
        )
    ]
    return counts + later if later else counts[:-1]


def _successors(count: str) -> list[str]:
    """The next count, and any longer one that GNU split goes on with, as `9000` after `89`."""
    alphabet = digits if count.isdigit() else ascii_lowercase
    first, last = alphabet[0], alphabet[-1]
    head = count.rstrip(last)
    raised = head[:-1] + alphabet[alphabet.index(head[-1]) + 1] if head else alphabet[1]
    plain = raised + first * (len(count) - len(head))
    return [plain, plain + 2 * first] if not raised.strip(last) else [plain]


def _starts_an_archive(path: SourcePath) -> bool:
    try:
        file = path.open()
        return bool(formats_by_content(path, file.read(0, min(HEAD_BYTES, file.size))))
    except ShardError:
        return False


def _is_whole(path: SourcePath) -> bool:
    """A cut may fall just before a member's header, so the end counts too."""
    if not (path.is_remote or path.exists()) or not _starts_an_archive(path):
        return False
    file = path.open()
    head = file.read(0, min(HEAD_BYTES, file.size))
    return all(found.has_end(file) for found in known_formats() if found.recognises(head))
