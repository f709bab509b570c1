"""Git LFS pointers: the short texts that a clone holds in place of files that it has not pulled."""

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
