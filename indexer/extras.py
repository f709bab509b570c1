"""The libraries that only some formats, stores and commands need."""

from importlib import import_module
from types import ModuleType

from indexer.errors import TdfsError, reason


class MissingExtraError(TdfsError):
    """A library is not installed. It is no `DecodeError`, since the data is not at fault."""


def import_extra(module: str, extra: str, *, shard: str | None = None) -> ModuleType:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # the latter if its C library is missing
        raise MissingExtraError(
            f"{module} is needed, and cannot be imported ({reason(error)})",
            shard=shard,
            remedy=f"Install the `{extra}` extra: pip install 'tdfs[{extra}]'",
        ) from None
