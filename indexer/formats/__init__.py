"""The shard formats. A new format is a module with a `Format`, and a line here."""

from indexer.formats.base import Format
from indexer.formats.mds import Mds
from indexer.formats.tar import Tar
from indexer.formats.tensordict import TensorDictFormat
from indexer.formats.zip import Zip

# Tried in order: a .tdz is also a zip, and a tar may hold one near its start.
FORMATS: dict[str, Format] = {f.name: f for f in (Tar(), TensorDictFormat(), Zip(), Mds())}
