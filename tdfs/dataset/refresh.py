"""The builds that `refreshed()` goes on to, which all ranks must agree on."""

from typing import Any

import torch.distributed as dist

from indexer import Build, Index, latest_build


class LatestBuilds:
    """For one `refreshed()`. An index that a chain uses twice is brought up to date once."""

    def __init__(self) -> None:
        self._found: dict[int, Index] = {}

    def __call__(self, index: Index) -> Index:
        if id(index) not in self._found:
            has_group = dist.is_available() and dist.is_initialized()
            self._found[id(index)] = _rank_zeros_build(index) if has_group else latest_build(index)
        return self._found[id(index)]


def _rank_zeros_build(index: Index) -> Index:
    """Ranks that each listed the source could see other shards, and then fall out of step.

    If any rank fails, all raise its error, or the others would wait for it for ever.
    """
    message: list[Any] = [None]
    failure = None
    try:
        if dist.get_rank() == 0:
            index = latest_build(index)
            message = [Build.of(index)]
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    dist.broadcast_object_list(message)
    try:
        index = index if message[0] is None else message[0].matching(index)
    except Exception as error:  # noqa: BLE001 - it is raised below
        failure = error
    failures: list[Exception | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    for first in filter(None, [failure, *failures]):
        raise first
    return index
