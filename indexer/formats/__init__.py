"""The shard formats. Each is a module or package with a `Format`, which `registry` lists."""

from indexer.formats.base import Format
from indexer.formats.detect import format_by_name, format_of_folder, open_and_scan
from indexer.formats.registry import format_named
from indexer.options import BuildOptions
from indexer.storage.listing import SourcePath


class _ByName(dict[str, Format]):
    def __missing__(self, name: str) -> Format:
        return format_named(name)


FORMATS = _ByName()
promised_format = format_by_name
__all__ = ["FORMATS", "is_shard_folder", "open_and_scan", "promised_format"]


def is_shard_folder(folder: SourcePath) -> bool:
    return format_of_folder(folder, BuildOptions()) is not None
