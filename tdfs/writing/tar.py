"""Writing a `.tar` or a `.tar.zst`, with a file for each field."""

import gzip
import re
import tarfile
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, BinaryIO, NamedTuple

from indexer.limits import MAX_FIELD_BYTES, MAX_PATH_BYTES, MAX_PATH_DEPTH
from indexer.names import (
    METADATA_FOLDER,
    NEW_EPISODE,
    normalise,
    split_path,
    to_bytes,
    without_dot_slash,
)
from indexer.schema import Field, Kind
from tdfs.writing.base import (
    BYTES,
    ClashError,
    FieldPath,
    FieldValues,
    FormatWriter,
    Sample,
    Settings,
    leaves,
    refusing,
)
from tdfs.writing.encoders import (
    ENCODERS,
    IMAGE_FORMATS,
    changes_text,
    encode_exactly,
    extension_for,
)
from tdfs.writing.output import Output, ZstdOutput

_END = bytes(2 * tarfile.BLOCKSIZE)
_MTIME = 315_532_800  # 1980, as in a zip. A fixed time makes equal samples give equal shards.
# Extensions that are as likely to be meant as plain words.
_WORDS = ("id", "index", "text", "transcript", "image", "img", "msg")
_TEXT_THAT_IS_READ_AS_BYTES = ("html", "htm")
_GZIP_MAGIC = b"\x1f\x8b\x08"


class TarSample(NamedTuple):
    """A sample as the blocks of a tar."""

    key: str
    blocks: dict[str, tuple[bytes, bytes, bytes]]  # header, data and padding, by field
    size: int


class TarWriter(FormatWriter[TarSample]):
    def __init__(self, file: BinaryIO, settings: Settings) -> None:
        self._settings = settings
        self._output = (ZstdOutput if settings.is_compressed else Output)(file)
        self._fields_by_key: dict[str, frozenset[str]] = {}
        self._last_key: str | None = None

    @staticmethod
    def as_file(path: FieldPath, value: Any, settings: Settings) -> bytes | None:
        extension = _extension(path)
        if extension is None:
            return None
        if isinstance(value, BYTES):
            return _as_named(path, bytes(value), may_be_gzip=True)
        if extension not in ENCODERS:
            is_file_name = "." in _stem(path) or extension in _TEXT_THAT_IS_READ_AS_BYTES
            is_text = is_file_name and isinstance(value, str)
            return _as_named(path, value.encode()) if is_text else None
        try:
            data = ENCODERS[extension](value)
        except TypeError as error:
            if extension in _WORDS:
                return None
            raise TypeError(f"cannot be written as .{extension}: {error}") from None
        _warn_of_text(extension, value, settings)
        return _as_named(path, data)

    @staticmethod
    def encode(sample: Sample, settings: Settings) -> TarSample:
        key, files = _key_and_files(sample, settings)
        blocks = {name.lower(): _blocks(f"{key}.{name}", data) for name, data in files.items()}
        return TarSample(key, blocks, sum(sum(map(len, parts)) for parts in blocks.values()))

    def fits(self, sample: TarSample, max_bytes: int) -> bool:
        return self._output.has_room(sample.size + len(_END), max_bytes)

    def add(self, sample: TarSample) -> None:
        earlier = self._fields_by_key.get(sample.key)
        for field in self._field_order(sample, self._last_key, earlier):
            for block in sample.blocks[field]:
                self._output.write(block)
        self._fields_by_key[sample.key] = _shared_set(*sample.blocks)
        self._last_key = sample.key

    def check(self, batch: Sequence[TarSample]) -> None:
        last_key, fields_by_key = self._last_key, ChainMap({}, self._fields_by_key)
        for row, sample in enumerate(batch):
            try:
                self._field_order(sample, last_key, fields_by_key.get(sample.key))
            except ClashError as error:
                error.row = row
                raise
            last_key, fields_by_key[sample.key] = sample.key, _shared_set(*sample.blocks)

    def mark(self) -> Callable[[], object]:
        return self._output.mark()

    def finish(self, is_new_episode: bool) -> None:
        if is_new_episode:
            mark = tarfile.TarInfo(NEW_EPISODE)
            mark.type, mark.mode, mark.mtime = tarfile.DIRTYPE, 0o755, _MTIME
            self._output.write(mark.tobuf())
        self._output.write(_END)
        self._output.finish()

    def _field_order(
        self, sample: TarSample, last_key: str | None, earlier: frozenset[str] | None
    ) -> list[str]:
        """Readers take a repeated key for a new sample only if it starts with a repeated field.

        `earlier` are the fields of the shard's latest sample with the same key.
        """
        if last_key and _dot_folder(sample.key) != _dot_folder(last_key):
            raise ClashError(
                "readers pass over a dot folder unless the whole shard is in it, so it cannot "
                f"share a shard with {last_key!r}. Rename the folder."
            )
        if earlier is None:
            return list(sample.blocks)
        if sample.key == last_key or earlier.isdisjoint(sample.blocks):
            raise ClashError(
                "an earlier sample of the shard has this key, and readers would take the two for "
                "one. Give it another key."
            )
        self._settings.warn(
            "keys repeat within a shard. tdfs and webdataset read every sample, but `tar -x` "
            "keeps only the last file of each name"
        )
        return sorted(sample.blocks, key=lambda field: field not in earlier)


def _blocks(path: str, data: bytes) -> tuple[bytes, bytes, bytes]:
    member = tarfile.TarInfo(path)
    member.size, member.mtime = len(data), _MTIME
    header = member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    return header, data, bytes(-len(data) % tarfile.BLOCKSIZE)


@lru_cache(1024)
def _shared_set(*fields: str) -> frozenset[str]:
    return frozenset(fields)


def _key_and_files(sample: Sample, settings: Settings) -> tuple[str, dict[str, bytes]]:
    """Files go by what follows the key and its dot, and are read back as this sample."""
    default = f"{settings.key_prefix}{sample.number:09}"
    key = default if sample.key is None else without_dot_slash(sample.key)
    with refusing(()):
        _check_key(key, settings)
    files: dict[str, bytes] = {}
    taken = set()
    for field, value in leaves(_with_npz_files(sample.values), "a tar", settings.warn):
        with refusing(field.path):
            name, data = _file(field, value, sample.is_copy, settings)
        with refusing((name,)):
            _check_file(key, name, len(data), settings)
            if name.lower() in taken:
                raise ValueError("two fields would have this name")
        taken.add(name.lower())
        files[name] = data
    return key, dict(sorted(files.items()))


def _file(field: Field, value: Any, is_copy: bool, settings: Settings) -> tuple[str, bytes]:
    """Chooses the encoder for a field: by its name if that suits it, or else by its type."""
    if is_copy and field.kind == Kind.FILE and len(field.path) == 1:
        return field.name[0].replace("/", "."), value
    path = field.name
    if is_copy:  # whoever packs cannot rename a field, such as TFRecord's `image/encoded`
        path = tuple(step.lower().replace("/", ".") for step in path)
        if any(step != step.lower() for step in field.name):
            settings.warn("a tar's fields are read in lower case, so some are renamed")
    _check_field(path)
    name, extension = ".".join(path), _extension(path)
    if field.kind == Kind.FILE:
        return name, value
    if isinstance(value, BYTES):
        if is_copy or extension is None:
            return f"{name}.bin", bytes(value)
        return name, _as_named(path, bytes(value), may_be_gzip=True)
    is_jpeg = IMAGE_FORMATS.get(extension or "") == "JPEG"
    if extension in ENCODERS and (not is_jpeg if is_copy else field.kind != Kind.NUMBERS):
        with suppress(TypeError):
            data = encode_exactly(extension, field, value)
            _warn_of_text(extension, value, settings)
            if is_jpeg and field.kind == Kind.TENSOR:
                settings.warn(
                    "a TensorDict's pixels are compressed as JPEG, which changes them a little. "
                    "To copy JPEG files, read them with decode=False"
                )
            return name, _as_named(path, data)
    extension = extension_for(field, value)
    _warn_of_text(extension, value, settings)
    try:
        return f"{name}.{extension}", encode_exactly(extension, field, value)
    except TypeError as error:
        remedy = (
            "Write a .tdz or .mds with --allow-pickle."
            if is_copy
            else "Pass bytes, or end the field's name in .pkl to have it pickled."
        )
        raise TypeError(f"{error}. {remedy}") from None


def _with_npz_files(values: FieldValues) -> FieldValues:
    """The Dataset gives a `.npz` as a TensorDict of arrays, which here becomes one again."""
    for node, _ in values:
        if node.kind == Kind.NODE and not node.shape and _extension(node.path) == "npz":
            path = node.path
            inside = {f: v for f, v in values if f.path[: len(path)] == path and f != node}
            if all(f.path[:-1] == path for f in inside):
                with suppress(TypeError):
                    data = ENCODERS["npz"]({f.path[-1]: v for f, v in inside.items()})
                    values = [(f, v) for f, v in values if f.path[: len(path)] != path]
                    values.append((Field(path, Kind.FILE), _as_named(path, data)))
    return values


def _stem(path: FieldPath) -> str:
    return ".".join(map(str, path)).removesuffix(".gz")


@lru_cache(1024)
def _extension(path: FieldPath) -> str | None:
    """The last step of a nested key is a name, unless it has an extension of its own."""
    has_one = len(path) == 1 or (len(path) > 1 and "." in str(path[-1]))
    return _stem(path).rpartition(".")[2] if has_one else None


def _as_named(path: FieldPath, data: bytes, *, may_be_gzip: bool = False) -> bytes:
    is_done = not str(path[-1]).endswith(".gz") or (may_be_gzip and data.startswith(_GZIP_MAGIC))
    return data if is_done else gzip.compress(data, mtime=0)


def _warn_of_text(extension: str, value: Any, settings: Settings) -> None:
    if changes_text(extension, value):
        settings.warn(
            "some text has \\r\\n or a byte order mark. It is stored as it is, but the Dataset "
            "decodes it with \\n and no mark; a .json field would keep them"
        )


def _check_key(key: str, settings: Settings) -> None:
    name = key.rpartition("/")[2]
    if not name or name.startswith(".") or "\0" in key or ".." in key.split("/"):
        raise ValueError("the key is not a path that a sample's files can have")
    if "." in name and settings.split == "first":
        raise ValueError(
            "readers end a key at the first dot of its last part; replace the dot, as with _"
        )
    path = normalise(key)
    if METADATA_FOLDER.match(path):
        raise ValueError("readers pass over the folders __MACOSX/ and __NAME__/")
    if "/._" in f"/{path}" or (_dot_folder(path) and "__MACOSX/" in path):
        raise ValueError("readers pass over this folder, as one that macOS adds to an archive")
    if path.count("/") >= MAX_PATH_DEPTH:
        raise ValueError(f"its path is deeper than the limit of {MAX_PATH_DEPTH} names")


def _dot_folder(key: str) -> str:
    """The path of the innermost dot folder that the key is in, if it is in any."""
    path = f"/{normalise(key)}" if "." in key else ""
    start = path.rfind("/.")
    return "" if start < 0 else path[: path.index("/", start + 1)]


@lru_cache(1024)
def _check_field(path: FieldPath) -> None:
    for name in map(str, path):
        if not name:
            raise ValueError("its name is empty")
        if name != name.lower():
            raise ValueError(f"a tar's fields are read in lower case; name it {name.lower()!r}")
    if re.fullmatch("__.*__", str(path[0])):
        raise ValueError("names between double underscores belong to the readers")


def _check_file(key: str, name: str, size: int, settings: Settings) -> None:
    path = f"{key}.{name}"
    if "\0" in name or split_path(path, settings.split) != (key, f".{name}"):
        raise ValueError(f"{path!r} would be read as another key's file")
    if len(to_bytes(path)) > MAX_PATH_BYTES:
        raise ValueError(f"its path is over the limit of {MAX_PATH_BYTES} bytes")
    if size > MAX_FIELD_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FIELD_BYTES} bytes")
