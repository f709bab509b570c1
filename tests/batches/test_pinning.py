"""`pin_memory=True` in both of torch's orders. Pinning needs a GPU, so here it adds one."""

import copy
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data._utils import pin_memory as torch_pinning

from tdfs import IndexedShardDataset
from tests.support.shards import write_samples


def mappings_first(data, device=None):
    """Up to 2.10, torch asks whether a value is a container before it asks for `pin_memory`."""
    pin = torch_pinning.pin_memory
    if isinstance(data, Mapping):
        pinned = copy.copy(data)
        pinned.update({key: pin(value, device) for key, value in data.items()})
        return pinned
    if isinstance(data, list):
        return [pin(value, device) for value in data]
    return data.pin_memory() if hasattr(data, "pin_memory") else data


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    written = [
        {"__key__": str(n), "npy": np.zeros(1 + n // 2), "txt": f"t{n}", "json": {"n": [n]}}
        for n in range(3)
    ]
    return IndexedShardDataset(write_samples(tmp_path / "a.tar", written))


def check(pinned, count):
    assert pinned.batch_size == (count,)
    assert all(row["npy"].eq(1).all() for row in pinned)
    assert [(row["__key__"], row["txt"], row["json"]) for row in pinned] == [
        (str(n), f"t{n}", {"n": [n]}) for n in range(count)
    ]


@pytest.mark.parametrize("count", [2, 3], ids=["dense", "ragged"])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="it takes a TensorDict for a dict")
def test_tensors_are_pinned_and_the_rest_is_kept(count, dataset):
    for view in (dataset, dataset.map(lambda sample: sample), dataset.rename(txt="txt")):
        check(torch_pinning.pin_memory(view[:count]), count)
        check(torch_pinning.pin_memory([view[:count]])[0], count)


def test_a_dense_batch_can_also_be_pinned_entry_by_entry(dataset, monkeypatch):
    monkeypatch.setattr(torch_pinning, "pin_memory", mappings_first)
    for view in (dataset, dataset.map(lambda sample: sample)):
        check(mappings_first(view[:2]), 2)
