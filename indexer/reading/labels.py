"""Classes from the names of the folders that samples are in."""

import warnings

from indexer.database import query
from indexer.database.catalog import Catalog
from indexer.errors import QueryError, TdfsWarning
from indexer.formats import FORMATS
from indexer.names import folder_of, to_text

LABEL_FIELD = "label"


class FolderLabels:
    """Numbers the names in sorted order, as torchvision's ImageFolder does."""

    def __init__(self, catalog: Catalog) -> None:
        _check_fits(catalog)
        names = set()
        for shard, key in query.one_key_of_each_folder(catalog):
            if not _parent(key):
                raise QueryError(
                    f"labels='folder', but sample {key!r} is in no folder", shard=shard
                )
            names.add(_parent(key))
        if len(names) == 1:
            cause = f"there is one class, since every sample is in a folder named {min(names)!r}"
            warnings.warn(f"{catalog.path}: {cause}", TdfsWarning, stacklevel=3)
        self.labels = {name: label for label, name in enumerate(sorted(names))}

    def of_key(self, key: str) -> int:
        return self.labels[_parent(key)]

    def as_column(self) -> query.KeyColumns:
        return {LABEL_FIELD: lambda key: self.of_key(to_text(key))}


def _parent(key: str) -> str:
    return folder_of(key).rstrip("/").rpartition("/")[2]


def _check_fits(catalog: Catalog) -> None:
    for shard in catalog.shards():
        if shard.samples and not FORMATS[shard.format].has_keys:
            raise QueryError("labels='folder', but only tar and zip have folders", shard=shard.name)
    if any(field.name == (LABEL_FIELD,) for field in catalog.fields):
        raise QueryError(
            f"{catalog.path}: labels='folder' would hide the samples' own field {LABEL_FIELD!r}"
        )
