"""Where episodes begin. Each shard's answer is kept in the disk cache."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer import Subset, Timeline
from indexer.errors import QueryError
from indexer.names import to_bytes
from indexer.schema import Integers
from tdfs.batches.columns import Name
from tdfs.views.steps import StepField
from tdfs.views.table import Table


class _Marks(NamedTuple):
    """What one field says of one shard."""

    starts: Integers  # of episodes, as steps of the timeline
    first: int = 0  # hashes of its first and last ids, which tell whether an episode goes on
    last: int = 0


def usual_keys(table: Table) -> list[Name]:
    """Those of the keys that usually mark episodes that are there."""
    return [name for name in (*Timeline.USUAL_IDS, Timeline.USUAL_END) if _is_known(table, name)]


def find_episodes(table: Table, by: Name | None, end: Name | None) -> tuple[Integers, Integers]:
    """The first step and the length of each episode, for a table of steps."""
    is_given = by is not None or end is not None
    ids, ends = [[] if name is None else [name] for name in (by, end)]
    for name in (*ids, *ends):
        if not _is_known(table, name):
            table.stored_names(name)  # says what there is instead
    if not is_given:
        usual = usual_keys(table)
        ids, ends = (
            [n for n in usual if n != Timeline.USUAL_END],
            [n for n in usual if n == Timeline.USUAL_END],
        )
    starts = [table.snapshot.timeline.breaks(), _after_gaps(table.subset)]
    if ids and _is_column(table, ids[0]):
        starts.append(_by_column(table, str(ids[0])))
        ids = []
    if ends and _is_column(table, ends[0]):
        starts.append(_ended_by_column(table, str(ends[0])))
    has_column = len(starts) > 2
    id_fields, end_fields = (
        [StepField(table, name) for name in names if not _is_column(table, name)]
        for names in (ids, ends)
    )
    starts += _by_fields(table, id_fields, end_fields, is_given=is_given, has_column=has_column)
    edges = np.unique(np.append(table.positions(np.concatenate(starts)), len(table)))
    return table.numbers(edges[:-1]), np.diff(edges)


def _is_known(table: Table, name: Name) -> bool:
    return table.is_stored(name) or _is_column(table, name)


def _is_column(table: Table, name: Name) -> bool:
    """A field goes before a column of its name, since it may have many values in a row."""
    return isinstance(name, str) and table.has_column(name) and not table.is_stored(name)


def _after_gaps(subset: Subset | None) -> Integers:
    if subset is None:
        return np.zeros(0, np.int64)
    bits = subset.words.reshape(-1)
    previous = bits << 1 | np.concatenate([np.zeros(1, np.uint8), bits[:-1] >> 7])
    firsts = Subset((bits & ~previous).astype(np.uint8).reshape(subset.words.shape))
    return firsts[np.arange(len(firsts))]


def _by_column(table: Table, name: str) -> Integers:
    if name.lower() == "shard":
        return table.snapshot.timeline.shard_starts
    return _changes(table.chunks(), table.column(name).at)


def _ended_by_column(table: Table, name: str) -> Integers:
    found = [np.zeros(0, np.int64)]
    for steps in table.chunks():
        values = table.column(name).at(steps)
        if any(isinstance(value, str | bytes) for value in values.tolist()):
            raise QueryError(f"end={name!r} must be true or false at each step, but holds text")
        found.append(steps[np.nan_to_num(values.astype(float)) != 0] + 1)
    return np.concatenate(found)


def _by_fields(
    table: Table, ids: list[StepField], ends: list[StepField], is_given: bool, has_column: bool
) -> list[Integers]:
    """Each shard is marked by the first of `ids` that it has, and by `ends` if it has that."""
    bounds = table.snapshot.timeline.shard_starts

    def marks(shard: int) -> tuple[_Marks, _Marks]:
        by, end = (next((f for f in fields if f.is_in(shard)), None) for fields in (ids, ends))
        start = int(bounds[shard])
        for field in (*([] if by else ids), *([] if end else ends)) if is_given else ():
            raise field.error(start, "it has no such value")
        if not (by or end or has_column or _is_wide(table, start)):
            raise QueryError(
                "nothing marks its episodes: it has none of collector/traj_ids, episode, "
                "episode_index and next/done",
                shard=table.snapshot.location(table.snapshot.shard(shard)),
                remedy="Name a field or column with by= or end=, or pass by='shard' if each shard "
                "is an episode.",
            )
        return (
            _id_marks(table, shard, by) if by else _Marks(np.zeros(0, np.int64)),
            _end_marks(table, shard, end) if end else _Marks(np.zeros(0, np.int64)),
        )

    used = np.flatnonzero(np.diff(table.positions(bounds)))
    found = table.snapshot.each(marks, used.tolist())
    firsts, lasts = (np.array([by[at] for by, _ in found], np.int64) for at in (1, 2))
    between = bounds[used[1:]][firsts[1:] != lasts[:-1]]
    return [between, *(each.starts for pair in found for each in pair)]


def _is_wide(table: Table, step: int) -> bool:
    timeline = table.snapshot.timeline
    return bool(timeline.shape_of(timeline.place(np.array([step]))[0].item()))


def _id_marks(table: Table, shard: int, field: StepField) -> _Marks:
    start, stop = table.snapshot.timeline.shard_starts[shard : shard + 2].tolist()

    def find() -> Integers:
        outermost = [_hash(value) for value in field.scalars(np.array([start, stop - 1])).tolist()]
        changes = _changes((start + chunk for chunk in field.chunks(stop - start)), field.scalars)
        return np.concatenate([np.array(outermost, np.int64), changes - start])

    found = table.snapshot.found_once(shard, f"changes of {field.name}", find)
    return _Marks(start + found[2:], int(found[0]), int(found[1]))


def _end_marks(table: Table, shard: int, field: StepField) -> _Marks:
    start, stop = table.snapshot.timeline.shard_starts[shard : shard + 2].tolist()

    def ended(chunk: Integers) -> Integers:
        values = field.scalars(start + chunk)
        if values.dtype.kind not in "biuf":
            raise field.error(start, "it must be true or false at each step, but holds text")
        return np.flatnonzero(values) + int(chunk[0]) + 1

    def find() -> Integers:
        return np.concatenate(list(map(ended, field.chunks(stop - start))))

    return _Marks(start + table.snapshot.found_once(shard, f"ends by {field.name}", find))


def _changes(chunks: Iterable[Integers], read: Callable[[Integers], NDArray[Any]]) -> Integers:
    """The steps whose value is not that of the step before. NaN equals NaN."""
    found, last = [np.zeros(0, np.int64)], None
    for steps in chunks:
        values = read(steps)
        is_nan = values != values
        differs = (values[1:] != values[:-1]) & ~(is_nan[1:] & is_nan[:-1])
        is_new = last is not None and last != _hash(values.item(0))
        found.append(steps[np.concatenate([[is_new], differs])])
        last = _hash(values.item(-1))
    return np.concatenate(found)


def _hash(value: Any) -> int:
    """The same for 1 and 1.0, since shards may differ in dtype."""
    is_whole = isinstance(value, bool) or (isinstance(value, float) and value.is_integer())
    return xxhash.xxh64_intdigest(to_bytes(repr(int(value) if is_whole else value))) >> 1
