"""The rules for names: what path a member gets, and how a path splits into key and suffix."""

import re
import zlib
from collections.abc import Collection, Sequence
from typing import Literal, TypeAlias

Split: TypeAlias = Literal["first", "last"]

INDEX_SUFFIXES = (".sqlite", ".sqlite3", ".db")
DRAFTS_PREFIX = ".tdfs-writing-"  # of the folders in which a writer's shards wait for their names
REPLACING = "replacing.json"  # is in such a folder while its shards take the place of older ones
# A writer's mark on a shard that does not go on from the one before it, and a scan's note of that.
NEW_EPISODE = "__new_episode__"
NEW_EPISODE_NOTE = "shards that are marked as starting a new episode"
SIDE_FOLDER = ".tdfs"  # beside an index, for its drafts and earlier builds

METADATA_FOLDER = re.compile(r"__[^/]*__/|(?:.*/)?__MACOSX/", re.DOTALL)  # holds no samples
FILESYSTEM_TYPE, IMAGE_NAME = "fuse.tdfs", "tdfs.erofs"  # how the table of mounts shows ours

_LEADING_DOT_SLASH = re.compile(r"\A(?:\./)+")
_DIGITS = re.compile(r"([0-9]+)")


def to_text(raw: bytes) -> str:
    """Decode a name so that `to_bytes` gives it back, UTF-8 or not."""
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def normalise(name: str) -> str:
    """The path of a member inside its shard, which can never lead out of it."""
    parts = name.split("/")
    return "/".join("%2E%2E" if part == ".." else part for part in parts if part not in ("", "."))


def stored_keys(keys: list[str]) -> tuple[list[str], list[str | None] | None]:
    """Keys are looked up as paths, so one that is no tidy path is kept beside that as an alias."""
    joined = "/".join(["", *keys, ""])
    if "//" not in joined and "/." not in joined:
        return keys, None
    paths = list(map(normalise, keys))
    return paths, [None if key == path else key for key, path in zip(keys, paths, strict=True)]


def without_dot_slash(name: str) -> str:
    return _LEADING_DOT_SLASH.sub("", name)


def split_path(path: str, split: Split) -> tuple[str, str]:
    """Key and suffix: the path cut at a dot of its last component, which the suffix keeps."""
    cut = (path.find if split == "first" else path.rfind)(".", path.rfind("/") + 1)
    return (path, "") if cut < 0 else (path[:cut], path[cut:])


def without_extensions(path: str) -> str:
    """The same for a shard and its compressed form."""
    return re.sub(r"(\.[a-z]\w*)+$", "", path)


def as_key(value: object) -> str | None:
    """The text by which a value of a table is matched."""
    if isinstance(value, float):  # as pandas makes of whole numbers when one is missing
        return None if value != value else str(int(value) if value.is_integer() else value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None else str(value)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def folder_hash(folder: str) -> int:
    """A short stand-in for a folder's path in the index. It is 0 for the top, and may collide."""
    return zlib.crc32(to_bytes(folder)) >> 1


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Sorts `s-2` before `s-10`, one path component at a time."""
    return [
        ([int(run) if odd % 2 else run for odd, run in enumerate(_DIGITS.split(part))], part)
        for part in path.split("/")
    ]


def escape_key(key: str) -> str:
    """The file name that tensordict gives a key. Distinct keys get distinct names."""
    if key in ("", ".", ".."):
        return key.replace(".", "%2E") or "%"
    return re.sub(r'[\x00-\x20\x7f%/\\<>:"|?*]', lambda match: f"%{ord(match[0]):02X}", key)


_SPLIT_WORD = re.compile(
    r"(?:^|[-._ /0-9]|\bsplit=)(train|training|val|valid|validation|dev|eval|test)(?![^-._ /0-9])",
    re.IGNORECASE,
)


def split_in(path: str) -> str | None:
    """The outermost word of a path that names a split, as the Hugging Face Hub finds it."""
    word = _SPLIT_WORD.search(path)
    return word[1] if word else None


def splits_of_folders(folders: Sequence[str]) -> list[str | None]:
    """A name counts only if half of those beside it do, since a class may be called `train`."""
    beside: dict[str, dict[str, str | None]] = {}
    for names in (folder.split("/") for folder in folders if folder):
        for depth, name in enumerate(names):
            beside.setdefault("/".join(names[:depth]), {})[name] = split_in(name)
    named = {at: own for at, own in beside.items() if 2 * sum(map(bool, own.values())) >= len(own)}

    def outermost(names: list[str]) -> str | None:
        words = (named.get("/".join(names[:depth]), {}).get(n) for depth, n in enumerate(names))
        return next(filter(None, words), None)

    return [outermost(folder.split("/")) for folder in folders]


def mixes_training(splits: Collection[str]) -> bool:
    """Whether there is a training split, such as `train` or `train_sft`, and another one."""
    words = ((split_in(split) or "").lower() for split in splits)
    return len(splits) > 1 and any(word.startswith("train") for word in words)
