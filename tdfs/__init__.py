"""Random access to shards of training data where they lie, through one SQLite index."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from indexer import Index, build_index
    from indexer.errors import (
        CheckpointError,
        DecodeError,
        IndexFileError,
        MountError,
        QueryError,
        RemoteError,
        SampleKeyError,
        ShardError,
        SourceError,
        StaleIndexError,
        StaleShardError,
        TdfsError,
        TdfsWarning,
    )
    from tdfs.batches.collate import collate
    from tdfs.dataset.dataset import IndexedShardDataset, mix
    from tdfs.dataset.dataset_view import DatasetView, Episodes
    from tdfs.decoding.audio_decoder import AudioDecoder
    from tdfs.decoding.image_decoder import ImageDecoder
    from tdfs.decoding.video_decoder import VideoDecoder
    from tdfs.loading.loader import ResumableLoader, make_loader
    from tdfs.loading.sampler import ShardSampler
    from tdfs.mounting.mount import Mount, mount
    from tdfs.writing.writer import ShardWriter

__all__ = [
    "AudioDecoder",
    "CheckpointError",
    "DatasetView",
    "DecodeError",
    "Episodes",
    "ImageDecoder",
    "Index",
    "IndexFileError",
    "IndexedShardDataset",
    "Mount",
    "MountError",
    "QueryError",
    "RemoteError",
    "ResumableLoader",
    "SampleKeyError",
    "ShardError",
    "ShardSampler",
    "ShardWriter",
    "SourceError",
    "StaleIndexError",
    "StaleShardError",
    "TdfsError",
    "TdfsWarning",
    "VideoDecoder",
    "build_index",
    "collate",
    "make_loader",
    "mix",
    "mount",
]

# Names are imported on first use, so that only training pays for torch.
_MODULES = {
    "DatasetView": "tdfs.dataset.dataset_view",
    "Episodes": "tdfs.dataset.dataset_view",
    "ImageDecoder": "tdfs.decoding.image_decoder",
    "Index": "indexer",
    "IndexedShardDataset": "tdfs.dataset.dataset",
    "Mount": "tdfs.mounting.mount",
    "ResumableLoader": "tdfs.loading.loader",
    "ShardSampler": "tdfs.loading.sampler",
    "ShardWriter": "tdfs.writing.writer",
    "AudioDecoder": "tdfs.decoding.audio_decoder",
    "VideoDecoder": "tdfs.decoding.video_decoder",
    "build_index": "indexer",
    "collate": "tdfs.batches.collate",
    "make_loader": "tdfs.loading.loader",
    "mix": "tdfs.dataset.dataset",
    "mount": "tdfs.mounting.mount",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'tdfs' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES.get(name, "indexer.errors")), name)


def __dir__() -> list[str]:
    return __all__
