"""An archive's members, and the tree that unpacking them in order would leave."""

import stat
from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from indexer.errors import ShardError
from indexer.formats.base import ScanStream
from indexer.formats.path_table import PathTable
from indexer.limits import MAX_PATH_DEPTH
from indexer.names import folder_of, normalise
from indexer.records import Link
from indexer.schema import Integers

_MOST_LINK_HOPS = 40
_DIRECTORY = stat.S_IFDIR | 0o755


def _integers() -> "array[int]":
    return array("q")


@dataclass
class Listing:
    """Members in archive order, by column."""

    names: list[str] = field(default_factory=list)
    offsets: "array[int]" = field(default_factory=_integers)
    sizes: "array[int]" = field(default_factory=_integers)
    modes: "array[int]" = field(default_factory=_integers)
    mtimes: "array[int]" = field(default_factory=_integers)
    headers: "array[int]" = field(default_factory=_integers)
    link_targets: dict[int, str] = field(default_factory=dict)  # of symbolic and hard links
    oddities: Counter[str] = field(default_factory=Counter)

    def add(
        self, name: str, offset: int, size: int, mode: int, mtime: int, header: int = 0
    ) -> None:
        self.names.append(name)
        self.offsets.append(offset)
        self.sizes.append(size)
        self.modes.append(mode)
        self.mtimes.append(mtime)
        self.headers.append(header)

    def extend(self, names: list[str], numbers: Integers) -> None:
        """`numbers` has a row for each of the other arguments of `add`."""
        self.names += names
        columns = self.offsets, self.sizes, self.modes, self.mtimes, self.headers
        for column, values in zip(columns, numbers, strict=True):
            column.frombytes(values.tobytes())

    def check_depth(self, stream: ScanStream) -> None:
        if max(map(len, self.names), default=0) <= 2 * MAX_PATH_DEPTH:
            return
        for name in self.names:
            if name.count("/") >= MAX_PATH_DEPTH and normalise(name).count("/") >= MAX_PATH_DEPTH:
                cause = (
                    f"the path {name[:60]}... is deeper than the limit of {MAX_PATH_DEPTH} names"
                )
                raise ShardError(cause, shard=stream.name)


class Unpacked:
    """Completes a listing in place: adds implied directories and points links at their bytes."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        written = "\0".join([*listing.names, ""])
        joined = written.removeprefix("./").replace("\0./", "\0") if "/" in written else written
        self.paths = list(listing.names) if joined == written else joined.split("\0")[:-1]
        self.table = PathTable(joined)
        self.untidy = self.table.untidy()  # the only members whose names need a closer look
        tidied = {member: normalise(listing.names[member]) for member in self.untidy}
        for member, path in tidied.items():
            self.paths[member] = path
        self.table.put(tidied)
        self.links: dict[int, Link] = {}
        self.hidden: set[int] = set()  # members that the mount does not show
        self.visible = dict(zip(self.paths, range(len(self.paths)), strict=True))
        if listing.link_targets:
            self._resolve_hard_links()
        self._add_directories()
        if len(self.visible) != len(self.paths):
            self.hidden = set(range(len(self.paths))).difference(self.visible.values())
        self.top = self.visible.pop("", None)  # the member `./`
        if self.top is not None:
            self.hidden.add(self.top)
        self._resolve_symbolic_links()

    def _resolve_hard_links(self) -> None:
        listing = self.listing
        earlier: dict[str, int] = {}
        for member, path in enumerate(self.paths):
            if member in listing.link_targets and stat.S_ISREG(listing.modes[member]):
                target = earlier.get(normalise(listing.link_targets.pop(member)))
                if target is None or stat.S_ISDIR(listing.modes[target]):
                    listing.modes[member] = 0
                    listing.oddities["hard links to a missing member, left out"] += 1
                    continue
                listing.modes[member] = listing.modes[target]
                listing.mtimes[member] = listing.mtimes[target]
                if target in listing.link_targets:
                    listing.link_targets[member] = listing.link_targets[target]
                else:
                    self._share_bytes(member, target, text="")
            earlier[path] = member
        self.visible = earlier

    def _add_directories(self) -> None:
        if not self.table.has_folders:
            return
        listing, listed, checked = self.listing, len(self.paths), {""}
        folders, members = self.table.folders(), np.arange(listed)
        if len(self.visible) != listed:
            members = np.fromiter(self.visible.values(), np.int64)
        last_of_runs = members[np.diff(folders.numbers[members], append=-1) != 0]
        children = dict(zip(folders.at(last_of_runs), last_of_runs.tolist(), strict=True))
        for folder, child in children.items():
            while folder not in checked:
                checked.add(folder)
                member = self.visible.get(folder)
                # A directory with something in it outlives a file of the same name.
                if member is None or not stat.S_ISDIR(listing.modes[member]):
                    self.visible[folder] = len(self.paths)
                    self.paths.append(folder)
                    listing.add(folder, 0, 0, _DIRECTORY, listing.mtimes[child])
                folder = folder_of(folder)
        self.table.put(dict(enumerate(self.paths[listed:], listed)))

    def _resolve_symbolic_links(self) -> None:
        for member, text in self.listing.link_targets.items():
            target = self._follow(folder_of(self.paths[member]), text)
            if target is None:
                self.links[member] = Link(text, "")
            else:
                self._share_bytes(member, target, text)

    def _follow(self, folder: str, text: str) -> int | None:
        """The regular file that a link's text leads to, without ever leaving the archive."""
        pending = [text]
        member, hops = None, 0
        while pending:
            step = pending.pop()
            if step.startswith("/") or hops > _MOST_LINK_HOPS:
                return None
            if "/" in step:
                pending += reversed(step.split("/"))
            elif step == "..":
                if not folder:
                    return None
                member, folder = None, folder_of(folder)
            elif step not in ("", "."):
                path = f"{folder}/{step}" if folder else step
                member = self.visible.get(path)
                if member is None:
                    return None
                if member in self.listing.link_targets:
                    pending.append(self.listing.link_targets[member])
                    hops += 1
                else:
                    folder = path
        return member if member is not None and stat.S_ISREG(self.listing.modes[member]) else None

    def _share_bytes(self, member: int, target: int, text: str) -> None:
        listing = self.listing
        for column in (listing.offsets, listing.sizes, listing.headers):
            column[member] = column[target]
        owner = self.links[target].member if target in self.links else self.paths[target]
        self.links[member] = Link(text, owner)
