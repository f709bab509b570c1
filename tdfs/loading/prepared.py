"""Whether Accelerate is reading a sampler, through a loader that it has prepared."""

import sys
from typing import Any

from indexer.errors import QueryError


def prepared_epoch(sampler: Any) -> int | None:
    """That loader's epoch, or None. It is an error if both divide the samples among the ranks."""
    states = sys.modules.get("accelerate.state")
    if states is None:
        return None
    loader = states.GradientState().active_dataloader
    layers = [loader]
    while (inner := getattr(layers[-1], "batch_sampler", None)) is not None:
        layers.append(inner)
    if id(getattr(layers[-1], "sampler", None)) != id(sampler):
        return None
    # A loader that dispatches batches from the first process has the count in its `state`.
    counts = [getattr(each, "num_processes", 1) for each in (*layers, vars(loader).get("state"))]
    if max(counts) > 1 and sampler.num_replicas > 1:
        raise QueryError(
            f"this loader already gives each of {sampler.num_replicas} ranks its own samples, and "
            "Accelerate would divide those again and lose the rest. Leave the loader out of "
            "accelerator.prepare, or make it or its ShardSampler with num_replicas=1"
        )
    return int(loader.iteration)
