"""A field's bytes, for code that needs only some of them."""

import io
from typing import Any, Protocol, TypeGuard


class Content(Protocol):
    """The bytes of a file."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes:
        """A range that lies within the file."""


class InMemory:
    """Content that has all been read."""

    def __init__(self, raw: bytes) -> None:
        self._raw, self.size = raw, len(raw)

    def read(self, offset: int, size: int) -> bytes:
        return self._raw[offset : offset + size]


class Excerpt:
    """A part of other content."""

    def __init__(self, whole: Content, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def read(self, offset: int, size: int) -> bytes:
        return self._whole.read(self._start + offset, size)

    @property
    def version(self) -> str | None:
        """The same only for the same bytes, if the whole can tell."""
        version_at = getattr(self._whole, "version_at", None)
        return version_at(self._start) if version_at else None


class Whole:
    """A file that is open, as content. Its `version` is the same only for the same bytes."""

    def __init__(self, file: Any) -> None:
        self.read, self.size, self.version = file.read, file.size, f"{file.name!r} {file.stamp}"


def is_content(value: Any) -> TypeGuard[Content]:
    return hasattr(value, "read")


def read_all(value: Any) -> Any:
    """The bytes of `Content`. Any other value has been read already."""
    return value.read(0, value.size) if is_content(value) else value


def peek(content: Content, offset: int, size: int) -> bytes:
    """As much of the range as there is."""
    size = min(size, content.size - offset)
    return content.read(offset, size) if size > 0 else b""


class ContentFile(io.RawIOBase):
    """Content as a file for a library. A failed read is raised when the `with` block ends.

    Libraries hide such an error, or take it for damage, when it is the shard that has failed.
    """

    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0
        self._failure: Exception | None = None

    def __exit__(self, *_: object) -> None:
        if self._failure:
            raise self._failure from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._content.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            raw = b"" if self._failure else peek(self._content, self._position, len(buffer))
        except Exception as error:  # noqa: BLE001  (it is raised on exit)
            self._failure, raw = error, b""
        buffer[: len(raw)] = raw
        self._position += len(raw)
        return len(raw)
