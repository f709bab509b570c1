"""Git LFS pointers: the short texts that a clone holds in place of files that it has not pulled."""

from collections.abc import Callable
from typing import Any

Parse = Callable[[bytes], Any]

LFS_CAUSE = "a Git LFS pointer, not the data"
LARGEST_POINTER = 1024
USUAL_POINTER_SIZES = range(126, 145)  # one of Git LFS's rare extensions makes it longer


def is_lfs_pointer(raw: bytes) -> bool:
    return len(raw) <= LARGEST_POINTER and raw.startswith(b"version https://git-lfs")


def refuse_pointer(value: object) -> None:
    if isinstance(value, bytes) and is_lfs_pointer(value):
        raise ValueError(f"it is {LFS_CAUSE}; run `git lfs pull` and make the shard again")


def real_failure(error: Exception, raw: object) -> Exception:
    """What to report of a parse that failed: `error`, unless the bytes are a pointer."""
    try:
        refuse_pointer(raw)
    except ValueError as refusal:
        return refusal
    return error


def naming_pointers(parse: Parse) -> Parse:
    """`parse`, but if it fails on a pointer, the error says so.

    It costs a call for each value, so loops over many use `real_failure` instead.
    """

    def parse_or_name(raw: bytes) -> object:
        try:
            return parse(raw)
        except Exception:
            refuse_pointer(raw)
            raise

    return parse_or_name
