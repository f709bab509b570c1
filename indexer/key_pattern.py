"""`--key`: which sample and field a member is, by a regular expression."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from indexer.errors import QueryError, ShardError

DOTLESS_FILES = "files with no dot in their name, in no sample"
REPEATED_KEYS = "samples that repeat a key of their shard"
_UNMATCHED_FILES = "files that --key does not match, in no sample"
_DIGITS_GROUP = re.compile(r"\(\?P<(\w+)>(?:(?:\\d|\[0-9\])(?:[+*?]|\{[0-9,]+\})?)+\)")
_LONGEST_INTEGER = 19


class Matched(NamedTuple):
    """A member whose path the pattern fits."""

    member: int
    path: str
    key: str
    field: str
    groups: tuple[str | None, ...]  # a value for each of the pattern's columns


class KeyPattern:
    """The group `key` is a sample's key, `field` starts a field's name, and others are columns."""

    def __init__(self, text: str) -> None:
        try:
            self._regex = re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise QueryError(f"--key '{text}' is not a regular expression: {error}") from None
        if "key" not in self._regex.groupindex:
            raise QueryError(rf"--key '{text}' has no group named key, as in '(?P<key>[^/]+)\.'")
        self.columns = [name for name in self._regex.groupindex if name not in ("key", "field")]
        self._has_field = "field" in self._regex.groupindex

    def samples(
        self, paths: Iterable[tuple[int, str]], shard: str, oddities: Counter[str]
    ) -> list[list[Matched]]:
        """In the order of their first members. Counts the members that are in none."""
        by_key: dict[str, list[Matched]] = {}
        for member, path in paths:
            found = self._match(member, path)
            if found and found.field:
                by_key.setdefault(found.key, []).append(found)
            else:
                oddities[DOTLESS_FILES if found else _UNMATCHED_FILES] += 1
        samples = [sample for alike in by_key.values() for sample in _told_apart(alike, shard)]
        if repeats := len(samples) - len(by_key):
            oddities[REPEATED_KEYS] += repeats
        return sorted(samples, key=lambda sample: sample[0].member)

    def values(self, samples: list[list[Matched]]) -> list[list[int | str | None]]:
        """By column, from the first member that has a value.

        The pattern decides which columns are integers, so that all shards agree.
        """
        integers = _DIGITS_GROUP.findall(self._regex.pattern)
        columns = []
        for at, name in enumerate(self.columns):
            texts = (
                next((m.groups[at] for m in sample if m.groups[at]), None) for sample in samples
            )
            columns.append([_integer(t) if t and name in integers else t for t in texts])
        return columns

    def key_and_field(self, path: str) -> tuple[str, str] | None:
        found = self._match(0, path)
        return (found.key, found.field) if found else None

    def _match(self, member: int, path: str) -> Matched | None:
        match = self._regex.search(path)
        if not match or not match["key"]:
            return None
        start = match["field"] if self._has_field else None
        rest = path[max(match.end("key"), match.end("field") if start else 0) :]
        field = ".".join(filter(None, [start, rest[rest.startswith((".", "/")) :]])).lower()
        return Matched(member, path, match["key"], field, tuple(map(match.group, self.columns)))


def _told_apart(members: list[Matched], shard: str) -> list[list[Matched]]:
    """Members of one key are one sample, unless a field repeats. Then their columns part them."""
    if len({member.field for member in members}) == len(members):
        return [members]
    by_groups: dict[tuple[str | None, ...], list[Matched]] = {}
    for member in members:
        by_groups.setdefault(member.groups, []).append(member)
    return [sample for alike in by_groups.values() for sample in _by_repeats(alike, shard)]


def _by_repeats(members: list[Matched], shard: str) -> list[list[Matched]]:
    """As without a pattern, a field that comes again starts a new sample."""
    has_several_fields = len({member.field for member in members}) > 1
    first_paths: dict[str, str] = {}
    samples: list[dict[str, Matched]] = [{}]
    for member in members:
        first = first_paths.setdefault(member.field, member.path)
        if has_several_fields and first != member.path:
            raise ShardError(
                f"--key makes both {first} and {member.path} the field {member.field!r} of "
                f"{member.key!r}, so the files that go with each cannot be told apart",
                shard=shard,
                remedy="Put what differs into the key, or into a named group of its own.",
            )
        if member.field in samples[-1]:
            samples.append({})
        samples[-1][member.field] = member
    return [list(sample.values()) for sample in samples]


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= _LONGEST_INTEGER else digits
