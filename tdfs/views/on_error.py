"""`on_error`: getting past samples that will not decode."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from indexer.batch import Batch
from indexer.errors import DecodeError, TdfsWarning
from indexer.schema import Integers
from tdfs.arguments import proportion
from tdfs.batches.columns import interleaved, merged
from tdfs.decoding.seeds import Seeds
from tdfs.permutation import Permutation
from tdfs.views.base import Request, View

Action: TypeAlias = Literal["replace", "skip"]

_ROOM = 8  # bad samples beyond the limit, so that one among the first few does not end a job
_MOST_TRIES = 256  # for one replacement


class OnError(View):
    """Changes no sample itself. It covers the whole chain, which is read through `take_good`.

    Attributes:
        samples_read: By this process.
        samples_bad: How many of those would not decode.
    """

    def __init__(self, parent: View, action: Action, limit: float) -> None:
        if action not in ("replace", "skip"):
            raise ValueError(f"on_error takes 'replace' or 'skip', not {action!r}")
        super().__init__(parent)
        self.on_error, self.action, self.limit = self, action, proportion("limit", limit)
        if self.limit > 1:
            raise ValueError(f"limit is a fraction of the samples, so at most 1, not {self.limit}")
        self.samples_read = self.samples_bad = 0

    def over(self, *parents: View) -> View:
        return OnError(parents[0], self.action, self.limit)

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        return self.parent.take_one(number, seeds)

    def take_steps(self, request: Request, places: Integers) -> Batch | None:
        return self.parent.take_steps(request, places)

    def take_good(
        self, view: View, request: Request, replacements: Integers | None = None
    ) -> Batch:
        """What `view.take` gives, without the bad samples. It is empty only if the request is.

        `replacements` has a row for each sample, of the numbers that may replace it, or -1.
        """
        count = len(request.numbers)
        seeds = request.seeds and request.seeds.take(count)
        try:
            batch = view.take(Request(request.numbers, seeds and seeds.last(count)))
        except DecodeError:
            pass  # mending it here would keep the whole failed batch alive
        else:
            self.samples_read += count
            return batch
        return self._one_at_a_time(view, request.numbers.tolist(), seeds, replacements)

    def attempt(self, view: View, number: int, seeds: Seeds | None) -> Batch | None:
        """One sample, or None and a warning. Raises past the limit."""
        self.samples_read += 1
        try:
            return view.take(Request(np.array([number]), seeds))
        except DecodeError as error:
            self.samples_bad += 1
            if self.samples_bad > self.limit * self.samples_read + (_ROOM if self.limit else 0):
                error.add_note(
                    f"{self.samples_bad:,} of the {self.samples_read:,} samples that this process "
                    f"has read would not decode, which is past on_error's limit={self.limit}"
                )
                raise
            place = f"{view.describe(number)}: " if error.key is None else ""
            verb = "skipped" if self.action == "skip" else "replaced"
            warnings.warn(f"{verb} a bad sample: {place}{error}", TdfsWarning, stacklevel=1)
            return None

    def _one_at_a_time(
        self, view: View, numbers: list[int], seeds: Seeds | None, replacements: Integers | None
    ) -> Batch:
        """Each sample keeps its seed, and so its crop. A replacement takes the bad one's."""
        kept: dict[int, tuple[int, Batch]] = {}

        def keep_first_good(position: int, candidates: Iterable[int]) -> None:
            for number in candidates:
                if sample := self.attempt(view, number, seeds and seeds.only([position])):
                    kept[position] = number, sample
                    return

        for position, number in enumerate(numbers):
            keep_first_good(position, [number])
        bad = [at for at in range(len(numbers)) if at not in kept]
        if self.action == "replace" or not kept:
            for at in bad:
                row = None if replacements is None else replacements[at]
                keep_first_good(at, _candidates(numbers[at], len(view), row))
            # With no good sample at all, this reads the bad one, which raises its own error.
            good = [number for number, _ in kept.values()] or numbers
            for at in [at for at in bad if at not in kept]:
                number, own = good[at % len(good)], seeds and seeds.only([at])
                kept[at] = number, view.take(Request(np.array([number]), own))

        chosen, samples = zip(*(kept[at] for at in sorted(kept)), strict=True)
        if view.is_batchwise:
            return view.take(Request(np.array(chosen), seeds and seeds.only(sorted(kept))))
        return merged(interleaved((one, np.array([at])) for at, one in enumerate(samples)))


def strictest(views: Iterable[View], where: str) -> OnError | None:
    """The one that covers a view of several others."""
    given: list[OnError] = [view.on_error for view in views if view.on_error is not None]
    if len({on_error.action for on_error in given}) > 1:
        raise ValueError(
            f"on_error covers the whole of a {where}, so its datasets cannot have both 'replace' "
            "and 'skip'"
        )
    return min(given, key=lambda on_error: on_error.limit, default=None)


def _candidates(bad: int, length: int, replacements: Integers | None) -> Iterator[int]:
    """Best first. They depend on the bad sample alone, unless a batch sampler has named them."""
    epoch_start = bad - bad % length  # above 0 in the later epochs of a mix
    if replacements is None:
        others = Permutation(length, "stand-in", bad)[np.arange(min(length, _MOST_TRIES))]
        replacements = epoch_start + others
    return (number for number in replacements[replacements >= 0].tolist() if number != bad)
