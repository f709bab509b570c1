"""The directories of archives: of one shard, or of all shards laid over one another."""

import stat

from indexer.database.members import Member, find_member, members_in, merged_members_in
from indexer.formats.tensordict.meta import LEAF_SUFFIX
from indexer.layout import Encoding, Field
from indexer.names import to_bytes
from indexer.reading.shards import OpenShards
from tdfs.tree.files import ADDED_FILES, StoredFile
from tdfs.tree.nodes import DIRECTORY_MODE, Directory, Entries, File, Node, Symlink


class ArchiveDirectory(Directory):
    """`shard` is None for the overlay."""

    def __init__(
        self,
        shards: OpenShards,
        shard: int | None,
        *,
        has_added_files: bool,
        mtime: int,
        path: str = "",
        mode: int = DIRECTORY_MODE,
    ) -> None:
        super().__init__(mtime, mode)
        self._shards, self._shard, self._has_added_files = shards, shard, has_added_files
        self._path, self._prefix = path, f"{path}/" if path else ""

    def child(self, name: str) -> Node | None:
        if member := self._find(name):
            return self._node(member)
        stem, extension = name[:-4], name[-4:]
        if self._has_added_files and extension in ADDED_FILES:
            leaf = self._find(stem + LEAF_SUFFIX)
            if leaf and (tensor := _tensor(leaf)):
                return ADDED_FILES[extension](self._file(leaf), tensor.dtype, tensor.shape)
        return None

    def children(self) -> Entries:
        if self._shard is None:
            found = merged_members_in(self._shards.catalog, self._path)
        else:
            found = members_in(self._shards.catalog, self._shard, self._path)
        start = len(self._prefix)
        for member in found:
            name = member.path[start:]
            yield name, self._file(member) if stat.S_ISREG(member.mode) else self._node(member)
            if name.endswith(LEAF_SUFFIX) and self._has_added_files and (tensor := _tensor(member)):
                for extension, kind in ADDED_FILES.items():
                    added = name.removesuffix(LEAF_SUFFIX) + extension
                    if not self._find(added):
                        yield added, kind(self._file(member), tensor.dtype, tensor.shape)

    def _find(self, name: str) -> Member | None:
        return find_member(self._shards.catalog, self._shard, self._prefix + name)

    def _node(self, member: Member) -> Node:
        if stat.S_ISREG(member.mode):
            return self._file(member)
        mtime = self._shards[member.shard].row.base_mtime + member.mtime
        if stat.S_ISDIR(member.mode):
            return ArchiveDirectory(
                self._shards,
                self._shard,
                has_added_files=self._has_added_files,
                mtime=mtime,
                path=member.path,
                mode=member.mode,
            )
        if stat.S_ISLNK(member.mode):
            top = ArchiveDirectory(
                self._shards, member.shard, has_added_files=self._has_added_files, mtime=mtime
            )
            return Symlink(
                member.link_text, len(to_bytes(member.link_text)), mtime, member.path, top
            )
        return Node(member.mode, 0, mtime)

    def _file(self, member: Member) -> File:
        shard = self._shards[member.shard]
        mtime = shard.row.base_mtime + member.mtime
        return StoredFile(shard, member.row, member.offset, member.size, mtime, member.mode)


def _tensor(member: Member) -> Field | None:
    return member.field if member.field and member.field.encoding is Encoding.TENSOR else None
