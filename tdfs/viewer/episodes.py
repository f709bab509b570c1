"""An index's episodes, which are those of `IndexedShardDataset.episodes`."""

from typing import NamedTuple

import numpy as np

from indexer import USUAL_END, USUAL_IDS, Index, Integers, Snapshot, Timeline, open_snapshot

_STEPS_AT_ONCE = 1 << 18


class EpisodeList(NamedTuple):
    """Where on the timeline each episode lies."""

    timeline: Timeline
    starts: Integers
    lengths: Integers

    def steps(self, number: int) -> range:
        return range(int(self.starts[number]), int(self.starts[number] + self.lengths[number]))

    def holding(self, shard: int, sample: int) -> int:
        """The first episode with a step in a sample of a shard."""
        first, end = self.timeline.shard_starts[shard : shard + 2].tolist()
        for start in range(first, end, _STEPS_AT_ONCE):
            steps = np.arange(start, min(start + _STEPS_AT_ONCE, end))
            if len(own := steps[self.timeline.place(steps)[0] == sample]):
                return int(self.starts.searchsorted(own[0], "right")) - 1
        raise LookupError(f"sample {sample} has no steps")


def has_episodes(snapshot: Snapshot) -> bool:
    """Transitions with nothing to mark their episodes are taken to have one in each shard."""
    return _is_marked(snapshot) or any(
        field.name[:-1] == ("next",) for field in snapshot.schema.fields
    )


def list_episodes(index: Index) -> EpisodeList:
    from tdfs.dataset.dataset import IndexedShardDataset  # torch takes seconds to load

    snapshot = open_snapshot(index)
    by = None if _is_marked(snapshot) else "shard"
    lengths = IndexedShardDataset(index).episodes(by=by).lengths
    assert lengths.sum() == len(snapshot.timeline)  # they follow one another, with no gaps
    return EpisodeList(snapshot.timeline, lengths.cumsum() - lengths, lengths)


def _is_marked(snapshot: Snapshot) -> bool:
    names = {field.name for field in snapshot.schema.fields}
    names |= {(name,) for name in snapshot.columns.declared}
    usual = ((key,) if isinstance(key, str) else key for key in (*USUAL_IDS, USUAL_END))
    return not names.isdisjoint(usual)
