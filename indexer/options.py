"""How an index is built."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from indexer.key_pattern import KeyPattern
from indexer.names import Split


@dataclass(frozen=True)
class BuildOptions:
    """The options of a build. The index stores them, and a refresh keeps them."""

    split: Split = "first"
    hashes: bool = False
    columns: dict[str, str] = field(default_factory=dict)
    on_error: Literal["fail", "skip"] = "fail"
    key: str = ""  # a regular expression, which overrides `split`
    key_field: str = ""
    recursive: bool = False  # whether a tar or zip in an archive is a shard, and so in no sample
    exclude: list[str] = field(default_factory=list)
    order: Literal["name", "arrival"] = "name"
    format: str = ""  # the only one whose files are shards
    format_options: dict[str, Any] = field(default_factory=dict)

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

    def has_columns_of(self, other: "BuildOptions") -> bool:
        """Whether the stored columns hold the same under both, whatever they are called."""
        return list(self.stored_columns.values()) == list(other.stored_columns.values())

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def _scan_options(self) -> tuple[object, ...]:
        # Inner shards come from the scan of the outer one, so `exclude` then bears on that.
        inner = self.recursive and (self.exclude,)
        keys, columns = (self.split, self.key, self.key_field), list(self.columns.items())
        return keys, self.hashes, columns, inner, self.format_options
