"""Which segments a build keeps, and which shards go together into each new one."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from indexer.building.found import FoundShard
from indexer.building.plan import IndexedShard, Plan, ShardPlan
from indexer.database.catalog import Catalog
from indexer.database.segments import folder_for_segments
from indexer.errors import IndexFileError


def finished_segments(plan: Plan, manifest: Path) -> list[Catalog]:
    """The intact ones that its manifest does not have, as a build that was stopped leaves them."""
    segments = plan.previous.segments if plan.previous else None
    own = plan.damaged | {segment.build_id for segment in (segments.all if segments else ())}
    leftovers = []
    for path in folder_for_segments(manifest).glob("*.sqlite") if plan.unknown else ():
        with suppress(IndexFileError):
            if path.stem not in own:
                (segment := Catalog(path, folder=str(manifest.parent))).database.check_intact()
                segment.shards()
                segment.close()
                leftovers.append(segment)
    return leftovers


def new_segments(plan: Plan, count_samples: Callable[[FoundShard], int]) -> Iterator[list[int]]:
    """For each one that must be written, the places of its shards in the plan."""
    most, samples = plan.options.segment_samples, _likely_samples(plan.shards, count_samples)
    builds = [known and _segment_if_kept(plan, wanted, known) for wanted, known in plan.shards]
    live, room = Counter[str | None](), most
    for build, count in zip(builds, samples, strict=True):
        live[build] += count
    # A small one joins the new shards if it is no larger, so that growth leaves few segments.
    written, absorbed = live.pop(None, 0), set[str | None]([None])
    for build, count in reversed(live.most_common()) if None in builds else ():
        if count <= written and written + count <= most:
            written += count
            absorbed.add(build)
    group: list[int] = []
    for place in (place for place, build in enumerate(builds) if build in absorbed):
        if group and samples[place] > 2 * room:
            yield group
            group, room = [], most
        group.append(place)
        room -= samples[place]
    yield from [group] * bool(group)


def _segment_if_kept(plan: Plan, wanted: FoundShard, known: IndexedShard) -> str | None:
    """The build that has a shard's rows, if its file can be a segment as it is."""
    catalog = known.catalog
    is_too_large = not catalog.segments and len(catalog) > 2 * plan.options.segment_samples
    is_divided = is_too_large and not wanted.is_indexed and catalog in plan.donors
    if is_divided or not plan.options.has_columns_of(catalog.options):
        return None
    return catalog.segment_of(known.shard).build_id


def _likely_samples(
    plans: list[ShardPlan], count_samples: Callable[[FoundShard], int]
) -> list[int]:
    """Those of a new shard follow from its size, and from the known shards or else the first."""
    rows = [[one.row for _, one in k.with_inner(wanted)] if k else [] for wanted, k in plans]
    known = [sum(row.samples for row in own) for own in rows]
    measured = [(count, own[0].size) for count, own in zip(known, rows, strict=True) if own]
    if not measured:
        first = max((wanted for wanted, _ in plans[:8]), key=FoundShard.local_size)
        measured = [(count_samples(first), first.local_size())]
    samples, size = map(sum, zip(*measured, strict=True))

    def likely(shard: FoundShard) -> int:
        own = shard.local_size()
        return max(1, round(samples * own / size if own and size else samples / len(measured)))

    return [count if k else likely(w) for count, (w, k) in zip(known, plans, strict=True)]
