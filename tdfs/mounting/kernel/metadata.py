"""Writing all of the image but its files' bytes, in one walk of the tree and in bounded memory.

The image is two devices:

    main     header | inodes | directories | links, and files that are read one by one
    packed   small files, which the kernel reads ahead and keeps in its page cache

`packed` has no file that must be downloaded or decompressed. No page of it holds files of two
shards, so that a changed shard fails alone, and a file that fits in a page lies in one.

What is written is `main` as far as its files, then a table for each device that says where its
files' bytes come from, the texts that those tables refer to, and `Contents`.
"""

import marshal
import mmap
import os
import stat
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from struct import Struct
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from indexer import SortedEntries
from indexer.errors import MountError, reason
from indexer.names import to_bytes, to_text
from tdfs.mounting.files import blocks_in
from tdfs.mounting.kernel import erofs
from tdfs.mounting.kernel.erofs import BLOCK
from tdfs.mounting.nodes import Directory, File, Place, Symlink, as_directory, child_of
from tdfs.mounting.tree import Tree

VERSION = 2  # raise it with any change to what is written
PAGE = mmap.PAGESIZE

# A row of a table: the file's first block, its `Place` and its size. Instead of a `Place` there
# may be `BY_PATH` or `LINK`, with the length and offset of the file's path or the link's text.
TABLE_ROW = Struct("=Iiqqq")
BY_PATH, LINK = -1, -2
ROWS_IN_GROUP = 256
CONTENTS = Struct("=8Q")

_BLOCKS_IN_PAGE = PAGE // BLOCK
_CHUNK = 1 << 20
_ENTRIES_BETWEEN_SIGNS_OF_LIFE = 1 << 14
_TIME_MASK = (1 << 64) - 1
_WITHOUT_KERNEL = "Mount without --kernel."
# What an inode's block is counted from, until the sizes of all the parts are known.
_NOWHERE, _LISTINGS, _MAIN, _PACKED = range(4)

# Name, mode, size, time, and a file's place or a link's text. `marshal` takes only plain tuples.
_Entry: TypeAlias = tuple[bytes, int, int, int, Place | bytes | None]


class Plan(NamedTuple):
    """What shapes an image, besides its tree."""

    owner: tuple[int, int]
    is_private: bool
    largest_packed: int


class Table(NamedTuple):
    """Where a device's table is. After its rows comes the first block of each group of them."""

    offset: int
    rows: int
    blocks: int  # that its files take


class Contents(NamedTuple):
    """Where each part of the metadata is."""

    files_offset: int  # in `main`, which up to there is the metadata itself
    texts_offset: int
    main: Table
    packed: Table

    def pack(self) -> bytes:
        return CONTENTS.pack(self.files_offset, self.texts_offset, *self.main, *self.packed)

    @classmethod
    def unpack(cls, raw: bytes) -> "Contents":
        files_offset, texts_offset, *tables = CONTENTS.unpack(raw)
        return cls(files_offset, texts_offset, Table(*tables[:3]), Table(*tables[3:]))


def write_metadata(tree: Tree, plan: Plan) -> Iterator[bytes]:
    """Always the same for one tree. Empty chunks come during the walk, to show that it goes on."""
    try:
        with ExitStack() as files:
            draft = _Draft(tree, plan, lambda: files.enter_context(tempfile.TemporaryFile()))
            yield from draft.walk()
            yield from draft.chunks()
    except OSError as error:
        cause = f"cannot write the image in the temporary folder (TMPDIR): {reason(error)}"
        raise MountError(cause) from None


class _Allocator:
    """Gives a device's files their blocks, one after another, and notes each in its table."""

    def __init__(self, table: IO[bytes]) -> None:
        self._table, self._group_starts = table, array("I")
        self._last_shard = BY_PATH
        self.rows = self.blocks = 0

    def add(self, place: Place, size: int) -> int:
        first = self.blocks
        if not self.rows % ROWS_IN_GROUP:
            self._group_starts.append(first)
        self._table.write(TABLE_ROW.pack(first, *place, size))
        self.rows, self.blocks = self.rows + 1, first + blocks_in(size)
        return first

    def add_by_pages(self, place: Place, size: int) -> int:
        room = -self.blocks % _BLOCKS_IN_PAGE
        if size > room * BLOCK or place[0] != self._last_shard:
            self.blocks += room
        self._last_shard = place[0]
        return self.add(place, size)

    def finish(self, offset: int) -> tuple[Table, int]:
        """The table, if it is put at `offset`, and where it then ends."""
        self._table.write(self._group_starts)
        return Table(offset, self.rows, self.blocks), offset + self._table.tell()

    def chunks(self) -> Iterator[bytes]:
        return _chunks_of(self._table)


class _Draft:
    """The parts of the metadata, each growing in a temporary file."""

    def __init__(self, tree: Tree, plan: Plan, new_file: Callable[[], IO[bytes]]) -> None:
        self._tree, self._plan = tree, plan
        self._inodes, self._listings, self._texts = new_file(), new_file(), new_file()
        self._level, self._next_level = new_file(), new_file()
        self._main, self._packed = _Allocator(new_file()), _Allocator(new_file())
        self._count, self._is_cheap = 0, tree.snapshot.members.is_cheap
        self._find_parent = lru_cache(1)(tree.find)  # folders come with their siblings

    def walk(self) -> Iterator[bytes]:
        """A level at a time, so that the folders that are still to come can wait on disk."""
        top = self._tree.top
        mode = top.mode & ~(stat.S_IRWXG | stat.S_IRWXO) if self._plan.is_private else top.mode
        self._add(b"", (b"", mode, 0, top.mtime, None), erofs.TOP_INODE)
        while end := self._next_level.tell():
            self._level, self._next_level = self._next_level, self._level
            self._level.seek(0)
            self._next_level.seek(0)
            self._inodes.flush()  # this level's are about to be completed in place
            while self._level.tell() < end:
                yield from self._list(*marshal.load(self._level))

    def chunks(self) -> Iterator[bytes]:
        inodes_end = erofs.HEADER_SIZE + self._inodes.tell()
        listings_block = blocks_in(inodes_end)
        listings_end = listings_block * BLOCK + self._listings.tell()
        files_offset = listings_end + -listings_end % PAGE
        main_blocks = files_offset // BLOCK + self._main.blocks
        if main_blocks + self._packed.blocks > erofs.MOST_BLOCKS:
            raise _too_large("the list of files")
        bases = np.array([0, listings_block, files_offset // BLOCK, main_blocks], np.uint32)

        yield erofs.header(self._count, main_blocks, self._packed.blocks)
        for chunk in map(bytearray, _chunks_of(self._inodes)):
            inodes = np.frombuffer(chunk, erofs.INODE_ADDRESS)
            inodes["block"] += bases[inodes["reserved"]]
            inodes["reserved"] = 0
            yield bytes(chunk)
        yield bytes(-inodes_end % BLOCK)
        yield from _chunks_of(self._listings)
        yield bytes(files_offset - listings_end)
        main, end = self._main.finish(files_offset)
        packed, end = self._packed.finish(end)
        yield from self._main.chunks()
        yield from self._packed.chunks()
        yield from _chunks_of(self._texts)
        yield Contents(files_offset, end, main, packed).pack()

    def _list(self, path: bytes, inode: int, parent: int) -> Iterator[bytes]:
        """Files get their blocks in the order of their names, which is the order of a listing."""
        above, _, name = to_text(path).rpartition("/")
        directory = child_of(self._find_parent(above), name) if path else self._tree.top
        start, writer = self._listings.tell(), erofs.DirectoryWriter(self._listings)
        dots = {b".": inode, b"..": parent}
        for entry in SortedEntries(self._entries(as_directory(directory), path)):
            if number := dots.get(entry[0]):
                writer.add(entry[0], number, entry[1])
                continue
            writer.add(entry[0], self._add(path, entry, inode), entry[1])
            if not self._count % _ENTRIES_BETWEEN_SIGNS_OF_LIFE:
                yield b""
        writer.end_block()
        content = erofs.CONTENT.pack(self._listings.tell() - start, start // BLOCK)
        offset = inode * erofs.INODE_SLOT - erofs.HEADER_SIZE + erofs.CONTENT_OFFSET
        os.pwrite(self._inodes.fileno(), content, offset)

    def _entries(self, directory: Directory, path: bytes) -> Iterator[_Entry]:
        for dots in b".", b"..":
            yield dots, stat.S_IFDIR, 0, 0, None
        for text, node in directory.children():
            name = to_bytes(text)
            if len(name) > erofs.LONGEST_NAME:
                raise _too_long(path + b"/" + name, "name", len(name), erofs.LONGEST_NAME)
            source: Place | bytes | None = None
            if isinstance(node, File):
                source = node.place
            elif isinstance(node, Symlink):
                source = to_bytes(node.text)
            yield name, node.mode, node.size, node.mtime, source

    def _add(self, folder: bytes, entry: _Entry, parent: int) -> int:
        """Writes the inode, and returns its number."""
        name, mode, size, mtime, source = entry
        inode = erofs.TOP_INODE + self._count * erofs.INODE.size // erofs.INODE_SLOT
        if stat.S_ISDIR(mode):
            marshal.dump((folder + b"/" + name if name else b"", inode, parent), self._next_level)
            part, block = _LISTINGS, 0
        elif not size:
            part, block = _NOWHERE, 0
        elif isinstance(source, bytes):
            part, block = _MAIN, self._add_link(folder + b"/" + name, source)
        elif source and size <= self._plan.largest_packed and self._is_cheap(source):
            part, block = _PACKED, self._packed.add_by_pages(source, size)
        else:
            place = source or self._keep(BY_PATH, folder + b"/" + name)
            part, block = _MAIN, self._main.add(place, size)
        if self._main.blocks + self._packed.blocks > erofs.MOST_BLOCKS - _BLOCKS_IN_PAGE:
            raise _too_large(to_text(folder + b"/" + name)[1:])
        self._inodes.write(
            erofs.INODE.pack(
                erofs.EXTENDED, mode, size, block, *self._plan.owner, mtime & _TIME_MASK, 1, part
            )
        )
        self._count += 1
        return inode

    def _add_link(self, path: bytes, text: bytes) -> int:
        if len(text) > erofs.LONGEST_LINK:
            raise _too_long(path, "link's target", len(text), erofs.LONGEST_LINK)
        return self._main.add(self._keep(LINK, text), len(text))

    def _keep(self, kind: int, text: bytes) -> Place:
        offset = self._texts.tell()
        self._texts.write(text)
        return kind, len(text), offset


def _chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, _CHUNK), b"")


def _too_long(path: bytes, what: str, length: int, limit: int) -> MountError:
    cause = f"the {what} has {length:,} bytes, and EROFS's limit is {limit:,}"
    return MountError(f"{to_text(path[1:])}: {cause}", remedy=_WITHOUT_KERNEL)


def _too_large(what: str) -> MountError:
    cause = f"{what} takes the image past EROFS's size limit of 2 TiB"
    return MountError(cause, remedy="Mount a part with --where, or mount without --kernel.")
