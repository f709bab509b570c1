from indexer import Snapshot
from tdfs.decoding.verify import BadField as BadField
from tdfs.decoding.verify import DecodeCheck


def Trial(shards, left_out):  # type: ignore[no-untyped-def]
    return DecodeCheck(Snapshot(shards), left_out)
