"""Where episodes begin, and which is which. Each shard's answer is kept in the disk cache."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from indexer import Snapshot, Subset, Timeline
from indexer.decoders.media import CameraFrame
from indexer.errors import QueryError
from indexer.names import folder_of, to_bytes
from indexer.schema import Integers
from tdfs.batches.columns import Name, spelled
from tdfs.views.steps import StepField
from tdfs.views.table import Array, Table, chunks_of

_NO_ID = -1
_NONE = np.zeros(0, np.int64)
_COUNTERS = ("frame_index", "step_count")  # LeRobot's and TorchRL's, which start at 0


class _Found(NamedTuple):
    """What the marks say of some shards, in steps of the timeline."""

    firsts: Integers  # of each run of one id
    ids: Integers  # hashed
    ended: Integers  # the steps at which the end is true

    def ids_at(self, steps: Integers) -> Integers:
        return np.append(self.ids, _NO_ID)[self.firsts.searchsorted(steps, "right") - 1]


class EpisodeMarks:
    """The fields or columns that mark the episodes of a table of steps."""

    def __init__(self, table: Table, by: Name | None = None, end: Name | None = None) -> None:
        self._table, self._by = table, by
        self._is_given = by is not None or end is not None
        ids, ends = [[] if name is None else [name] for name in (by, end)]
        if not self._is_given:
            ids, ends = [*Timeline.USUAL_IDS], [Timeline.USUAL_END]
        self._ids, self._ends = (
            [mark for name in names if (mark := self._mark(name))] for names in (ids, ends)
        )

    def _mark(self, name: Name) -> StepField | str | None:
        """A field goes before a column of its name, since it may have many values in a row."""
        table = self._table
        if isinstance(name, tuple) and not table.is_stored(name):  # it may be spelled with dots
            table = replace(table, nested=True)
        if isinstance(name, str) and table.has_column(name) and not table.is_stored(name):
            return name
        if self._is_given or (table.is_stored(name) and len(table.stored_names(name)) == 1):
            return StepField(table, name)
        return None

    def __bool__(self) -> bool:
        return bool(self._ids or self._ends or self._table.snapshot.timeline.declared)

    def episodes(self) -> tuple[Integers, Integers]:
        """The first step and the length of each. One ends where the table skips a step, too."""
        table, snapshot = self._table, self._table.snapshot
        found = self._found(table, is_strict=True)
        if not self._is_given:
            _check_ids_stay_together(snapshot, found)
        starts = np.concatenate([self._starts(found), _after_gaps(table.subset)])
        edges = np.unique(np.append(table.positions(starts), len(table)))
        return table.numbers(edges[:-1]), np.diff(edges)

    def span_samples(self) -> bool:
        """Whether an episode has steps in more than one stored sample."""
        table, timeline = self._table, self._table.snapshot.timeline
        if not self or not len(table):
            return False
        if timeline.declared:
            return True
        first = table.numbers(np.zeros(1, np.int64))
        shard = int(timeline.shard_starts.searchsorted(first[0], "right")) - 1
        for mark in (*self._ids, *self._ends):
            if isinstance(mark, StepField) and mark.is_in(shard) and not mark.is_scalar(first):
                return False  # so a sample is more than a step
        (firsts, ids, ended), bounds = self._found(table), timeline.shard_starts
        stops = np.minimum(
            np.append(firsts[1:], bounds[-1]), bounds[bounds.searchsorted(firsts, "right")]
        )
        has_id = ids != _NO_ID
        samples = timeline.place(np.append(firsts[has_id], stops[has_id] - 1))[0]
        pairs = np.unique(np.stack([np.tile(ids[has_id], 2), samples]), axis=1)
        goes_on = (ended.searchsorted(stops) - ended.searchsorted(firsts) < stops - firsts)[~has_id]
        is_flat = bool(self._ends) and not timeline.has_wide_rows
        return len(np.unique(pairs[0])) < pairs.shape[1] or (is_flat and bool(goes_on.any()))

    def names(self, steps: Integers) -> tuple[Integers, Integers]:
        """For the episode of each step, its first step and a hash that tells it from others.

        Neither a filter nor any shard but its first has a say, nor what is saved after it.
        """
        table, snapshot = self._table, self._table.snapshot
        timeline, added = snapshot.timeline, {**table.stored.added, **table.added}
        if not any(isinstance(m, str) and m.lower() in added for m in (*self._ids, *self._ends)):
            table = replace(table, subset=None)
        found = self._found(table)
        starts = np.unique(self._starts(found))
        firsts = starts[starts.searchsorted(steps, "right") - 1]
        samples, places = timeline.place(firsts)
        (shards, rows), ids = snapshot.place(samples), found.ids_at(steps)
        is_trajectory = any(
            isinstance(mark, StepField) and "traj_ids" in spelled(mark.name) for mark in self._ids
        )

        def of_shard(own: Integers) -> list[int]:
            shard, zero = int(shards[own[0]]), _hash(0)
            row = snapshot.shard(shard)
            file = row.name.rpartition("/")[2]  # its folders depend on how the source is spelled
            # A collector's rows and buffers cut an episode into pieces, which only its id joins.
            is_cut = is_trajectory or row.ring or timeline.shape_of(int(samples[own[0]]))
            # Files in many folders may all be `episode.tdz`, and hold episode 0.
            unnamed = (_NO_ID,) if is_cut else (_NO_ID, zero)
            has_content = not row.ring and np.isin(ids[own], unnamed).any()
            content = _first_values(snapshot, shard) if has_content else 0
            each = zip(ids[own].tolist(), rows[own].tolist(), places[own].tolist(), strict=True)
            return [
                _hash((file, content, *at) if i in unnamed else i if is_cut else (file, i))
                for i, *at in each
            ]

        groups = np.split(np.arange(len(steps)), np.flatnonzero(np.diff(shards)) + 1)
        names = snapshot.each(of_shard, groups if len(steps) else [])
        return firsts, np.array([name for some in names for name in some], np.int64)

    def _starts(self, found: _Found) -> Integers:
        snapshot, (firsts, ids, ended) = self._table.snapshot, found
        bounds, is_new = snapshot.timeline.shard_starts, np.diff(ids, prepend=_NO_ID) != 0
        stays_true = np.isin(ended + 1, ended) & (found.ids_at(ended) != _NO_ID)
        starts = [snapshot.timeline.breaks(), firsts[is_new], ended[~stays_true] + 1]
        if self._by is None:  # two recordings may end and begin with the same id
            used, rows = np.flatnonzero(np.diff(bounds)), snapshot.shards()
            folders = np.array([folder_of(rows[n].location) for n in used.tolist()])
            starts.append(bounds[used[1:]][folders[1:] != folders[:-1]])
            starts.append(self._restarts(np.intersect1d(firsts[~is_new & (ids != _NO_ID)], bounds)))
        return np.concatenate([*starts, bounds if _is_shard(self._by) else _NONE])

    def _restarts(self, steps: Integers) -> Integers:
        """Those of these first steps of shards that are counted as an episode's first."""
        table, snapshot = self._table, self._table.snapshot
        counters = [StepField(table, name) for name in _COUNTERS if table.is_stored(name)]

        def restarts(step: Integers) -> bool:
            shard = int(snapshot.timeline.shard_starts.searchsorted(step[0], "right")) - 1
            counts = (c.numbers(step).ravel() for c in counters if c.is_in(shard))
            return not snapshot.found_once(
                shard, "first count", lambda: next(counts, np.ones(1, np.int64))
            ).any()

        return (
            steps[np.array(snapshot.each(restarts, list(steps[:, None])), bool)]
            if counters
            else _NONE
        )

    def _found(self, table: Table, *, is_strict: bool = False) -> _Found:
        """A shard is marked by the first of the ids that it has, and by the end if it has one."""
        snapshot, bounds = table.snapshot, table.snapshot.timeline.shard_starts

        def of_shard(shard: int) -> _Found:
            by, end = (
                next((mark for mark in marks if isinstance(mark, str) or mark.is_in(shard)), None)
                for marks in (self._ids, self._ends)
            )
            if is_strict:
                self._check_is_marked(shard, by, end)
            runs, ended = np.array([0, _NO_ID]), _NONE
            if by and not _is_shard(by):
                runs = _asked(table, shard, by, "runs of", _runs)
            if end:
                ended = _asked(table, shard, end, "true steps of", _true_steps)
            return _Found(bounds[shard] + runs[::2], runs[1::2], bounds[shard] + ended)

        found = snapshot.each(of_shard, np.flatnonzero(np.diff(table.positions(bounds))).tolist())
        return _Found(*(np.concatenate([_NONE, *(one[at] for one in found)]) for at in range(3)))

    def _check_is_marked(self, shard: int, by: object, end: object) -> None:
        snapshot = self._table.snapshot
        start = int(snapshot.timeline.shard_starts[shard])
        for mark in (*([] if by else self._ids), *([] if end else self._ends)):
            if self._is_given and isinstance(mark, StepField):
                raise mark.error(start, "it has no such value")
        is_declared = shard in snapshot.timeline.declared
        if not (
            by or end or is_declared or snapshot.timeline.shape_of(int(snapshot.starts[shard]))
        ):
            raise QueryError(
                "nothing marks its episodes: it has none of collector/traj_ids, episode, "
                "episode_index and next/done",
                shard=snapshot.location(snapshot.shard(shard)),
                remedy="Name a field or column with by= or end=, or pass by='shard' if each shard "
                "is an episode.",
            )


def _is_shard(mark: object) -> bool:
    return isinstance(mark, str) and mark.lower() == "shard"


def _asked(
    table: Table,
    shard: int,
    mark: StepField | str,
    question: str,
    answer: Callable[[Iterable[tuple[Integers, Array]]], Integers],
) -> Integers:
    """`answer` is given steps, counted from the shard's first, with the mark's values."""
    bounds = table.snapshot.timeline.shard_starts[shard : shard + 2]
    start, stop = bounds.tolist()
    try:
        if isinstance(mark, str):
            first, last = table.positions(bounds).tolist()
            column, chunks = table.column(mark), chunks_of(last - first)
            steps = (table.numbers(first + chunk) for chunk in chunks)
            return answer((some - start, column.at(some)) for some in steps)
        values = ((chunk, mark.scalars(start + chunk)) for chunk in mark.chunks(stop - start))
        return table.snapshot.found_once(shard, f"{question} {mark.name}", lambda: answer(values))
    except _NotTruthError:
        cause = "must be true or false at each step, but holds text"
        if isinstance(mark, str):
            raise QueryError(f"{table.index.path}: end={mark!r} {cause}") from None
        raise mark.error(start, f"it {cause}") from None


class _NotTruthError(Exception):
    pass


def _runs(chunks: Iterable[tuple[Integers, Array]]) -> Integers:
    """The first step and the hashed id of each run, in turn. NaN equals NaN."""
    found: list[int] = []
    for steps, values in chunks:
        is_nan = values != values
        differs = (values[1:] != values[:-1]) & ~(is_nan[1:] & is_nan[:-1])
        is_first = np.append(True, differs)
        for step, value in zip(steps[is_first].tolist(), values[is_first].tolist(), strict=True):
            hashed = _NO_ID if value is None or value != value else _hash(value)
            found += [] if found and found[-1] == hashed else [step, hashed]
    return np.array(found, np.int64)


def _true_steps(chunks: Iterable[tuple[Integers, Array]]) -> Integers:
    found = [_NONE]
    for steps, values in chunks:
        if values.dtype.kind not in "biuf" and any(isinstance(v, str | bytes) for v in values):
            raise _NotTruthError
        found.append(steps[np.nan_to_num(values.astype(float)) != 0])
    return np.concatenate(found)


def _check_ids_stay_together(snapshot: Snapshot, found: _Found) -> None:
    """Within a shard, or within one of its rows or environments."""
    timeline, has_id = snapshot.timeline, found.ids != _NO_ID
    firsts, ids = found.firsts[has_id], found.ids[has_id]
    lanes = np.union1d(timeline.breaks(), timeline.shard_starts).searchsorted(firsts, "right")
    order = np.lexsort((ids, lanes))
    again = firsts[order[1:][(np.diff(ids[order]) == 0) & (np.diff(lanes[order]) == 0)]]
    if len(again):
        place = snapshot.error_place(timeline.place(again.min(keepdims=True))[0].item())
        raise QueryError(
            "an episode's id comes back here after another, so steps may be interleaved",
            **place,
            remedy="Sort the steps by episode. If each run of one id is an episode, name the id "
            "with by=, or else name what ends an episode with end=.",
        )


def _after_gaps(subset: Subset | None) -> Integers:
    if subset is None:
        return _NONE
    bits = subset.words.reshape(-1)
    previous = bits << 1 | np.concatenate([np.zeros(1, np.uint8), bits[:-1] >> 7])
    firsts = Subset((bits & ~previous).astype(np.uint8).reshape(subset.words.shape))
    return firsts[np.arange(len(firsts))]


def _first_values(snapshot: Snapshot, shard: int) -> int:
    """A hash of a shard's first sample, which stays when more are saved after it."""

    def raw(value: Any) -> bytes:
        if isinstance(value, list):
            return b"".join(map(raw, value))
        if isinstance(value, CameraFrame):
            return b""
        if isinstance(value, np.ndarray) and value.dtype == object:
            return raw(value.tolist())
        if isinstance(value, np.ndarray | bytes | bytearray | memoryview):
            return np.asarray(value).tobytes()
        return to_bytes(str(value))

    def find() -> Integers:
        columns = snapshot.read(snapshot.starts[shard : shard + 1]).columns
        parts = sorted(b"".join(map(raw, column.values)) for column in columns)
        return np.array([xxhash.xxh64_intdigest(b"".join(parts)) >> 1])

    return int(snapshot.found_once(shard, "first values", find)[0])


def _hash(value: Any) -> int:
    """The same for 1 and 1.0, since shards may differ in dtype. Splits depend on it."""
    is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return xxhash.xxh64_intdigest(to_bytes(repr(int(value) if is_whole else value))) >> 1
