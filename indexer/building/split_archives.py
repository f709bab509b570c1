"""Telling which files are the parts of one archive, as `split` and 7-Zip name them."""

import re
from collections.abc import Iterable, Iterator
from string import ascii_lowercase, digits
from typing import NamedTuple, TypeAlias

from indexer.errors import ShardError, SourceError
from indexer.formats import FORMATS, has_shard_content, promised_format
from indexer.formats.base import HEAD_BYTES
from indexer.storage.joined import JoinedFile
from indexer.storage.listing import SourcePath, source_path
from indexer.storage.stream import Origin

_PART = re.compile(r"(.+?)([._-]part[._-]?|[._-])([a-z]{2,6}|[0-9]{1,6})", re.DOTALL)
_EARLY_COUNT = re.compile(r"a+[a-z]|0[0-9]+")  # unlike `.gz`, `.asc` or wget's `.1`

# Files by their count, under the archive's location, what precedes the count, and if it is digits.
_Series: TypeAlias = dict[tuple[str, str, bool], dict[str, SourcePath]]


class SplitArchive(NamedTuple):
    """Files that make one shard, which has the name that they share."""

    whole: SourcePath
    endings: tuple[str, ...]  # in order, with the first that is missing if any is
    files: list[SourcePath]


def split_archives(paths: Iterable[SourcePath]) -> Iterator[SplitArchive]:
    """A part that is named alone brings the others of its folder."""
    by_folder: dict[str, _Series] = {}
    for (location, mark, is_numeric), files in _series(paths).items():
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


def require_last_part(origin: Origin) -> None:
    """For an archive that ends too soon. Only its last part would be smaller than the first."""
    if isinstance(origin, JoinedFile) and origin.files[-1].size == origin.files[0].size:
        match = _PART.fullmatch("x" + origin.endings[-1])
        assert match
        missing = origin.name + match[2] + _successors(match[3])[0]
        cause = f"the archive is cut short or damaged; its part {missing} seems to be missing"
        raise SourceError(cause, shard=origin.name) from None


def _series(paths: Iterable[SourcePath]) -> _Series:
    series: _Series = {}
    for path in paths:
        if path.name.endswith(".tar"):  # by far the most usual, so spare it the pattern
            continue
        match = _PART.fullmatch(path.name)
        if match and promised_format(match[1]) and path.location.endswith(match[2] + match[3]):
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
            and not promised_format(files[count].name)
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
        return has_shard_content(path, file.read(0, min(HEAD_BYTES, file.size)))
    except ShardError:
        return False


def _is_whole(path: SourcePath) -> bool:
    """A cut may fall just before a member's header, so the end counts too."""
    if not (path.is_remote or path.exists()) or not _starts_an_archive(path):
        return False
    file = path.open()
    head = file.read(0, min(HEAD_BYTES, file.size))
    return all(found.has_end(file) for found in FORMATS.values() if found.recognises(head))
