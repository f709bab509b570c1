"""Writing shards."""

import os
from functools import partial

import tensordict
import torch

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.workloads import Workloads


def extend(workloads: Workloads) -> Rows:
    """tdfs's time includes syncing the shard to disk and indexing it. `td.save` does neither."""
    batch = torch.cat([tensordict.load(shard) for shard in workloads.rollouts()[:5]])
    folder = workloads.scratch("extend")

    def clear() -> None:
        workloads.scratch("extend")
        os.sync()  # or one side would wait for what the other left unwritten

    def write() -> None:
        with tdfs.ShardWriter(folder / "ours-%05d.tdz") as writer:
            writer.extend(batch)

    def td_save() -> Measure:
        clear()
        write()
        written = tensordict.load(folder / "ours-00000.tdz")
        require_equal(bool((written == batch).all()), True, "the rows")
        return timed(partial(batch.save, folder / "theirs.tdz"), clear)

    work = "Writing a batch of rollouts to a .tdz with `extend`"
    yield Row(work, timed(write, clear), [Peer("`td.save`", td_save)], count=len(batch))
