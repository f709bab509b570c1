"""`mix`: several datasets as one, in set proportions.

A mix is an endless stream of draws, of which each epoch is the next stretch. Who a draw is from,
and how many came from there before, follows from its number alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from indexer.batch import Batch
from indexer.schema import Integers
from tdfs.arguments import NamedFunction, integer, positive, proportion
from tdfs.batches.columns import interleaved
from tdfs.permutation import Permutation
from tdfs.views.base import Origin, Request, View, ViewSchema
from tdfs.views.on_error import strictest
from tdfs.views.pad import padded_again
from tdfs.views.table import digest

_LARGEST_DENOMINATOR = 1 << 31  # so that products stay within int64


class Mix(View):
    """The arguments are those of `mix`. Their defaults follow the parents when those grow."""

    name = "mix"
    is_endless = True

    def __init__(
        self, parents: Sequence[View], weights: Iterable[Any] | None, length: Any, seed: Any
    ) -> None:
        sizes = list(map(len, parents))
        given = [proportion("a weight", w) for w in (sizes if weights is None else weights)]
        if len(given) != len(parents):
            raise ValueError(f"mix has {len(parents)} datasets but {len(given)} weights")
        if not any(given):
            raise ValueError("mix needs a dataset with samples and a weight above 0")
        used = [number for number, weight in enumerate(given) if weight]
        for number in (number for number in used if not sizes[number]):
            raise ValueError(f"dataset {number} of the mix is empty, but has a weight")
        self.parents, self.sources = tuple(parents), [parents[number] for number in used]
        self._arguments = None if weights is None else given, length, seed
        self._length = sum(sizes) if length is None else positive("length", length)
        self._seed = integer("seed", seed)
        self.is_batchwise = any(source.is_batchwise for source in self.sources)
        self.fills = {name: fill for each in self.sources for name, fill in each.fills.items()}
        self.on_error = strictest(self.sources, "mix")

        # Each source takes its share of the draws that the sources before it leave.
        exact = [Fraction(given[number]) for number in used]
        self._shares = [
            (weight / sum(exact[at:])).limit_denominator(_LARGEST_DENOMINATOR)
            for at, weight in enumerate(exact)
        ]
        self._orders = [Permutation(sizes[n], "mix", self._seed, at) for at, n in enumerate(used)]

    def __repr__(self) -> str:
        return f"mix({len(self.sources)} datasets, length={len(self)})"

    def __len__(self) -> int:
        return self._length

    @property
    def schema(self) -> ViewSchema | None:
        schemas = [source.schema for source in self.sources]
        if any(schema is None for schema in schemas):
            return None
        known: dict[Any, Any] = {}
        for name, info in (pair for schema in schemas if schema for pair in schema.items()):
            other = known.setdefault(name, info)
            known[name] = other._replace(
                is_image=other.is_image or info.is_image,
                may_be_numeric=other.may_be_numeric or info.may_be_numeric,
            )
        return known

    def take(self, request: Request) -> Batch:
        seeds = request.seeds and request.seeds.take(len(request.numbers))
        one_by_one, parts = request.one_by_one and not self.fills, []
        for source, positions, drawn in self._draws(request.numbers):
            own = Request(
                drawn, seeds and seeds.only(positions.tolist()), request.fields, one_by_one
            )
            parts.append((source.take(own), positions))
        batch = interleaved(parts)
        if not self.fills or len(parts) < 2:
            return batch
        with self.naming_samples(request.numbers):
            return padded_again(batch, self.fills)

    def over(self, *parents: View) -> View:
        return Mix(parents, *self._arguments)

    def origins(self, number: int) -> list[Origin]:
        source, _, drawn = next(self._draws(np.array([number])))
        return source.origins(drawn.item())

    def functions(self) -> list[NamedFunction]:
        return [function for source in self.sources for function in source.functions()]

    @property
    def classes(self) -> list[Any] | None:
        first, *others = (source.classes for source in self.sources)
        return first if all(other == first for other in others) else None

    def identity(self) -> str:
        shares = " ".join(map(str, self._shares))
        return digest(self._length, self._seed, shares, *(s.identity() for s in self.sources))

    def earlier_identities(self, length: int) -> Iterable[str] | None:
        return [self.identity()] if length == len(self) else None

    def shard_starts(self) -> None:
        return None

    # The draws. A source is known by its place in `sources`. Its count is how many it has given.

    def by_source(self, numbers: Integers) -> Iterator[tuple[int, Integers, Integers]]:
        """Each source that is drawn from, for which of the numbers, and its counts before those."""
        positions = np.arange(len(numbers))
        for at, share in enumerate(self._shares):
            before = _times(numbers, share)
            is_drawn = _times(numbers + 1, share) > before
            if is_drawn.any():
                yield at, positions[is_drawn], before[is_drawn]
            positions, numbers = positions[~is_drawn], (numbers - before)[~is_drawn]

    def counts(self, numbers: Integers) -> Iterator[Integers]:
        """Of each source, before these draws."""
        for share in self._shares:
            yield (before := _times(numbers, share))
            numbers = numbers - before

    def samples_at(self, source: int, counts: Integers) -> Integers:
        order = self._orders[source]
        laps, places = np.divmod(counts, order.length)
        return order[places] + (laps * order.length if self.sources[source].is_endless else 0)

    def numbers_of(self, source: int, samples: Integers) -> Integers:
        """The first draws that give these samples, for a loader that chooses them itself."""
        order = self._orders[source]
        laps, own = np.divmod(samples, order.length)
        numbers = _draw_after(laps * order.length + order.positions(own), self._shares[source])
        for share in reversed(self._shares[:source]):
            numbers = _draw_after(numbers, 1 - share, is_rest=True)
        return numbers

    def _draws(self, numbers: Integers) -> Iterator[tuple[View, Integers, Integers]]:
        for at, positions, counts in self.by_source(numbers):
            yield self.sources[at], positions, self.samples_at(at, counts)


def _draw_after(counts: Integers, share: Fraction, *, is_rest: bool = False) -> Integers:
    """The draw at which `_times` passes each count; with `is_rest`, the draws that it leaves do."""
    size, half = share.denominator, share.denominator // 2
    whole, rest = np.divmod(counts, share.numerator)
    needed = (rest + 1) * size - (size - 1 - half if is_rest else half)
    draws: Integers = whole * size - (-needed // share.numerator) - 1
    return draws


def _times(counts: Integers, share: Fraction) -> Integers:
    """`counts * share`, rounded exactly."""
    whole, rest = np.divmod(counts, share.denominator)
    rounded: Integers = (rest * share.numerator + share.denominator // 2) // share.denominator
    rounded += whole * share.numerator
    return rounded
