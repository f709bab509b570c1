"""Whether a dataset is an earlier one with more samples after its last.

A checkpoint has only the earlier one's identity and length. So this works out what the identity
was when the dataset had that length, for each way in which it may have had it.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from indexer import CheckpointError
from tdfs.data.any_dataset import identity
from tdfs.data.batched_dataset import BatchedDataset
from tdfs.data.scope import Scope, digest


def check_growth(dataset: Any, old_identity: str, old_length: int) -> None:
    if len(dataset) < old_length:
        cause = f"this one has only {len(dataset)}"
    elif old_identity not in _earlier_identities(dataset, old_length):
        cause = f"they are not the first {old_length} of this one's {len(dataset)}"
    else:
        return
    raise CheckpointError(
        f"the loader's state is for a dataset of {old_length} samples, and {cause}. allow_growth "
        "needs the old shards unchanged, the same of their samples kept by each filter and split, "
        "a join's right side unchanged, and all new samples after the old. If new shards sort "
        "among the old ones, index with `--order arrival`, which puts them last."
    )


def _earlier_identities(dataset: Any, length: int) -> Iterator[str]:
    if isinstance(dataset, ConcatDataset):
        yield from _of_concatenation(dataset, length)
    elif not isinstance(dataset, BatchedDataset | Subset):
        yield digest(length)
    elif (scope := _scope_of(dataset)) is not None:
        yield from scope.earlier_identities(length)
    elif length == len(dataset):
        yield identity(dataset)
    else:
        raise CheckpointError(
            f"allow_growth cannot tell which samples of this {type(dataset).__name__} are new. It "
            "needs an IndexedShardDataset, or a view of one that keeps its samples in their order, "
            "indexed with `--order arrival`."
        )


def _of_concatenation(dataset: ConcatDataset[Any], length: int) -> Iterator[str]:
    """What was then its last part may have grown, and more parts may follow."""
    before: list[str] = []
    for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
        if end >= length:
            start = dataset.cumulative_sizes[len(before) - 1] if before else 0
            for last in _earlier_identities(part, length - start):
                yield digest(*before, last)
        if end > length:
            return
        before.append(identity(part))


def _scope_of(dataset: Any) -> Scope | None:
    """None unless it alone says which samples the dataset has."""
    scope = dataset._scope if isinstance(dataset, BatchedDataset) else None
    return scope if scope is not None and scope.identity() == identity(dataset) else None
