"""The formats that this process knows: those built in, those installed, and those registered."""

from functools import cache

from indexer.entry_points import load_entry_points
from indexer.errors import QueryError, TdfsError
from indexer.formats.arrays.hdf5 import Hdf5
from indexer.formats.arrays.zarr import Zarr
from indexer.formats.base import Format
from indexer.formats.columnar import Arrow, Parquet
from indexer.formats.delimited import Delimited
from indexer.formats.files import Files
from indexer.formats.jsonl import JsonLines
from indexer.formats.lerobot import LeRobot
from indexer.formats.mds import Mds
from indexer.formats.rlds import Rlds
from indexer.formats.tar import Tar
from indexer.formats.tensordict import TensorDictFormat
from indexer.formats.tfrecord import TfRecord
from indexer.formats.tokens import Tokens
from indexer.formats.zip import Zip
from indexer.options import BuildOptions

# Tried in order: a .tdz is also a zip, and a tar or a TFRecord may hold one near its start.
_BUILT_IN = (
    *(Tar(), Rlds(), TfRecord(), TensorDictFormat(), Zarr(), Zip(), Mds()),
    *(LeRobot(), Parquet(), Arrow(), Hdf5(), JsonLines(), Delimited(), Tokens(), Files()),
)
_formats: dict[str, Format] = {own.name: own for own in _BUILT_IN}


class UnknownFormatError(TdfsError, ValueError):
    """No format has this name here, so its plug-in is not installed or the name is mistyped."""


def register_format(shard_format: Format | type[Format]) -> None:
    """Teach this process a format. It replaces any plug-in of the same name.

    A package does the same for every process with an entry point in the group `tdfs.formats`.
    """
    instance = _checked(shard_format)
    _formats[instance.name] = instance


def format_named(name: str) -> Format:
    if name not in _formats:
        _load_plugins()
    if name not in _formats:
        raise UnknownFormatError(
            f"the format {name!r} is not installed; there are {', '.join(sorted(_formats))}",
            remedy="Install the package that provides it, or call tdfs.plugins.register_format.",
        )
    return _formats[name]


def known_formats(only: str = "") -> list[Format]:
    """In the order that they are tried in; or just the one that is named."""
    if only:
        return [format_named(only)]
    _load_plugins()
    return list(_formats.values())


def check_format_options(options: BuildOptions) -> None:
    """A mistyped key would otherwise be ignored."""
    formats = known_formats(options.format) if options.format_options else []
    accepted = sorted({key for found in formats for key in found.options})
    for key in options.format_options.keys() - set(accepted):
        who = f"the {options.format} format takes" if options.format else "the formats take"
        raise QueryError(
            f"there is no format option {key!r}; {who} {', '.join(accepted) or 'none'}"
        )


@cache
def _load_plugins() -> None:
    for instance in map(_checked, load_entry_points("tdfs.formats")):
        _formats.setdefault(instance.name, instance)


def _checked(shard_format: Format | type[Format]) -> Format:
    instance = shard_format() if isinstance(shard_format, type) else shard_format
    if not isinstance(instance, Format) or not getattr(instance, "name", ""):
        raise TypeError(f"a format is a tdfs.plugins.Format with a name, not {shard_format!r}")
    if any(instance.name == own.name for own in _BUILT_IN):
        raise ValueError(f"{instance.name!r} is the name of a format that is built in")
    return instance
