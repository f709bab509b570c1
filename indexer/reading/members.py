"""The files, folders and links of archives, by path."""

from indexer.reading.shards import OpenShards


class Members:
    """What the mount shows of an index."""

    def __init__(self, shards: OpenShards) -> None:
        self._shards = shards
