"""The libraries that only some codecs need."""

from importlib import import_module
from types import ModuleType

from indexer.errors import TdfsError, reason


class MissingExtraError(TdfsError):
    """A library is not installed. It is no `DecodeError`, since the data is not at fault."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # the latter if its C library is missing
        raise MissingExtraError(
            f"{module} is needed, and cannot be imported ({reason(error)})",
            remedy=f"Run: pip install 'tdfs[{extra}]'",
        ) from None
