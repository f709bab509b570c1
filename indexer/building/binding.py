"""Giving a table's rows to their samples, and refusing a build in which a value would go astray."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from indexer.database.catalog import Catalog
from indexer.database.draft import Draft
from indexer.database.key_join import TableWriter
from indexer.database.rows import Attached, ShardRow
from indexer.errors import AttachedValueError, ChangedValueError
from indexer.names import without_extensions
from indexer.options import BuildOptions

_Shards: TypeAlias = list[tuple[int, ShardRow]]  # with their ids


def followed(table: Attached, donor: Catalog, draft: Draft) -> Attached:
    """A table of another build, which now is also for those of its shards that have moved."""
    if table.owners is None:  # an older tdfs attached it
        rows = (row for n, row in enumerate(donor.shards()) if donor.matched_samples(table, n))
        table = table._replace(owners=_owners(table, list(rows), donor.options))
    if table.shards is not None:
        own, before = set(table.shards), donor.shards()
        moved = [
            location
            for location, number in _earlier_numbers(donor, draft).items()
            if location not in own and donor.location(before[number]) in own
        ]
        table = table._replace(shards=[*table.shards, *moved])
    return table


def _shard_names(table: Attached, draft: Draft) -> dict[str, str]:
    """By location, the shards that the table is for, each with the name that it has there.

    A key such as SHARD/ROW means a row of the shard that had that name when it got its values.
    """
    own, owners = None if table.shards is None else set(table.shards), table.owners or {}
    rows = [row for _, row in draft.shards if row.samples and (own is None or row.location in own)]
    contents = _owners(table, rows, draft.options)
    names = {
        row.location: row.name for row in rows if contents.get(row.name) == owners.get(row.name)
    }
    names |= {row.location: row.name for row in rows if row.name not in contents}
    free, taken = defaultdict[str, list[str]](list), set(names.values())
    for name in (name for name in reversed(list(owners)) if name not in taken):
        free[owners[name]].append(name)
    for row in rows:
        if row.location not in names and free[_content(row)]:
            names[row.location] = free[_content(row)].pop()
    taken = set(names.values())
    for row in (row for row in rows if row.location not in names):
        if row.name not in owners:
            names[row.location] = row.name
        elif row.name not in taken:
            cause = f"{row.location} has been rewritten since its rows got their values"
            raise _refusal(table, f"{cause}, which might now go to other samples")
    return names


def _as_named_in(table: Attached, draft: Draft, shards: _Shards) -> _Shards:
    """Those of the shards that the table is for, under the names that they have there."""
    names = _shard_names(table, draft)
    return [(n, r._replace(name=names[r.location])) for n, r in shards if r.location in names]


def renamed(table: Attached, draft: Draft) -> tuple[dict[str, str | None], dict[str, str]]:
    """The present name of each shard that has another in the table, and the owners by those.

    It is None for a shard that is gone, and whose name another has taken.
    """
    names, owners = _shard_names(table, draft), table.owners or {}
    now = {names[row.location]: row.name for _, row in draft.shards if row.location in names}
    taken = set(now.values())
    new = {name: now.get(name, None if name in taken else name) for name in owners}
    return new, {name: owners[old] for old, name in new.items() if name}


def bind(table: Attached, writer: TableWriter, draft: Draft) -> Attached:
    """Gives their rows to the samples that are new to the table."""
    shards = _as_named_in(table, draft, draft.shards_new_to(table))
    matched = [row for shard, row in shards if writer.match(table, shard, row)]
    return table._replace(owners={**(table.owners or {}), **_owners(table, matched, draft.options)})


def check_values(
    table: Attached, writer: TableWriter, draft: Draft, donor: Catalog, theirs: Attached
) -> None:
    """Raises if a file that was read again would change or remove a value of a sample."""
    if found := writer.lost_value(donor.database, theirs, _as_named_in(table, draft, draft.shards)):
        key, has_row = found
        if has_row:
            cause = f"it now has other values for {key!r} than were attached"
            raise _refusal(table, cause, ChangedValueError)
        raise _refusal(table, f"it no longer has the row for {key!r}, whose values were attached")


def check_samples(
    table: Attached, writer: TableWriter, draft: Draft, donor: Catalog, theirs: Attached
) -> None:
    """Raises if a sample has lost its row, or another one has got it too."""
    numbers, shards = _earlier_numbers(donor, draft), draft.shards_new_to(table)
    for _, row in shards:
        now, number = writer.matched_in.get(row.location, 0), numbers.get(row.location)
        if number is not None and now < row.samples and now < donor.matched_samples(theirs, number):
            cause = f"samples of {row.location} would lose their values, as their keys have changed"
            raise _refusal(table, cause)
    if table.shards is not None:
        _check_none_converted(table, draft, donor, set(table.shards))
    new = [shard for shard, row in shards if row.location not in numbers]
    if new and (key := writer.newly_shared(donor.database, theirs, min(new))):
        cause = f"a new sample has the key {key!r} too, and would get the other one's values"
        raise _refusal(table, cause)


def _check_none_converted(table: Attached, draft: Draft, donor: Catalog, own: set[str]) -> None:
    """A table that is for some shards alone would lose one that is compressed or decompressed."""

    def likeness(location: str, row: ShardRow) -> tuple[str, int]:
        return without_extensions(location), row.samples

    missing = own - {row.location for _, row in draft.shards}
    gone = {
        likeness(at, row): at for row in donor.shards() if (at := donor.location(row)) in missing
    }
    for _, row in draft.shards:
        if row.location not in own and (old := gone.get(likeness(row.location, row))):
            raise _refusal(table, f"{old} has become {row.location}, which would lack its values")


def _earlier_numbers(donor: Catalog, draft: Draft) -> dict[str, int]:
    """By location, the number that each unchanged shard has in another build, wherever it was."""
    before = {(donor.location(row), _content(row)): n for n, row in enumerate(donor.shards())}
    now = [(row.location, _content(row)) for _, row in draft.shards]
    gone = {content: before[place, content] for place, content in before.keys() - now}
    numbers = {place: before.get((place, content), gone.get(content)) for place, content in now}
    return {place: number for place, number in numbers.items() if number is not None}


def _owners(table: Attached, rows: Sequence[ShardRow], options: BuildOptions) -> Mapping[str, str]:
    """Those of the shards whose samples the table knows only by their place."""
    if table.to:
        return {}
    by_place = (row for row in rows if table.is_by_row or not (row.has_keys or options.key_field))
    return {row.name: _content(row) for row in by_place}


def _content(row: ShardRow) -> str:
    return f"{row.samples} {row.size} {row.fingerprint.hex()}"


def _refusal(
    table: Attached, cause: str, kind: type[AttachedValueError] = AttachedValueError
) -> AttachedValueError:
    drops = " ".join(f"--drop {name}" for name in ([table.source] if table.source else table.names))
    words = [table.source or "", *["--on", table.on] * (table.on != "key")]
    words += ["--to", table.to] * bool(table.to) + ["--many"] * table.is_many
    words += ["--names", ",".join(table.header)] * bool(table.header)
    again = shlex.join([*words, *["--prefix", table.prefix] * bool(table.prefix)])
    accept = f"`tdfs attach SOURCE {again}` takes it as it is now, and " * bool(table.source)
    remedy = (
        f"The index is unchanged. {accept}`tdfs attach SOURCE {drops:.500}` removes its values."
    )
    return kind(f"{table.label}: {cause}", remedy=remedy)
