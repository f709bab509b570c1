"""Epochs other than every sample once in batches of one size, and the options that ask for them."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from indexer import TdfsWarning, counted
from tdfs.data.any_dataset import is_endless
from tdfs.data.arguments import proportion
from tdfs.loading.draws import Draws
from tdfs.loading.pools import Pools
from tdfs.loading.values import PerSample, bucket_numbers, read_amounts, read_values

# Its length is the number of turns in an epoch, which are draws or batches. Its `terms` are what
# must stay the same for a saved count of turns to mean anything.
Scheme: TypeAlias = Draws | Pools
Limits: TypeAlias = Mapping[str, float] | Iterable[tuple[PerSample, float]]

_FEWEST_BUCKETS_WARNED_OF = 100


class SchemeOptions:
    """The options of `make_loader` that choose a scheme, checked against each other."""

    def __init__(
        self,
        *,
        weights: PerSample | None,
        bucket_by: PerSample | None,
        batch_limit: Limits | None,
        batch_size: int,
        shuffle: bool,
        drop_last: bool,
        window: int | None,
    ) -> None:
        self._weights, self._bucket_by = weights, bucket_by
        self._limits = [] if batch_limit is None else _parse_limits(batch_limit)
        self._batch_size = batch_size
        # Under a limit no batch is short, or the smallest samples would be dropped in every epoch.
        self._whole_only = bool(drop_last) and not self._limits
        sources = [("weights", weights), ("bucket_by", bucket_by)]
        sources += [("batch_limit", sizes) for sizes, _ in self._limits]
        self._given = [(f"{name}=", source) for name, source in sources if source is not None]
        if self._given and window is not None:
            self._refuse("window=", "a window keeps each rank to a few shards")
        if weights is not None and len(self._given) > 1:
            self._refuse(self._given[1][0], "one draws samples, and the other gives each once")
        if weights is not None and not shuffle:
            self._refuse("shuffle=False", "the draws are random")

    def check_fit_for_several(self) -> None:
        for option, source in self._given:
            if not isinstance(source, str):
                raise TypeError(
                    f"an array for {option} belongs to one dataset. With a dict of datasets, name "
                    "a column, or make each loader on its own"
                )

    def scheme(self, dataset: Any, *, first: int | None = None) -> Scheme | None:
        """Over all samples, or only the `first` so many. None for the plain epoch."""
        if not self._given:
            return None
        if is_endless(dataset):
            self._refuse(
                "a mix",
                "a mix has other samples in each epoch. Use ConcatDataset([a, b]) in its place",
            )
        if self._weights is not None:
            return Draws(read_amounts(dataset, "weights=", self._weights)[:first])
        if self._bucket_by is None:
            buckets = np.zeros(len(dataset), np.uint32)[:first]
        else:
            buckets = bucket_numbers(read_values(dataset, "bucket_by=", self._bucket_by)[:first])
        limits = [
            (read_amounts(dataset, "batch_limit=", of)[:first], most) for of, most in self._limits
        ]
        pools = Pools(buckets, limits, self._batch_size, whole_only=self._whole_only)
        if first is None:
            self._warn_of_small_buckets(pools, len(buckets))
        return pools

    def _refuse(self, other: str, reason: str) -> None:
        raise ValueError(f"{self._given[0][0]} cannot be combined with {other}: {reason}")

    def _warn_of_small_buckets(self, pools: Pools, samples: int) -> None:
        if pools.never_batched:
            message = (
                f"drop_last=True leaves {counted(pools.never_batched, 'sample')} out of every "
                f"epoch, from buckets of fewer than batch_size={self._batch_size}"
            )
        elif pools.bucket_count > max(samples / 2, _FEWEST_BUCKETS_WARNED_OF):
            message = (
                f"bucket_by= has {pools.bucket_count} different values among {samples} samples, so "
                "batches will be tiny. Round the values, or use batch_limit= for lengths"
            )
        else:
            return
        warnings.warn(message, TdfsWarning, stacklevel=6)


def _parse_limits(given: Any) -> list[tuple[PerSample, float]]:
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    is_list = isinstance(pairs, list | tuple) and len(pairs) > 0
    if not is_list or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            "batch_limit= takes columns and their limits, as in {'duration': 60}, or a list of "
            f"(array, limit) pairs, not {given!r:.80}"
        )
    limits = [(sizes, proportion("a batch_limit", limit)) for sizes, limit in pairs]
    if not all(limit for _, limit in limits):
        raise ValueError("a batch_limit must be above 0")
    return limits
