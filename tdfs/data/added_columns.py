"""The columns that a view has besides those of its index: arrays, and the right side of a join."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer import NO_PARTNER, Integers, Subset
from tdfs.data.fields import Name

if TYPE_CHECKING:
    from tdfs.data.scope import Scope


class ArrayColumn(NamedTuple):
    """An array with a row for each sample of a subset, or of the whole index."""

    rows: NDArray[Any]
    subset: Subset | None

    def at(self, numbers: Integers) -> NDArray[Any]:
        return self.rows[numbers if self.subset is None else self.subset.count_below(numbers)]


class Join(NamedTuple):
    """The right side of a join. `partners` has a position in it for each left number."""

    right: "Scope"
    partners: NDArray[Any]
    prefix: str
    right_identity: str

    def matched(self, among: Subset | None = None) -> Subset:
        """The left samples that have a partner, or one among these of the right index."""
        mask = self.partners != NO_PARTNER
        if among is not None:
            mask[mask] = among.holds(self.right.numbers(self.partners[mask].astype(np.int64)))
        return Subset.of_mask(mask)

    def unprefixed(self, names: Sequence[Name]) -> list[Name]:
        """What the right side calls those of the fields that may be its own."""
        paths = [(name,) if isinstance(name, str) else name for name in names]
        own = [(p[0][len(self.prefix) :], *p[1:]) for p in paths if p[0].startswith(self.prefix)]
        return [path[0] if len(path) == 1 else path for path in own]


class JoinedColumn(NamedTuple):
    """A column of the right side of a join, by its name there."""

    join: Join
    name: str

    def at(self, numbers: Integers) -> NDArray[Any]:
        """As Python objects, with None for a sample that has no partner."""
        right, partners = self.join.right, self.join.partners[numbers].astype(np.int64)
        values, found = np.full(len(numbers), None, object), partners != NO_PARTNER
        values[found] = right.values_at(self.name, right.numbers(partners[found]))
        return values

    def whole(self, numbers: Integers) -> NDArray[Any]:
        """In the types that `column` gives."""
        values, partners = self.join.right.column(self.name), self.join.partners[numbers]
        if (partners == NO_PARTNER).any():  # which is then the place of the last value
            missing = np.array([np.nan] if values.dtype.kind in "biuf" else [None])
            values = np.concatenate([values, missing])
        return values.take(partners)
