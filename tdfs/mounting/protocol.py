"""The kernel's FUSE messages, as `linux/fuse.h` lays them out. They are the same on every CPU."""

import errno
import os
import stat
from collections.abc import Iterator
from enum import IntEnum
from struct import Struct

from tdfs.mounting.files import BLOCK, LONGEST_NAME, blocks_in
from tdfs.mounting.nodes import Node

ROOT = 1
MOST_PAGES = 256  # in one read; the kernel splits a larger one

REQUEST = Struct("=4xIQQ16x")  # the operation, its ticket and its inode, before its body
SPAN = Struct("=QQI")  # the body of a read or a listing: a handle, an offset and a size
NUMBER = Struct("=Q")  # the handle to release, or how many lookups to forget

_VERSION = 7, 31
_ASYNC_READ, _READDIRPLUS, _PARALLEL_LOOKUPS, _MAX_PAGES = 1, 1 << 13, 1 << 18, 1 << 22
_DIRECT_IO, _KEEP_CACHE = 1, 2
_LONGEST_WRITE, _LONGEST_REQUEST = 4096, 16384  # the kernel wants room for one, but sends none
_UNKNOWN_INODE = 0xFFFFFFFF

_REPLY = Struct("=IiQ")
_INIT_IN = Struct("=8xII")
_INIT_OUT = Struct("=IIII4xI4xH34x")
_STATUS = Struct("=QQQqqq12xIIII12x")
_ATTRIBUTES = Struct("=QI4x")
_ENTRY = Struct(f"=Q8xQQII{_STATUS.format[1:]}")
_NAME = Struct("=QQII")
_OPENED = Struct("=QI4x")
_FORGOTTEN = Struct("=QQ")
_STATFS = Struct("=Q32xIII28x")
_LISTED = _ENTRY.size + _NAME.size


class Operation(IntEnum):
    """Those that a read-only file system answers."""

    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    READLINK = 5
    OPEN = 14
    READ = 15
    STATFS = 17
    RELEASE = 18
    INIT = 26
    OPENDIR = 27
    RELEASEDIR = 29
    BATCH_FORGET = 42
    READDIRPLUS = 44


class Replies:
    """Those that describe a node, which the kernel may then keep for some seconds."""

    def __init__(self, cache_seconds: float) -> None:
        self._seconds, self._nanoseconds = divmod(int(cache_seconds * 10**9), 10**9)
        self._owner = os.getuid(), os.getgid()

    def entry(self, inode: int, node: Node) -> bytes:
        """An inode of 0 says that there is no such name."""
        seconds, nanoseconds = self._seconds, self._nanoseconds
        size, mtime, (user, group) = node.size, node.mtime, self._owner
        links = 1  # for a directory, this tells `find` that the count is unknown
        return _ENTRY.pack(
            inode, seconds, seconds, nanoseconds, nanoseconds,
            inode, size, blocks_in(size), mtime, mtime, mtime, node.mode, links, user, group,
        )  # fmt: skip

    def attributes(self, inode: int, node: Node) -> bytes:
        status = self.entry(inode, node)[-_STATUS.size :]
        return _ATTRIBUTES.pack(self._seconds, self._nanoseconds) + status

    def listed(self, name: bytes, inode: int, node: Node, next_offset: int) -> bytes:
        """One entry of a listing. The kernel does not look up one whose inode is 0."""
        kind = stat.S_IFMT(node.mode) >> 12
        header = _NAME.pack(inode or _UNKNOWN_INODE, next_offset, len(name), kind)
        return self.entry(inode, node) + header + name + bytes(-len(name) % 8)


def requests(device: int) -> Iterator[bytes]:
    """Until the mount has ended."""
    while True:
        try:
            yield os.read(device, _LONGEST_REQUEST)
        except FileNotFoundError:  # its sender gave up
            continue
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                return
            raise


def send(device: int, ticket: int, reply: bytes, code: int = 0) -> None:
    os.writev(device, (_REPLY.pack(_REPLY.size + len(reply), -code, ticket), reply))


def greeting(body: bytes) -> bytes:
    readahead, offered = _INIT_IN.unpack_from(body)
    wanted = _ASYNC_READ | _READDIRPLUS | _PARALLEL_LOOKUPS | _MAX_PAGES
    return _INIT_OUT.pack(*_VERSION, readahead, offered & wanted, _LONGEST_WRITE, MOST_PAGES)


def forgotten(body: bytes) -> Iterator[tuple[int, ...]]:
    """Inodes, and how many lookups of each."""
    return _FORGOTTEN.iter_unpack(body[NUMBER.size :])


def listed_size(name: bytes) -> int:
    return _LISTED + len(name) + -len(name) % 8


def opened(handle: int, *, is_cached: bool = True) -> bytes:
    return _OPENED.pack(handle, _KEEP_CACHE if is_cached else _DIRECT_IO)


def usage(size: int) -> bytes:
    return _STATFS.pack(blocks_in(size), BLOCK, LONGEST_NAME, BLOCK)
