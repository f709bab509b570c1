"""The FUSE server, which answers the kernel's messages itself.

libfuse's interface has one inode for each path. Under `--watch`, an open file and its successor
would then share the kernel's pages and size, and each would be given the other's bytes.
"""

import errno
import threading
import time
from collections.abc import Callable
from itertools import count, islice
from struct import Struct

from tdfs.mounting import protocol
from tdfs.mounting.files import FOREVER, Files, as_file, errno_of, joined, link_text, read_exactly
from tdfs.mounting.nodes import File, Node, PathError, path_error
from tdfs.mounting.protocol import NUMBER, REQUEST, ROOT, SPAN, Operation, Replies

_THREADS = 16
_NOTHING = Node(0, 0, 0)
_INODE = Struct("=QqIQq")  # lookups, then the node's version, mode, size and time; its path follows


class _Inodes:
    """The kernel caches pages and sizes by inode, so each version of a path has its own number.

    Each is kept until the kernel forgets it, as bytes: there may be millions, and they must hold
    on to no build.
    """

    def __init__(self, top: Node) -> None:
        self._lock = threading.Lock()
        self._known = {ROOT: _INODE.pack(1, top.version(), top.mode, 0, top.mtime) + b"/"}

    def path(self, inode: int) -> bytes:
        return self._known[inode][_INODE.size :]

    def version(self, inode: int) -> int:
        return int(_INODE.unpack_from(self._known[inode])[1])

    def as_it_was(self, inode: int) -> Node:
        return Node(*_INODE.unpack_from(self._known[inode])[2:])

    def look_up(self, path: bytes, node: Node) -> int:
        version, lookups = node.version(), 1
        inode = hash((path, version)) % (1 << 62) + ROOT + 1
        with self._lock:
            while known := self._known.get(inode):
                if (self.path(inode), self.version(inode)) == (path, version):
                    lookups += NUMBER.unpack_from(known)[0]
                    break
                inode += 1
            status = _INODE.pack(lookups, version, node.mode, node.size, node.mtime)
            self._known[inode] = status + path
        return inode

    def forget(self, inode: int, lookups: int) -> None:
        with self._lock:
            known = self._known[inode]
            if left := NUMBER.unpack_from(known)[0] - lookups:
                self._known[inode] = NUMBER.pack(left) + known[NUMBER.size :]
            elif inode != ROOT:
                del self._known[inode]


class _Shown:
    """The tree of one build, and how long the kernel may keep what it learns of that."""

    def __init__(self, files: Files, cache_seconds: float) -> None:
        self.files, self.replies = files, Replies(cache_seconds)


class _Listing:
    """An open directory, which the kernel takes a page at a time. It stays with one build."""

    def __init__(self, shown: _Shown, path: bytes, position: int) -> None:
        self.shown, self.position = shown, position
        self.entries = islice(shown.files.listing(path), position, None)
        self.next = next(self.entries, None)


class Server:
    """It has a method for each `Operation`, which takes the request's inode and body.

    The method returns the reply, or None where the kernel expects none.
    """

    def __init__(self, files: Files, cache_seconds: float = FOREVER) -> None:
        self._cache_seconds, self._shown = cache_seconds, _Shown(files, cache_seconds)
        self._inodes, self._handles = _Inodes(files[b"/"]), count(1)
        self._files: dict[int, File] = {}
        self._listings: dict[int, _Listing] = {}
        self._methods: dict[int, Callable[[int, bytes], bytes | None]] = {
            operation.value: getattr(self, f"_{operation.name.lower()}") for operation in Operation
        }

    def serve(self, device: int, on_ready: Callable[[], None]) -> None:
        """Returns once the mount has ended. `on_ready` may use the mount."""
        for _ in range(_THREADS - 1):
            threading.Thread(target=self._answer_all, args=(device,), daemon=True).start()
        on_ready()
        self._answer_all(device)

    def show(self, files: Files) -> None:
        """Only open files and listings keep the old build alive.

        It first lets the names that the kernel has cached expire, so that all change at once.
        """
        self._shown.replies = Replies(0)
        time.sleep(self._cache_seconds)
        self._shown = _Shown(files, self._cache_seconds)

    def _answer_all(self, device: int) -> None:
        for request in protocol.requests(device):
            operation, ticket, inode = REQUEST.unpack_from(request)
            reply: bytes | None = b""
            code = errno.ENOSYS
            if method := self._methods.get(operation):
                try:
                    reply, code = method(inode, request[REQUEST.size :]), 0
                except Exception as error:  # noqa: BLE001  (the daemon must live on)
                    code = errno_of(error, Operation(operation).name)
            try:
                if reply is not None:
                    protocol.send(device, ticket, reply, code)
            except OSError:  # its sender gave up, or the mount has ended
                pass

    def _init(self, inode: int, body: bytes) -> bytes:
        return protocol.greeting(body)

    def _statfs(self, inode: int, body: bytes) -> bytes:
        return protocol.usage(self._shown.files.size)

    # Names

    def _lookup(self, inode: int, body: bytes) -> bytes:
        shown, path = self._shown, joined(self._inodes.path(inode), body.rstrip(b"\0"))
        try:
            node = shown.files[path]
        except PathError:
            return shown.replies.entry(0, _NOTHING)
        return shown.replies.entry(self._inodes.look_up(path, node), node)

    def _forget(self, inode: int, body: bytes) -> None:
        self._inodes.forget(inode, *NUMBER.unpack_from(body))

    def _batch_forget(self, inode: int, body: bytes) -> None:
        for forgotten, lookups in protocol.forgotten(body):
            self._inodes.forget(forgotten, lookups)

    def _getattr(self, inode: int, body: bytes) -> bytes:
        shown = self._shown
        try:
            node = self._current(shown, inode)
        except PathError:
            node = self._inodes.as_it_was(inode)
        return shown.replies.attributes(inode, node)

    def _readlink(self, inode: int, body: bytes) -> bytes:
        return link_text(self._current(self._shown, inode))

    def _current(self, shown: _Shown, inode: int) -> Node:
        """Raises ESTALE if the path is gone from this build, or means something else in it.

        The kernel then looks the path up again, and the caller sees no error.
        """
        try:
            node = shown.files[self._inodes.path(inode)]
        except PathError:
            raise path_error(errno.ESTALE) from None
        if node.version() != self._inodes.version(inode):
            raise path_error(errno.ESTALE)
        return node

    # Files

    def _open(self, inode: int, body: bytes) -> bytes:
        file, handle = as_file(self._current(self._shown, inode)), next(self._handles)
        file.open()
        self._files[handle] = file
        return protocol.opened(handle, is_cached=file.is_cached)

    def _read(self, inode: int, body: bytes) -> bytes:
        handle, offset, size = SPAN.unpack_from(body)
        return read_exactly(self._files[handle], self._inodes.path(inode), offset, size)

    def _release(self, inode: int, body: bytes) -> bytes:
        del self._files[NUMBER.unpack_from(body)[0]]
        return b""

    # Directories

    def _opendir(self, inode: int, body: bytes) -> bytes:
        shown, handle = self._shown, next(self._handles)
        self._current(shown, inode)
        self._listings[handle] = _Listing(shown, self._inodes.path(inode), 0)
        return protocol.opened(handle)

    def _readdirplus(self, inode: int, body: bytes) -> bytes:
        (handle, offset, room), path = SPAN.unpack_from(body), self._inodes.path(inode)
        listing = self._listings[handle]
        if offset == 0 or offset != listing.position:  # once rewound, it is of the newest build
            shown = listing.shown if offset else self._shown
            listing = self._listings[handle] = _Listing(shown, path, offset)
        listing.position = -1  # after an error, it fits no offset
        page, prefix = [], joined(path, b"")
        while listing.next and (room := room - protocol.listed_size(listing.next[0])) >= 0:
            page.append(listing.next)
            listing.next = next(listing.entries, None)
        listing.position = offset + len(page)
        look_up, listed = self._inodes.look_up, listing.shown.replies.listed
        return b"".join(
            listed(name, 0 if after <= 2 else look_up(prefix + name, node), node, after)
            for after, (name, node) in enumerate(page, offset + 1)  # the first two are the dots
        )

    def _releasedir(self, inode: int, body: bytes) -> bytes:
        del self._listings[NUMBER.unpack_from(body)[0]]
        return b""
