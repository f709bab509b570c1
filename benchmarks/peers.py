"""Opening the peers, each at its best settings."""

import contextlib
import io
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

_UNUSED_BY_STREAMING = (
    "streaming.vision",
    "streaming.text",
    "streaming.base.dataloader",
)


def open_wids(shards: list[Path], transformations: list[Any], samples: int) -> Any:
    """With every shard open, read where it lies, and nothing decoded."""
    import wids

    listed = [{"url": str(shard), "nsamples": samples // len(shards)} for shard in shards]
    with contextlib.redirect_stderr(io.StringIO()):
        return wids.ShardListDataset(
            listed, lru_size=len(shards), localname=str, transformations=transformations
        )


def wids_bytes(sample: dict[str, Any]) -> dict[str, bytes]:
    return {name[1:]: file.getvalue() for name, file in sample.items() if name[0] == "."}


def import_streaming() -> ModuleType:
    """Without torchvision and transformers, which its MDS reader and writer never call."""
    for name in _UNUSED_BY_STREAMING:
        sys.modules.setdefault(name, mock.MagicMock())
    import streaming

    return streaming
