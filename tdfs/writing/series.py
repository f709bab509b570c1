"""Filling one shard after another, and indexing the shards at the end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from indexer import Index, build_index, open_snapshot
from indexer.errors import ShardError, SourceError, StaleShardError, reason
from indexer.names import Split
from indexer.units import counted
from tdfs.writing.base import (
    ClashError,
    FormatWriter,
    RefusedSampleError,
    Sample,
    Settings,
    WriteError,
)
from tdfs.writing.episodes import EpisodeCuts
from tdfs.writing.folder import OutputFolder, Pattern
from tdfs.writing.interrupts import Interrupts
from tdfs.writing.mds import MdsWriter
from tdfs.writing.mds_folder import MdsFolder
from tdfs.writing.tar import TarWriter
from tdfs.writing.tdz import TdzWriter

DEFAULT_MAX_BYTES = 10**9

_WRITERS: dict[str, type[FormatWriter[Any]]] = {
    ".tar": TarWriter,
    ".tdz": TdzWriter,
    ".mds": MdsWriter,
}


class ShardLimits(NamedTuple):
    """When a shard is full."""

    samples: int | None
    bytes: int | None

    @classmethod
    def of(cls, pattern: Pattern, max_samples: int | None, max_bytes: int | None) -> "ShardLimits":
        for name, limit in {"max_samples": max_samples, "max_bytes": max_bytes}.items():
            if limit is not None and not (limit >= 1 and limit % 1 == 0):
                raise ValueError(f"{name} must be a whole number from 1, not {limit!r}")
        if not max_samples and not max_bytes:
            return cls(None, DEFAULT_MAX_BYTES if pattern.is_numbered else None)
        if not pattern.is_numbered:
            raise ValueError(f"{pattern.text}: a limit needs a number in the name, such as %05d")
        return cls(max_samples, max_bytes)


class ShardSeries:
    """The shards of one pattern, filled in turn.

    After a failure to write, it is abandoned: a shard with a gap is never published.
    """

    def __init__(
        self,
        pattern: Pattern,
        limits: ShardLimits,
        *,
        warn: Callable[[str], None],
        overwrite: bool = False,
        append: bool = False,
        allow_pickle: bool = False,
        split: Split = "first",
    ) -> None:
        self.pattern, self._kind = pattern, _WRITERS[pattern.suffix.removesuffix(".zst")]
        if pattern.is_numbered:
            limits = limits._replace(bytes=limits.bytes or self._kind.most_bytes)
        self._limits = limits
        folder_kind = MdsFolder if pattern.is_mds else OutputFolder
        try:
            self._folder = folder_kind(pattern, overwrite=overwrite, append=append)
        except WriteError:
            raise
        except OSError as error:
            raise WriteError(f"{pattern.folder}: cannot write there: {reason(error)}") from None
        self.settings = Settings(
            cache(warn),
            allow_pickle,
            split,
            self._folder.key_prefix,
            pattern.suffix.endswith(".zst"),
            not pattern.is_numbered,
            self._folder.earlier_columns if isinstance(self._folder, MdsFolder) else (),
        )
        self.as_file = partial(self._kind.as_file, settings=self.settings)
        self.encode_batch = self._kind.encode_batch
        self._previous: FormatWriter[Any] | None = None
        self._open: tuple[FormatWriter[Any], BinaryIO] | None = None
        self._handles = ExitStack()
        self._counts: list[int] = []  # of samples in each finished shard
        self._in_open_shard = 0
        self._is_abandoned = False
        self._episodes = EpisodeCuts() if append else None
        self._interrupts = Interrupts()
        self.samples = 0

    @property
    def paths(self) -> list[Path]:
        return list(self._folder.published)

    @property
    def unpublished_samples(self) -> int:
        """Those that only `finish` would keep."""
        return 0 if self._is_abandoned else self.samples - self._published_samples()

    def encode(self, sample: Sample) -> Any:
        self._require_usable()
        return self._kind.encode(sample, self.settings)

    def add(self, sample: Sample, given: Any = None) -> None:
        """`given` is the sample as the user gave it."""
        encoded = self.encode(sample)
        cuts = (self._episodes and self._episodes.of(given, 1)) or (True, True)
        with self._writing():
            self._writer_with_room(encoded, self.settings.warn, cuts[0]).add(encoded)
            self._count(1, cuts[1])

    def extend(self, batch: Sequence[Any], given: Any) -> None:
        """Add all of a batch's encoded rows, or none."""
        remarks: list[str] = []  # held back, since a warning may be raised as an error
        with self._writing():
            self._writer().check(batch)
            row, cuts = 0, self._episodes and self._episodes.of(given, len(batch))
            while row < len(batch):
                encoded = batch[row]
                writer = self._writer_with_room(encoded, remarks.append, not cuts or cuts[row])
                writer.add(encoded)
                room = (most := self._limits.samples) and max(most - self._in_open_shard - 1, 0)
                following = range(row + 1, len(batch))[:room]
                added = 1 + writer.add_following(batch, following, self._limits.bytes)
                row += added
                self._count(added, not cuts or cuts[row])
        for remark in remarks:
            self.settings.warn(remark)

    def add_together(self, samples: Iterable[Sample], count: int) -> bool:
        """Add `count` samples to one shard, which goes over the limits only if it has no others.

        False means that the open shard had no room for them all and was ended without any of them,
        so they must be given again. After a refusal, the series must be abandoned.
        """
        most_samples, most_bytes = self._limits
        if most_samples and self._in_open_shard + count > most_samples:
            self.end_shard()
        with self._writing():
            writer = self._writer()
            take_back = writer.mark()
        can_move = self._in_open_shard > 0 and self.pattern.is_numbered
        is_over = bool(most_samples and count > most_samples)
        for encoded in map(self.encode, samples):
            with self._writing():
                is_over = is_over or bool(most_bytes and not writer.fits(encoded, most_bytes))
                if (is_over and can_move) or not self._add_or_warn(writer, encoded, can_move):
                    take_back()
                    self._end_shard()
                    return False
        with self._writing():
            self._count(count)
            if is_over:
                self._end_shard()
                self.settings.warn("some runs are over the limit; each has a shard to itself")
        return True

    def warn_of_clash(self) -> None:
        self.settings.warn(
            "some shards end early, since the next sample could not be told from an earlier one "
            "by its key, was not in the same dot folder, or had another number of batch dimensions"
        )

    def end_shard(self) -> None:
        self._require_usable()
        with self._writing():
            self._end_shard()

    def finish(self) -> None:
        self._require_usable()
        with self._writing():
            self._end_shard()
            self._folder.commit()
            self._release()
        if self._folder.is_replacing and not self.samples:
            self.settings.warn("no samples were written, so the older shards were kept")

    def stop(self) -> None:
        """Keep all that was added, unless it would take the place of older shards."""
        try:
            if not self._is_abandoned and not self._folder.is_replacing:
                self.end_shard()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Keep the shards that have appeared, and drop the rest."""
        self._is_abandoned = True
        self._release()

    def _writer(self) -> FormatWriter[Any]:
        if not self._open:
            file = self._handles.enter_context(self._folder.new_draft())
            writer = self._kind(file, self.settings)
            self._handles.callback(writer.close)
            if self._previous:
                writer.follow(self._previous)
            self._open, self._previous = (writer, file), writer
        return self._open[0]

    def _writer_with_room(
        self, encoded: Any, warn: Callable[[str], None], is_between: bool
    ) -> FormatWriter[Any]:
        self._count(0, is_between)
        limit = self._limits.bytes
        if limit and not self._writer().fits(encoded, limit) and self._may_end(is_between):
            self._end_shard()
            if not self._writer().fits(encoded, limit):
                warn(
                    f"some samples need more than the limit of {limit:,} bytes; "
                    "each has a shard to itself"
                )
        return self._writer()

    def _add_or_warn(self, writer: FormatWriter[Any], encoded: Any, can_move: bool) -> bool:
        try:
            writer.add(encoded)
        except ClashError:
            if not can_move:
                raise
            self.warn_of_clash()
            return False
        return True

    def _count(self, added: int, is_between: bool = True) -> None:
        self._in_open_shard += added
        self.samples += added
        most = self._limits.samples
        if most and self._in_open_shard >= most and self._may_end(is_between):
            self._end_shard()

    def _may_end(self, is_between: bool) -> bool:
        """Only between episodes, if another writer's shard may come next."""
        return is_between or not self._folder.is_shared()

    def _is_new_episode(self) -> bool:
        """Whether a reader must be told that the open shard does not go on from the one before."""
        episodes = self._episodes
        if not episodes or not (episodes.has_ids or episodes.has_ends):
            return False
        return self._folder.is_shared() or not (episodes.has_ids or self._counts)

    def _end_shard(self) -> None:
        if self._open and self._in_open_shard:
            writer, file = self._open
            writer.finish(self._is_new_episode())
            self._counts.append(self._in_open_shard)
            self._folder.accept(file)
            self._handles.close()
            self._open, self._in_open_shard = None, 0

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._interrupts:
            try:
                yield
            except (RefusedSampleError, Warning):
                raise  # both come before any of the sample is written
            except BaseException as error:
                self.abandon()
                if isinstance(error, WriteError) or not isinstance(error, OSError):
                    raise
                cause, path = f"cannot write: {reason(error)}", str(self._folder.next_path)
                raise WriteError(cause, shard=path, remedy=self._kept()) from error

    def _require_usable(self) -> None:
        if self._is_abandoned:
            raise WriteError(
                f"{self.pattern.text}: writing has failed or was stopped. {self._kept()}"
            )

    def _published_samples(self) -> int:
        return sum(self._counts[: len(self._folder.published)])

    def _kept(self) -> str:
        samples = counted(self._published_samples(), "sample")
        return f"Complete so far: {samples} in {counted(len(self._folder.published), 'shard')}."

    def _release(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._handles.close()
        self._folder.release()
        self._interrupts.close()


def index_folder(series: ShardSeries) -> Index:
    """The index of the folder, or of the series alone if the folder's other files prevent that."""
    folder, split = series.pattern.folder, series.settings.split
    try:
        index = build_index(folder)
        if not series.pattern.has_files or open_snapshot(index).options.split == split:
            return index
        if holds_only(index, series):
            return build_index(folder, split=split)
        cause = "its other shards end their keys at another dot"
    except (ShardError, SourceError, StaleShardError) as error:
        cause = str(error)
    index = index_alone(series)
    series.settings.warn(f"only the new shards were indexed, and not all of {folder}: {cause}")
    return index


def index_alone(series: ShardSeries) -> Index:
    return build_index(series.paths, split=series.settings.split)


def holds_only(index: Index, series: ShardSeries) -> bool:
    return len(open_snapshot(index).shards()) == len(series.paths)
