"""A short name for which samples a dataset holds, and in what order."""

import hashlib
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from tdfs.data.base import BatchedDataset


def identity(dataset: Any) -> str:
    """Of a dataset that is not made of tdfs's, only the length is known."""
    if isinstance(dataset, BatchedDataset):
        return dataset._identity()
    if isinstance(dataset, Subset):
        return digest(identity(dataset.dataset), np.asarray(dataset.indices, "<i8").tobytes())
    if isinstance(dataset, ConcatDataset):
        return digest(*map(identity, dataset.datasets))
    return digest(len(dataset))


def digest(*parts: bytes | str | int) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        raw = part if isinstance(part, bytes) else str(part).encode()
        hashed.update(b"%d:" % len(raw))
        hashed.update(raw)
    return hashed.hexdigest()
