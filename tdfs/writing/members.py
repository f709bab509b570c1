"""A sample as the files of a tar, named so that they are read back as that sample."""

import gzip
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from indexer import limits
from indexer.codecs import extensions
from indexer.names import METADATA_FOLDER, split_path, to_bytes, without_dot_slash
from tdfs.writing import images
from tdfs.writing.encoders import ENCODERS, extension_for
from tdfs.writing.errors import blaming
from tdfs.writing.target import Settings
from tdfs.writing.values import (
    BYTES,
    Encoded,
    NestedTensor,
    Node,
    Opaque,
    Sample,
    Settled,
    Stack,
    Tensor,
    check_depth,
    settle,
)

# Extensions that are as likely to be meant as plain words.
_WORDS = ("id", "index", "text", "transcript", "image", "img", "msg")
_TEXT_THAT_IS_READ_AS_BYTES = ("html", "htm")
_GZIP_MAGIC = b"\x1f\x8b\x08"


class Members(NamedTuple):
    key: str
    files: dict[str, bytes]  # by what follows the key and its dot


def members_of(sample: Sample, settings: Settings) -> Members:
    key = f"{sample.number:09}" if sample.key is None else without_dot_slash(sample.key)
    with blaming(()):
        _check_key(key, settings)
    files: dict[str, bytes] = {}
    taken = set()
    for name, data in _Encoder(settings, sample.is_copy).files((), sample.content):
        with blaming((name,)):
            _check_file(key, name, len(data), settings)
            if name.lower() in taken:
                raise ValueError("two fields would have this name")
        taken.add(name.lower())
        files[name] = data
    return Members(key, dict(sorted(files.items())))


class _Encoder:
    def __init__(self, settings: Settings, is_copy: bool) -> None:
        self._settings, self._is_copy = settings, is_copy

    def files(self, path: tuple[str, ...], value: Any) -> Iterator[tuple[str, bytes]]:
        name = ".".join(path)
        if isinstance(value, Encoded):
            is_named = f".{name}".endswith(f".{value.extension}")
            yield name if is_named else f"{name}.{value.extension}", value.data
            return
        with blaming(path):
            check_depth(path)
            _check_field(path)
            # The last step of a nested key is a name, unless it has an extension of its own.
            has_extension = len(path) == 1 or (len(path) > 1 and "." in path[-1])
            data = self._by_extension(name.lower(), value) if has_extension else None
            if data is not None:
                self._warn_of_changes(name, value)
                yield name, data
            elif isinstance(settled := settle(value), Tensor | Opaque):
                extension, data = _by_type(settled)
                self._warn_of_changes(extension, value)
                yield f"{name}.{extension}", data
            else:
                for key, child in self._children(settled).items():
                    yield from self.files((*path, key), child)

    def _warn_of_changes(self, name: str, value: Any) -> None:
        extension = name.removesuffix(".gz").rpartition(".")[2]
        text = value.value if isinstance(value, Opaque) else value
        is_text = extension in extensions.TEXT and isinstance(text, str)
        if is_text and ("\r\n" in text or text.startswith("\ufeff")):
            self._settings.warn(
                "some text has \\r\\n or a byte order mark. It is stored as it is, but the Dataset "
                "decodes it with \\n and no mark; a .json field would keep them"
            )
        if extension in images.LOSSY and isinstance(value, Tensor):
            self._settings.warn(
                "a TensorDict's pixels are compressed as JPEG, which changes them a little. To "
                "copy JPEG files, read them with decode=False"
            )

    def _children(self, value: Settled) -> dict[str, Any]:
        if not isinstance(value, Node):
            kinds = {Stack: "a lazy stack", NestedTensor: "a nested tensor"}
            raise TypeError(f"a tar cannot hold {kinds[type(value)]}; write a .tdz")
        if not value.children:
            raise ValueError("it has no fields, so a tar would have no trace of it")
        if value.batch:
            self._settings.warn(
                "a tar keeps no batch sizes or dimension names: each TensorDict is one sample, "
                "and is read back with the batch size []"
            )
        return value.children

    def _by_extension(self, name: str, value: Any) -> bytes | None:
        """None if the name does not settle how to encode this value."""
        stem = name.removesuffix(".gz")
        plain = value.value if isinstance(value, Opaque) else value
        if isinstance(plain, BYTES):
            if self._is_copy:
                return None
            data: bytes | None = bytes(plain)
            if data and data.startswith(_GZIP_MAGIC):
                return data
        else:
            data = self._encode(stem, value)
        return data if data is None or stem == name else gzip.compress(data, mtime=0)

    def _encode(self, name: str, value: Any) -> bytes | None:
        extension = name.rpartition(".")[2]
        if extension not in ENCODERS:
            is_file_name = "." in name or extension in _TEXT_THAT_IS_READ_AS_BYTES
            return value.encode() if isinstance(value, str) and is_file_name else None
        if self._is_copy and extension in images.LOSSY:
            return None
        try:
            return ENCODERS[extension](value)
        except TypeError as error:
            if isinstance(value, Settled) or extension in _WORDS:
                return None
            raise TypeError(f"cannot be written as .{extension}: {error}") from None


def _by_type(value: Tensor | Opaque) -> tuple[str, bytes]:
    if isinstance(value, Opaque) and isinstance(value.value, BYTES):
        return "bin", bytes(value.value)
    extension = extension_for(value)
    try:
        return extension, ENCODERS[extension](value)
    except TypeError as error:
        raise TypeError(
            f"{error}. Pass bytes, or end the field's name in .pkl to have it pickled."
        ) from None


def _check_key(key: str, settings: Settings) -> None:
    name = key.rpartition("/")[2]
    if not name or name.startswith(".") or "\0" in key or ".." in key.split("/"):
        raise ValueError("the key is not a path that a sample's files can have")
    if "." in name and settings.split == "first":
        raise ValueError(
            "readers end a key at the first dot of its last part; replace the dot, as with _"
        )
    if METADATA_FOLDER.match(key):
        raise ValueError("readers pass over the folders __MACOSX/ and __NAME__/")


def _check_field(path: tuple[str, ...]) -> None:
    if path and not path[-1]:
        raise ValueError("its name is empty")
    if path and path[-1] != path[-1].lower():
        raise ValueError(f"a tar's fields are read in lower case; name it {path[-1].lower()!r}")
    if len(path) == 1 and re.fullmatch("__.*__", path[0]):
        raise ValueError("names between double underscores belong to the readers")


def _check_file(key: str, name: str, size: int, settings: Settings) -> None:
    path = f"{key}.{name}"
    if "\0" in name or split_path(path, settings.split) != (key, f".{name}"):
        raise ValueError(f"{path!r} would be read as another key's file")
    if len(to_bytes(path)) > limits.PATH_BYTES:
        raise ValueError(f"its path is over the limit of {limits.PATH_BYTES} bytes")
    if size > limits.FIELD_BYTES:
        raise ValueError(f"it is over the limit of {limits.FIELD_BYTES} bytes")
