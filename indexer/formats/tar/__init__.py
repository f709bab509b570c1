"""Tar shards, grouped into samples as WebDataset does."""

from indexer.errors import ShardError, damaged
from indexer.formats.archive import Listing
from indexer.formats.base import ScanStream
from indexer.formats.grouping import group_samples
from indexer.formats.offset_tables import OffsetFormat, OffsetScan, stored_members
from indexer.formats.tar import bulk
from indexer.formats.tar.entry import BLOCK, MAGIC, USTAR, Entry, EntryReader, is_header, padded
from indexer.names import NEW_EPISODE, NEW_EPISODE_NOTE, normalise
from indexer.options import BuildOptions
from indexer.records import Record
from indexer.storage.extents import RUN, SPARSE, ShardStream
from indexer.storage.stream import Stream

_END_MARK = bytes(2 * BLOCK)
_RECORD = 20 * BLOCK
_LONGEST_TRAILER = 1 << 20
_LARGEST_RECORD = 1 << 20
_NO_END_MARK = "tars with no end mark, which may have been cut short"
_ZERO_TAIL = (
    "tars that end in a long run of zeros, as an unfinished download does, "
    "and may have been cut short"
)
_JOINED = "tars joined onto another with cat, read as well"
_DATA_AFTER_END = "tars with other data after their end, ignored"


class Tar(OffsetFormat):
    name = "tar"
    suffixes = (".tar", ".tgz", ".tbz2", ".txz", ".tzst")
    has_keys = True
    reads_in_blocks = True

    def recognises(self, head: bytes) -> bool:
        return is_header(head) or head[MAGIC].startswith(USTAR)

    def scan(self, stream: ScanStream, options: BuildOptions) -> OffsetScan | None:
        head = stream.read(0, min(len(_END_MARK), stream.size))
        if head != _END_MARK and not (any(head) and self.recognises(head)):
            return None
        listing = _Scanner(stream).scan()
        listing.check_depth(stream)
        if listing.names and listing.names[-1].rstrip("/") == NEW_EPISODE:
            listing.oddities[NEW_EPISODE_NOTE] += 1
        return group_samples(stream, listing, options)

    def has_end(self, file: Stream) -> bool:
        start = file.size - len(_END_MARK)
        return start >= 0 and file.read(start, len(_END_MARK)) == _END_MARK

    def headers_match(self, stream: ShardStream, record: Record) -> bool:
        reader = EntryReader(stream.name, stream.read_within)
        for path, offset, size, header in stored_members(stream, record):
            try:
                entry = reader.read(offset - header)
            except ShardError:
                return False
            if (normalise(entry.name), entry.offset, entry.size) != (path, offset, size):
                return False
        return True


class _ReadAhead:
    """Spares reading again the blocks that a walk has already read."""

    def __init__(self, stream: ScanStream) -> None:
        self._stream = stream
        self.held, self.start = b"", 0

    def read(self, offset: int, size: int, what: str) -> bytes:
        at = offset - self.start
        if at >= 0 and at + size <= len(self.held):
            return self.held[at : at + size]
        return self._stream.read_within(offset, size, what)


class _Scanner:
    def __init__(self, stream: ScanStream) -> None:
        self._stream = stream
        self._listing = Listing()
        self._ahead = _ReadAhead(stream)
        self._reader = EntryReader(stream.name, self._ahead.read)

    def scan(self) -> Listing:
        walker = bulk.Walker(self._stream)
        position, is_marked = 0, False
        while position < self._stream.size:
            if not self._reader.has_global_overrides and (guesses := walker.walk(position)):
                position, is_marked = self._add_batch(guesses), False
                walker.learn(was_right=position == guesses.starts[-1])
            elif self._stream.read(position, min(BLOCK, self._stream.size - position)).strip(b"\0"):
                position, is_marked = self._add_entry(position), False
            else:
                position, is_marked = self._pass_end_mark(position), True
        if not is_marked:
            self._listing.oddities[_NO_END_MARK] += 1
        return self._listing

    def _add_batch(self, guesses: bulk.Guesses) -> int:
        """Returns where the next entry starts."""
        batch, starts = bulk.decode_entries(guesses, self._stream.size), guesses.starts
        done = 0
        for unusual in batch.unusual:
            if unusual < done:  # it lies inside the member before it
                continue
            if done < unusual:
                self._listing.extend(batch.names[done:unusual], batch.numbers[:, done:unusual])
            self._ahead.held, self._ahead.start = guesses.first_bytes(unusual), int(starts[unusual])
            end = self._add_entry(self._ahead.start)
            done = int(starts[:-1].searchsorted(end))
            if starts[done] != end or self._reader.has_global_overrides:
                return end
        self._listing.extend(batch.names[done:], batch.numbers[:, done:])
        return int(starts[-1])

    def _add_entry(self, start: int) -> int:
        entry = self._reader.read(start)
        if entry.end > self._stream.size:
            missing = entry.end - self._stream.size
            cause = f"truncated: the last {missing} bytes of {entry.name or 'a header'} are missing"
            raise damaged(self._stream.name, start, cause)
        if entry.link_target is not None:
            self._listing.link_targets[len(self._listing.names)] = entry.link_target
        if entry.mode:
            offset, header = self._address(entry), entry.offset - start
            self._listing.add(entry.name, offset, entry.size, entry.mode, entry.mtime, header)
        return entry.end

    def _address(self, entry: Entry) -> int:
        if entry.sparse_runs is None:
            return entry.offset
        runs = b"".join(RUN.pack(*run) for run in entry.sparse_runs)
        return self._stream.add_extent(
            entry.size, SPARSE, entry.offset, entry.end - entry.offset, runs
        )

    def _pass_end_mark(self, start: int) -> int:
        """Returns where a tar joined on with `cat` starts, or the end of the stream."""
        stream, position = self._stream, start
        for chunk in stream.chunks(start, stream.size - start, 64 << 10):
            rest = chunk.lstrip(b"\0")
            position += len(chunk) - len(rest)
            if rest:
                break
        else:
            if position - start < BLOCK:
                raise damaged(stream.name, start, "truncated: the tar ends inside a block")
            if not _is_padding(position - start, stream.size):
                self._listing.oddities[_ZERO_TAIL] += 1
            return position
        position -= position % BLOCK
        remaining = stream.size - position
        # At the very start, only a whole empty tar explains zeros.
        if position - start >= len(_END_MARK) and (start or not position % _RECORD):
            if is_header(stream.read(position, min(BLOCK, remaining))):
                self._listing.oddities[_JOINED] += 1
                return position
            if (
                start
                and remaining < _LONGEST_TRAILER
                and _is_trailer(stream.read(position, remaining))
            ):
                self._listing.oddities[_DATA_AFTER_END] += 1
                return stream.size
        raise damaged(stream.name, start, "zeros where a tar header should be, and data after them")


def _is_padding(zeros: int, tar_size: int) -> bool:
    """Whether filling the last record explains these zeros. `tar -b` makes records larger."""
    filling = zeros - len(_END_MARK)
    record = min(tar_size & -tar_size, _LARGEST_RECORD)
    return filling < max(2 * _RECORD, record)


def _is_trailer(data: bytes) -> bool:
    """Whether this is something appended, such as a signature, rather than a wrecked tar."""
    return USTAR not in data and len(data) != padded(len(data))
