"""What a mount is asked to show, and how."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from indexer import Index, Subset, TdfsWarning, matching, open_shards
from tdfs.mounting.fuse.bindings import Library
from tdfs.mounting.tree import Tree, TreeView

WATCH_SECONDS = 5.0


@dataclass
class Job:
    """All that a daemon needs to serve one mount.

    Attributes:
        source: The build that is shown. A watching mount replaces it, which lets the old one go.
        chosen: The samples of that build for which `where` holds.
        watch: The seconds between looks for a new build.
        kernel: Whether the kernel's EROFS shows the tree.
    """

    source: Index
    view: TreeView
    mountpoint: Path
    library: Library
    where: str | None = None
    watch: float | None = None
    allow_other: bool = False
    kernel: bool = False
    chosen: Subset | None = None

    def __post_init__(self) -> None:
        self.move_to(self.source)

    def move_to(self, index: Index) -> None:
        """Raises, and changes nothing, if `where` cannot be run on this build."""
        if self.where is not None:
            self.chosen = matching(open_shards(index).catalog, self.where)
            if not len(self.chosen):
                warnings.warn(f"no sample matches {self.where}", TdfsWarning, stacklevel=1)
        self.source = index

    def tree(self) -> Tree:
        return Tree(self.source, self.view, self.chosen)


def watch_seconds(watch: float | None) -> float | None:
    """What `watch=` means: True is the usual interval, and None or False is not to watch."""
    if watch is None or isinstance(watch, bool):
        return WATCH_SECONDS if watch else None
    if not isinstance(watch, Real) or not 0 < watch < math.inf:
        raise ValueError(f"watch must be a number of seconds above 0, not {watch!r}")
    return float(watch)
