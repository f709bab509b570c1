"""How an index is built."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from indexer.errors import QueryError
from indexer.key_pattern import KeyPattern
from indexer.names import Split

_CHOICES = {"split": ("first", "last"), "on_error": ("fail", "skip"), "order": ("name", "arrival")}


@dataclass(frozen=True)
class BuildOptions:
    """The options of a build. The index stores them, and keeps each until it is given again.

    Attributes:
        split: Which dot of a member's name ends its key.
        key: A regular expression, which overrides `split`.
        recursive: Whether an archive in an archive is a shard, and so in no sample.
        format: The only one whose files are shards.
        format_options: For the formats themselves. The values are JSON's.
        locate: Whether scans find the large values of Parquet, which readers would do otherwise.
        config: The configuration of a Hub repository, if not its default.
        segment_samples: About how many samples each segment has; 0 for an index in one file.
        given: The names of those that the user gave just now.
    """

    split: Split = "first"
    hashes: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    on_error: Literal["fail", "skip"] = "fail"
    key: str = ""
    key_field: str = ""
    recursive: bool = False
    exclude: list[str] = field(default_factory=list)
    order: Literal["name", "arrival"] = "name"
    format: str = ""
    format_options: dict[str, Any] = field(default_factory=dict)
    config: str = ""
    locate: bool = False
    segment_samples: int = 0
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        if type(self.segment_samples) is not int or self.segment_samples < 0:
            raise ValueError(f"segment_samples must be a count, not {self.segment_samples!r}")
        for name in self.columns.keys() & self.key_columns.keys():
            raise QueryError(f"{name!r} is both a column and a group of --key; rename one")

    @classmethod
    def of(cls, **keywords: Any) -> "BuildOptions":
        """From what a user wrote, in which None leaves an option as the index has it."""
        given = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(globs := given.get("exclude", ()), str | os.PathLike):
            globs = [globs]
        plain = {
            "exclude": [os.fspath(glob) for glob in globs if glob],
            "key_field": field_spec(given.get("key_field", "")),
            "columns": {name: field_spec(spec) for name, spec in given.get("columns", {}).items()},
            "format_options": _as_stored(dict(given.get("format_options", {}))),
        }
        return cls(**given | plain, given=frozenset(given))

    def over(self, earlier: "BuildOptions") -> "BuildOptions":
        """The earlier ones, but for those that were given."""
        return replace(earlier, **{n: getattr(self, n) for n in self.given}, given=self.given)

    def in_full(self) -> "BuildOptions":
        """As if each had been given, so that nothing is kept of an earlier index."""
        return replace(self, given=frozenset(one.name for one in fields(self) if one.compare))

    @property
    def asks_for_hashes(self) -> bool:
        """Giving `--hash` again accepts the bytes that the shards have now."""
        return self.hashes and "hashes" in self.given

    @property
    def key_columns(self) -> dict[str, str]:
        names = KeyPattern(self.key).columns if self.key else []
        return {name: f"the group {name} of --key" for name in names}

    @property
    def stored_columns(self) -> dict[str, str]:
        """The columns that are taken from the shards, in order, each with where it comes from."""
        return self.columns | self.key_columns

    def scans_like(self, other: "BuildOptions") -> bool:
        """Whether a scan of a shard gives the same under both."""
        return self._scan_options() == other._scan_options()

    def includes(self, other: "BuildOptions") -> bool:
        """Whether these give the same samples and values, with at most more columns or hashes."""
        alike = replace(
            self,
            columns=other.columns,
            hashes=other.hashes,
            locate=other.locate,
            segment_samples=other.segment_samples,
        )
        return alike == other and other.columns.items() <= self.columns.items()

    def has_columns_of(self, other: "BuildOptions") -> bool:
        """Whether the stored columns hold the same under both, whatever they are called."""
        return list(self.stored_columns.values()) == list(other.stored_columns.values())

    def to_json(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if name != "given"})

    def _scan_options(self) -> tuple[object, ...]:
        # Inner shards come from the scan of the outer one, so `exclude` then bears on that.
        inner = self.recursive and (self.exclude,)
        keys, columns = (self.split, self.key, self.key_field), list(self.columns.items())
        return keys, self.hashes, columns, inner, self.format_options, self.locate


AS_BEFORE = BuildOptions()  # none is given


def field_spec(name: str | tuple[str, ...]) -> str:
    """A tuple is a nested key."""
    return "/".join(name) if isinstance(name, tuple) else name


def _as_stored(format_options: dict[str, Any]) -> Any:
    """A tuple comes back from the index as a list, and must then compare equal."""
    try:
        return json.loads(json.dumps(format_options, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the index keeps format_options as JSON: {error}") from None
