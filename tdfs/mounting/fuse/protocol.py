"""The kernel's FUSE messages, as `linux/fuse.h` lays them out. They are the same on every CPU."""

import errno
import os
import stat
from collections.abc import Iterator
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from tdfs.mounting.fuse.operations import BLOCK, LONGEST_NAME, blocks_in
from tdfs.mounting.tree.nodes import Node

ROOT = 1
DIRECT_IO, KEEP_CACHE = 1, 2

_VERSION = 7, 31
_ASYNC_READ, _READDIRPLUS, _PARALLEL_LOOKUPS, _MAX_PAGES = 1, 1 << 13, 1 << 18, 1 << 22
_LONGEST_REQUEST = 1 << 17  # the kernel wants room for a write, though it sends none
_UNKNOWN_INODE = 0xFFFFFFFF
_OWNER = os.getuid(), os.getgid()

_REQUEST = Struct("=4xIQQ16x")
_REPLY = Struct("=IiQ")
_INIT_IN = Struct("=8xII")
_INIT_OUT = Struct("=IIII4xI4xH34x")
_STATUS = Struct("=QQQqqq12xIIII12x")
_ENTRY = Struct("=Q8xQQII")
_ATTRIBUTES = Struct("=QI4x")
_NAME = Struct("=QQII")
_OPENED = Struct("=QI4x")
_READ = Struct("=QQI")
_NUMBER = Struct("=Q")
_FORGOTTEN = Struct("=QQ")
_STATFS = Struct("=Q32xIII28x")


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
    OPENDIR = 27
    RELEASEDIR = 29
    BATCH_FORGET = 42
    READDIRPLUS = 44


class Message(NamedTuple):
    """A request from the kernel, about one inode."""

    operation: int
    ticket: int
    inode: int
    body: bytes

    @property
    def number(self) -> int:
        """The handle to release, or how many lookups to forget."""
        return int(_NUMBER.unpack_from(self.body)[0])

    @property
    def span(self) -> tuple[int, ...]:
        """The handle, offset and size of a read."""
        return _READ.unpack_from(self.body)

    @property
    def forgotten(self) -> Iterator[tuple[int, ...]]:
        """Inodes, and how many lookups of each."""
        return _FORGOTTEN.iter_unpack(self.body[_NUMBER.size :])


def receive(device: int) -> Message | None:
    """None once the mount has ended."""
    while True:
        try:
            data = os.read(device, _LONGEST_REQUEST)
        except FileNotFoundError:  # its sender gave up
            continue
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED, errno.EBADF):
                return None
            raise
        operation, ticket, inode = _REQUEST.unpack_from(data)
        return Message(operation, ticket, inode, data[_REQUEST.size :])


def send(device: int, message: Message, reply: bytes, code: int = 0) -> None:
    os.writev(device, [_REPLY.pack(_REPLY.size + len(reply), -code, message.ticket), reply])


def greeting(message: Message, most_pages: int) -> bytes:
    """The kernel splits a read of more than `most_pages`."""
    readahead, offered = _INIT_IN.unpack_from(message.body)
    wanted = _ASYNC_READ | _READDIRPLUS | _PARALLEL_LOOKUPS | _MAX_PAGES
    return _INIT_OUT.pack(*_VERSION, readahead, offered & wanted, 4096, most_pages)


def entry(inode: int, node: Node, cache_seconds: float) -> bytes:
    seconds, nanoseconds = _split(cache_seconds)
    return _ENTRY.pack(inode, seconds, seconds, nanoseconds, nanoseconds) + _status(inode, node)


def attributes(inode: int, node: Node, cache_seconds: float) -> bytes:
    return _ATTRIBUTES.pack(*_split(cache_seconds)) + _status(inode, node)


def listed_size(name: bytes) -> int:
    return _ENTRY.size + _STATUS.size + _NAME.size + len(name) + -len(name) % 8


def listed(name: bytes, inode: int, node: Node, cache_seconds: float, next_offset: int) -> bytes:
    """One entry of a listing. The kernel does not look up one whose inode is 0."""
    kind = stat.S_IFMT(node.mode) >> 12
    header = _NAME.pack(inode or _UNKNOWN_INODE, next_offset, len(name), kind)
    return entry(inode, node, cache_seconds) + header + name + bytes(-len(name) % 8)


def opened(handle: int, flags: int = 0) -> bytes:
    return _OPENED.pack(handle, flags)


def usage(size: int) -> bytes:
    return _STATFS.pack(blocks_in(size), BLOCK, LONGEST_NAME, BLOCK)


def _status(inode: int, node: Node) -> bytes:
    times = node.mtime, node.mtime, node.mtime
    return _STATUS.pack(inode, node.size, blocks_in(node.size), *times, node.mode, 1, *_OWNER)


def _split(seconds: float) -> tuple[int, int]:
    return divmod(int(seconds * 10**9), 10**9)
