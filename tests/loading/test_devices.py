"""`make_loader(device=)`. "meta" is a real device that every machine has."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tdfs import IndexedShardDataset, make_loader
from tests.support.shards import write_samples

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", "meta", pytest.param("cuda", marks=NEEDS_CUDA)]
READERS = [{}, {"threads": 2}, pytest.param({"num_workers": 1}, marks=pytest.mark.slow)]

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    name: str


@pytest.fixture
def shard(tmp_path):
    samples = (
        {"__key__": str(n), "a.npy": np.full(2, n), "b.npy": np.ones(1 + n // 3), "json": {"n": n}}
        for n in range(4)
    )
    return write_samples(tmp_path / "a.tar", samples)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("readers", READERS, ids=str)
@pytest.mark.parametrize("as_dict", [False, True])
def test_dense_and_ragged_batches_arrive_with_their_text(device, readers, as_dict, shard):
    dataset = IndexedShardDataset(shard, as_dict=as_dict)
    loader = make_loader(dataset, batch_size=2, shuffle=False, device=device, **readers)
    dense, ragged = loader
    uneven = ragged["b.npy"] if as_dict else [sample["b.npy"] for sample in ragged]
    tensors = [dense["a.npy"], dense["b.npy"], ragged["a.npy"], *uneven]
    assert [tensor.device.type for tensor in tensors] == [device] * 5
    assert [tuple(tensor.shape) for tensor in tensors] == [(2, 2), (2, 1), (2, 2), (1,), (2,)]
    assert (list(dense["json"]), list(ragged["__key__"])) == ([{"n": 0}, {"n": 1}], ["2", "3"])
    assert as_dict or (dense.device.type, ragged.device.type, len(dense)) == (device, device, 2)
    assert device == "meta" or ragged["a.npy"].tolist() == [[2, 2], [3, 3]]
    assert loader.epoch == 1


@pytest.mark.parametrize("device", DEVICES)
def test_what_a_collate_fn_makes_is_moved_in_its_own_containers(device):
    def collate(_):
        one = torch.ones(1)
        packed = torch.nn.utils.rnn.pack_sequence([one])
        return Pair({"x": (one, "text")}, [Record(one, "name"), packed, None])

    (batch,) = make_loader(range(1), batch_size=1, collate_fn=collate, device=device)
    (tensor, text), (record, packed, nothing) = batch.first["x"], batch.second
    assert {each.device.type for each in (tensor, record.tensor, packed.data)} == {device}
    assert (text, record.name, nothing, packed.batch_sizes.is_cpu) == ("text", "name", None, True)


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused_at_once(device):
    with pytest.raises(ValueError, match=device):
        make_loader(range(4), batch_size=2, device=device)


@NEEDS_CUDA
@pytest.mark.parametrize("readers", READERS, ids=str)
def test_a_busy_gpu_sees_each_batch_whole(readers):
    """Without the wait a sum would start early, and without `record_stream` see a later batch."""
    rows = torch.arange(64.0)[:, None].expand(64, 1 << 20)
    loader = make_loader(rows, batch_size=2, shuffle=False, device="cuda", **readers)
    busy, sums = torch.eye(4096, device="cuda"), []
    for batch in loader:
        early = batch.mean(1)
        for _ in range(4):
            busy = busy @ busy
        sums.append(early + batch.mean(1))
    assert loader.pin_memory
    assert torch.allclose(torch.cat(sums).cpu(), 2 * torch.arange(64.0))
