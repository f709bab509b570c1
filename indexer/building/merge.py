"""Merging indexes, and the parts that a source is indexed in, as by the tasks of a Slurm array."""

import hashlib
import json
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from indexer.building.found import FoundShard
from indexer.database.catalog import Catalog
from indexer.errors import SourceError
from indexer.options import BuildOptions

PART_SETTING = "part"
_PARTS_IN_ERRORS = 10


class SourcePart(NamedTuple):
    number: int  # from 0
    total: int

    def of(self, shards: list[FoundShard]) -> list[FoundShard]:
        first, last = (len(shards) * n // self.total for n in (self.number, self.number + 1))
        return shards[first:last]

    def label(self, shards: list[FoundShard]) -> str:
        """Says which part this is, and of what list of shards."""
        listing = json.dumps([shard.name for shard in shards])
        return json.dumps([*self, hashlib.sha256(listing.encode()).hexdigest()[:16]])


def in_merging_order(indexes: list[Catalog]) -> list[Catalog]:
    """Parts in their own order, other indexes as given. Raises if they do not make one whole."""
    labels = [index.setting(PART_SETTING) for index in indexes]
    if any(labels):
        for index, label in zip(indexes, labels, strict=True):
            if not label:
                raise SourceError(f"{index.path}: not a part, though others are; merge them first")
        indexes = _ordered_parts(indexes, list(map(json.loads, labels)))
    holders: dict[str, Catalog] = {}
    for index in indexes:
        if not index.options.scans_like(indexes[0].options):
            raise SourceError(
                f"{index.path}: built with other options (--split, --key, --key-field, "
                f"--recursive, --hash, --column or -O) than {indexes[0].path}"
            )
        for location in map(index.location, index.shards()):
            if location in holders:
                raise SourceError(f"{location}: in both {holders[location].path} and {index.path}")
            holders[location] = index
    return indexes


def merged_options(indexes: list[Catalog]) -> BuildOptions:
    options = [index.options for index in indexes]
    skips, formats = any(own.on_error == "skip" for own in options), {own.format for own in options}
    shared_format = "" if len(formats) > 1 else formats.pop()
    return replace(options[0], on_error="skip" if skips else "fail", format=shared_format)


def _ordered_parts(indexes: list[Catalog], labels: list[list[Any]]) -> list[Catalog]:
    _, total, source = labels[0]
    for index, label in zip(indexes, labels, strict=True):
        if label[1:] != [total, source]:
            what = f"one of {label[1]} parts" if label[1] != total else "a part of other shards"
            raise SourceError(f"{index.path}: {what}, unlike {indexes[0].path}")
    numbers = [label[0] for label in labels]
    counts = Counter(numbers)
    faults = {
        "missing": [number for number in range(total) if not counts[number]],
        "repeated": sorted(number for number, count in counts.items() if count > 1),
    }
    if found := [f"{fault}: {_listed(which)}" for fault, which in faults.items() if which]:
        raise SourceError(f"{indexes[0].path.parent}: of {total} parts, {'; '.join(found)}")
    return [indexes[numbers.index(number)] for number in range(total)]


def _listed(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _PARTS_IN_ERRORS} more" * (len(numbers) > _PARTS_IN_ERRORS)
    return ", ".join(f"part {number}" for number in numbers[:_PARTS_IN_ERRORS]) + more
