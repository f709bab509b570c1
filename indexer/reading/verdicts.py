"""What readers have found out about local files that are not the very ones that were indexed.

Such a file has the indexed size and sampled blocks, so it is likely a copy, but only its headers
can tell. The answer is kept in the disk cache for that version of the file. It spares other
processes the work, and tells the next refresh to scan a file that is no copy.
"""

from indexer.storage.cache import Cache
from indexer.storage.locations import is_local
from indexer.storage.stream import Stamp


def verdict(location: str, indexed: Stamp, now: Stamp) -> bool | None:
    """Whether the file's members are where the index has them, if that is known."""
    found = Cache().get(_key(location, indexed, now)) if is_local(location) else None
    return None if found is None else found == b"same"


def keep_verdict(location: str, indexed: Stamp, now: Stamp, *, is_same: bool) -> None:
    if is_local(location):  # a store may have no version that changes with its bytes
        Cache().put({_key(location, indexed, now): b"same" if is_same else b"other"})


def _key(location: str, indexed: Stamp, now: Stamp) -> str:
    return f"verdict {location!r} {indexed} {now}"
