"""`join`: each sample with the fields of another dataset's. They never replace one that it has."""

import operator
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from indexer import Subset
from indexer.batch import Batch
from indexer.errors import QueryError, TdfsWarning
from indexer.schema import KEY_FIELD, FieldName, Integers
from tdfs.batches.columns import Name, extended, placed, with_fields
from tdfs.views.base import Origin, Request, View, ViewSchema
from tdfs.views.filter import filtered
from tdfs.views.on_error import strictest
from tdfs.views.table import Array, Table, TableColumn

_NO_PARTNER = -1
_USE_A_PREFIX = "rename the right side's with prefix="


def join(left: View, right: View, how: str, prefix: str) -> View:
    if how not in ("inner", "left"):
        raise ValueError(f"how must be 'inner' or 'left', not {how!r}")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be text, not {prefix!r}")
    joined = Join(left, right, prefix, needs_partners=how == "inner")
    return filtered(joined, _with_partners) if how == "inner" else joined


class Join(View):
    """Each sample with the fields of the one that has its key on the right, if there is one."""

    name = "join"
    table: Table

    def __init__(self, left: View, right: View, prefix: str, needs_partners: bool) -> None:
        super().__init__(left)
        self.parents, self._prefix, self._needs_partners = (left, right), prefix, needs_partners
        self.is_batchwise |= right.is_batchwise
        self.fills = {**left.fills, **{prefix + name: v for name, v in right.fills.items()}}
        self.on_error = strictest(self.parents, "join")
        own, other = left.table_for("join"), right.table_for("join")
        for table in (own, other):
            table.check_has_keys("join")
        _check_positions(own, other)
        self.check_new_fields(map(self._prefixed, right.schema or ()), _USE_A_PREFIX)

        # For each sample of the whole left index, its partner's position on the right.
        self._partners = own.snapshot.partners(own.subset, other.snapshot, other.subset)
        if len(own) and (self._partners == _NO_PARTNER).all():
            self._report_no_partners(own, other)
        listed, taken = other.column_names(), {*own.snapshot.columns.fields, *own.added}
        fields = {*other.snapshot.columns.fields, *other.added} - set(map(str.lower, listed))
        columns = {
            prefix + name: _PartnerColumn(other, other.column(name), self._partners, name in fields)
            for name in [*listed, *sorted(n for n in fields if prefix.lower() + n not in taken)]
        }
        self.table = replace(own, joined=(*own.joined, right.identity())).with_columns(columns)

    @property
    def schema(self) -> ViewSchema | None:
        left, right = (parent.schema for parent in self.parents)
        if left is None or right is None:
            return None
        return {**left, **{self._prefixed(name): info for name, info in right.items()}}

    def take(self, request: Request) -> Batch:
        left, right = self.parents
        batch = left.take(request)
        partners = self._partners.take(self.table.numbers(request.numbers)).astype(np.int64)
        positions = np.flatnonzero(partners != _NO_PARTNER)
        if not len(positions):
            return batch
        # The left side has just been read, and a partner shares its sample's crop.
        seeds = request.seeds and request.seeds.last(len(batch)).only(positions.tolist())
        fields = request.fields
        if fields is not None:
            fields = frozenset(n for n in right.schema or () if self._prefixed(n) in fields)
        others = right.take(Request(partners[positions], seeds, fields, request.one_by_one))
        with self.naming_samples(request.numbers[positions]):
            others = with_fields(others)
        columns = [
            column._replace(field=column.field._replace(path=self._prefixed(column.field.path)))
            for column in (
                others.columns if len(others) == len(batch) else placed(others, positions)
            )
            if column.field.path[:1] not in ((), (KEY_FIELD,))
        ]
        with self.naming_samples(request.numbers):
            return extended(batch, columns, _USE_A_PREFIX)

    def over(self, *parents: View) -> View:
        return Join(parents[0], parents[1], self._prefix, self._needs_partners)

    def origins(self, number: int) -> list[Origin]:
        left, right = self.parents
        partner = self._partners.item(self.table.numbers(np.array([number])).item())
        return left.origins(number) + ([] if partner == _NO_PARTNER else right.origins(partner))

    def having(self, names: Sequence[Name]) -> Subset | None:
        left, right = self.parents
        paths = [(name,) if isinstance(name, str) else name for name in names]
        theirs = [
            (top.removeprefix(self._prefix), *rest) if rest else top.removeprefix(self._prefix)
            for top, *rest in paths
            if top.startswith(self._prefix)
        ]
        found = []
        if theirs:
            with suppress(QueryError):
                found.append(self.with_partners(right.having(theirs)))
        with suppress(*([QueryError] if found else [])):
            if (own := left.having(names)) is None:
                return None
            found.append(own)
        return reduce(operator.or_, found)

    def with_partners(self, among: Subset | None = None) -> Subset:
        """The samples that have a partner, or that have one among these of the right index."""
        mask = self._partners != _NO_PARTNER
        if among is not None:
            partners = self._partners[mask].astype(np.int64)
            mask[mask] = among.holds(self.parents[1].table_for("join").numbers(partners))
        return Subset.of_mask(mask)

    def _prefixed(self, path: tuple[Any, ...]) -> FieldName:
        return (f"{self._prefix}{path[0]}", *path[1:])

    def _report_no_partners(self, own: Table, other: Table) -> None:
        def first_key(table: Table) -> str:
            return table.snapshot.locate(table.numbers(np.zeros(1, np.int64))[0]).key

        others = f"like {first_key(other)!r}" if len(other) else "absent, since it is empty"
        message = (
            f"{own.index.path}: no sample has a partner in {other.index.path}. The keys "
            f"are like {first_key(own)!r} on the left, and on the right {others}"
        )
        # Keys by position differ whenever the sources are spelled otherwise.
        if by_position := [*_by_position(own), *_by_position(other)]:
            message += ". To join rows by a field, index them with key_field="
        if self._needs_partners or (by_position and len(other)):
            raise QueryError(message)
        warnings.warn(message, TdfsWarning, stacklevel=5)


def _by_position(table: Table) -> dict[str, int]:
    """The number of each shard in use whose keys are SHARD/ROW, by its name."""
    snapshot, used = table.snapshot, np.flatnonzero(np.diff(table.shard_starts())).tolist()
    rows = snapshot.shards()
    return {rows[n].name: n for n in used if not snapshot.has_keys(rows[n])}


def _check_positions(own: Table, other: Table) -> None:
    left, right, theirs = own.snapshot, other.snapshot, _by_position(other)
    for name, number in _by_position(own).items():
        if name not in theirs:
            continue
        one, two = left.shard(number), right.shard(theirs[name])
        if left.location(one) == right.location(two) and one.stamp == two.stamp:
            continue
        fields = left.fields_of(number) | right.fields_of(theirs[name])
        if any(field.name == (KEY_FIELD,) for field in fields):
            cause, field = f"rows have a field {KEY_FIELD}", repr(KEY_FIELD)
        elif one.samples != two.samples:
            cause, field = f"they have {one.samples:,} and {two.samples:,} rows", ""
        else:
            continue
        raise QueryError(
            f"it cannot be joined with {right.location(two)} by position, since {cause}",
            shard=left.location(one),
            remedy=f"Index both with key_field={field}, to join by that field.",
        )


def _with_partners(view: Any) -> Table:
    joined: Join = view
    return joined.table.within(joined.with_partners())


@dataclass(frozen=True, eq=False)
class _PartnerColumn(TableColumn):
    right: Table
    column: TableColumn
    partners: Array
    is_field: bool

    @property
    def is_built_in(self) -> bool:  # type: ignore[override]
        return self.column.is_built_in

    def at(self, numbers: Integers) -> Array:
        partners = self.partners[numbers].astype(np.int64)
        values, found = np.full(len(numbers), None, object), partners != _NO_PARTNER
        values[found] = self.column.at(self.right.numbers(partners[found]))
        return values

    def array(self, table: Table) -> Array:
        values, partners = self.column.array(self.right), self.partners[table.numbers()]
        if (partners == _NO_PARTNER).any():  # which is then the place of the last value
            missing = np.array([np.nan] if values.dtype.kind in "biuf" else [None])
            values = np.concatenate([values, missing])
        return values.take(partners)

    def lacks_row(self, numbers: Integers) -> Array:
        partners = self.partners[numbers].astype(np.int64)
        lacks = partners == _NO_PARTNER
        lacks[~lacks] = self.column.lacks_row(self.right.numbers(partners[~lacks]))
        return np.asarray(lacks)

    def holds_text(self) -> bool:
        return self.column.holds_text()
