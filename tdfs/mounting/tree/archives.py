"""The directories of archives: of one shard, or of all shards laid over one another."""

import stat

from indexer import (
    ADDED_FILES,
    LEAF_SUFFIX,
    Field,
    Kind,
    Member,
    OpenShards,
    find_member,
    find_merged_member,
    members_in,
    merged_members_in,
    to_bytes,
)
from tdfs.mounting.tree.nodes import (
    DIRECTORY_MODE,
    DerivedFile,
    Directory,
    Entries,
    File,
    Node,
    StoredFile,
    Symlink,
)
from tdfs.mounting.tree.selection import Selection


class ArchiveDirectory(Directory):
    """A folder inside an archive. `shard` is None for the overlay of all of them."""

    def __init__(
        self,
        shards: OpenShards,
        shard: int | None,
        selection: Selection | None,
        *,
        has_added_files: bool,
        mtime: int,
        path: str = "",
        mode: int = DIRECTORY_MODE,
    ) -> None:
        super().__init__(mtime, mode)
        self._shards, self._shard, self._has_added_files = shards, shard, has_added_files
        self._path, self._prefix = path, f"{path}/" if path else ""
        self._selection = selection

    def child(self, name: str) -> Node | None:
        if member := self._find(name):
            return None if self._is_laid_over(member) else self._node(member)
        stem, extension = name[:-4], name[-4:]
        if self._has_added_files and extension in ADDED_FILES:
            leaf = self._find(stem + LEAF_SUFFIX)
            if leaf and (tensor := _tensor(leaf)):
                return self._added_file(leaf, tensor, extension)
        return None

    def children(self) -> Entries:
        shows = self._shows if self._selection else None
        if self._shard is None:
            found = merged_members_in(self._shards.catalog, self._path, shows)
        else:
            found = filter(shows, members_in(self._shards.catalog, self._shard, self._path))
        start = len(self._prefix)
        for member in found:
            name = member.path[start:]
            if stat.S_ISREG(member.mode):
                yield name, self._file(member)
            elif not self._is_laid_over(member):
                yield name, self._node(member)
            if name.endswith(LEAF_SUFFIX) and self._has_added_files and (tensor := _tensor(member)):
                for extension in ADDED_FILES:
                    added = name.removesuffix(LEAF_SUFFIX) + extension
                    if not self._find(added):
                        yield added, self._added_file(member, tensor, extension)

    def _find(self, name: str) -> Member | None:
        catalog, path = self._shards.catalog, self._prefix + name
        if self._selection and self._shard is None:
            return find_merged_member(catalog, path, self._shows)
        member = find_member(catalog, self._shard, path)
        return member if member and self._shows(member) else None

    def _shows(self, member: Member) -> bool:
        if not self._selection or self._selection.has_member(member):
            return True
        outer = self._shards[member.shard].row.name
        return self._shard is not None and self._selection.leads_to_shard(f"{outer}/{member.path}")

    def _inner_shard(self, member: Member) -> int | None:
        """An archive that is a shard of its own is recorded as a folder that has bytes."""
        if not (stat.S_ISDIR(member.mode) and member.size):
            return None
        outer = self._shards[member.shard].row.name
        return self._shards.catalog.shard_named(f"{outer}/{member.path}")

    def _is_laid_over(self, member: Member) -> bool:
        """In the overlay, an inner shard's files are at the top like any other shard's."""
        return self._shard is None and self._inner_shard(member) is not None

    def _node(self, member: Member) -> Node:
        if stat.S_ISREG(member.mode):
            return self._file(member)
        shard = self._shards[member.shard]
        mtime = shard.row.base_mtime + member.mtime
        if (inner := self._inner_shard(member)) is not None:
            return ArchiveDirectory(
                self._shards,
                inner,
                self._selection,
                has_added_files=self._has_added_files,
                mtime=mtime,
            )
        if stat.S_ISDIR(member.mode):
            return ArchiveDirectory(
                self._shards,
                self._shard,
                self._selection,
                has_added_files=self._has_added_files,
                mtime=mtime,
                path=member.path,
                mode=member.mode,
            )
        if stat.S_ISLNK(member.mode) and self._selection and shard.format.has_keys:
            # What it leads to may belong to a sample that is left out.
            return StoredFile(shard, member.row, member.offset, member.size, mtime)
        if stat.S_ISLNK(member.mode):
            top = ArchiveDirectory(
                self._shards,
                member.shard,
                self._selection,
                has_added_files=self._has_added_files,
                mtime=mtime,
            )
            return Symlink(
                member.link_text, len(to_bytes(member.link_text)), mtime, member.path, top
            )
        return Node(member.mode, 0, mtime)

    def _file(self, member: Member) -> File:
        shard = self._shards[member.shard]
        mtime = shard.row.base_mtime + member.mtime
        return StoredFile(shard, member.row, member.offset, member.size, mtime, member.mode)

    def _added_file(self, leaf: Member, tensor: Field, extension: str) -> File:
        stored = self._file(leaf)
        return DerivedFile(stored, ADDED_FILES[extension](stored, tensor.dtype, tensor.shape))


def _tensor(member: Member) -> Field | None:
    return member.field if member.field and member.field.kind == Kind.TENSOR else None
