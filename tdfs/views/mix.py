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
        self.parents, self._sources = tuple(parents), [parents[number] for number in used]
        self._arguments = None if weights is None else given, length, seed
        self._length = sum(sizes) if length is None else positive("length", length)
        self._seed = integer("seed", seed)
        self.is_batchwise = any(source.is_batchwise for source in self._sources)
        self.fills = {name: fill for each in self._sources for name, fill in each.fills.items()}
        self.on_error = strictest(self._sources, "mix")

        # Each source takes its share of the draws that the sources before it leave.
        exact = [Fraction(given[number]) for number in used]
        self._shares = [
            (weight / sum(exact[at:])).limit_denominator(_LARGEST_DENOMINATOR)
            for at, weight in enumerate(exact)
        ]
        self._orders = [Permutation(sizes[n], "mix", self._seed, at) for at, n in enumerate(used)]

    def __repr__(self) -> str:
        return f"mix({len(self._sources)} datasets, length={len(self)})"

    def __len__(self) -> int:
        return self._length

    @property
    def schema(self) -> ViewSchema | None:
        schemas = [source.schema for source in self._sources]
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
        with self.naming_misfits(request.numbers):
            return padded_again(batch, self.fills)

    def over(self, *parents: View) -> View:
        return Mix(parents, *self._arguments)

    def origins(self, number: int) -> list[Origin]:
        source, _, drawn = next(self._draws(np.array([number])))
        return source.origins(drawn.item())

    def functions(self) -> list[NamedFunction]:
        return [function for source in self._sources for function in source.functions()]

    @property
    def classes(self) -> list[Any] | None:
        first, *others = (source.classes for source in self._sources)
        return first if all(other == first for other in others) else None

    def identity(self) -> str:
        shares = " ".join(map(str, self._shares))
        return digest(self._length, self._seed, shares, *(s.identity() for s in self._sources))

    def _draws(self, numbers: Integers) -> Iterator[tuple[View, Integers, Integers]]:
        """Each source that is drawn from, for which of the numbers, and its samples for those."""
        positions = np.arange(len(numbers))
        for source, share, order in zip(self._sources, self._shares, self._orders, strict=True):
            before = _times(numbers, share)
            is_drawn = _times(numbers + 1, share) > before
            if is_drawn.any():
                rounds, places = np.divmod(before[is_drawn], order.length)
                first = rounds * order.length if source.is_endless else 0
                yield source, positions[is_drawn], first + order[places]
            positions, numbers = positions[~is_drawn], (numbers - before)[~is_drawn]


def _times(counts: Integers, share: Fraction) -> Integers:
    """`counts * share`, rounded exactly."""
    whole, rest = np.divmod(counts, share.denominator)
    rounded: Integers = (rest * share.numerator + share.denominator // 2) // share.denominator
    rounded += whole * share.numerator
    return rounded
