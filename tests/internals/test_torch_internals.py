"""The private parts of torch and tensordict do what tdfs takes them to do."""

import copy
import pickle

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tdfs import IndexedShardDataset
from tdfs.batches import internals
from tests.support.compare import plain
from tests.support.shards import rollout, write_samples

VALUES = {"text": ["a", "b", "a"], "same": [b"x"] * 3, "json": [{"n": [1]}, [1, 2], None]}
USES = {
    "entry": lambda batch: (type(batch["x"]), batch["x"]),
    "list": lambda batch: batch.get("x").tolist(),
    "shape": lambda batch: (batch.get("x").shape, batch.get("x").batch_dims, len(batch.get("x"))),
    "row": lambda batch: batch[1]["x"],
    "rows": lambda batch: batch[torch.tensor([2, 0])]["x"],
    "cat": lambda batch: torch.cat([batch, batch])["x"],
    "stack": lambda batch: torch.stack([batch, batch])["x"],
    "clone": lambda batch: batch.clone()["x"],
    "copy": lambda batch: copy.deepcopy(batch)["x"],
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch))["x"],
    "dict": lambda batch: batch.to_dict(),
    "assign": lambda batch: (batch["x"].__setitem__(1, "new"), batch["x"]),
}


@pytest.fixture(params=[True, False], ids=["shortcuts", "public calls"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(internals, "_HAS_SHORTCUTS", request.param)


def test_the_shortcuts_fit_the_installed_tensordict():
    assert internals._HAS_SHORTCUTS


@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_an_opaque_stack_is_as_tensordicts_own(values, either_way):
    for name, use in USES.items():
        ours = internals.unchecked_tensordict(
            {"x": internals.opaque_stack(values)}, torch.Size([3])
        )
        members = [NonTensorData(data=value, batch_size=()) for value in values]
        assert use(ours) == use(TensorDict({"x": NonTensorStack(*members)}, [3])), name


def test_a_stack_is_put_off_until_its_members_are_needed():
    stack = internals.opaque_stack(["a", "b"])
    batch = internals.unchecked_tensordict({"x": stack}, torch.Size([2]))
    assert batch["x"] == batch.pin_memory()["x"] == ["a", "b"]
    assert type(stack) is not NonTensorStack
    assert stack[1].data == "b"
    assert type(stack) is NonTensorStack
    assert vars(stack).keys() == vars(NonTensorStack("a", "b")).keys()


def test_batches_are_right_either_way(either_way, tmp_path):
    rollout(5).save(tmp_path / "a.tdz")
    assert plain(IndexedShardDataset(tmp_path / "a.tdz")[[3, 1]]) == plain(rollout(5)[[3, 1]])
    written = [{"__key__": str(n), "json": {"n": [n]}} for n in range(3)]
    dataset = IndexedShardDataset(write_samples(tmp_path / "a.tar", written))
    assert [row.to_dict() for row in dataset[:]] == [s.to_dict() for s in dataset] == written


def test_torch_still_allocates_shared_memory_directly(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "share_memory_", None)
    shared = internals.shared_bytes(100)
    assert (shared.is_shared(), shared.shape, shared.dtype) == (True, (100,), torch.uint8)


def test_shared_memory_without_that_shortcut(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    shared = internals.shared_bytes(100)
    assert (shared.is_shared(), shared.shape, shared.dtype) == (True, (100,), torch.uint8)


def test_an_opaque_node_is_as_tensordicts_own(either_way):
    values = {"text": "a", "raw": b"b"}
    ours, other = (
        TensorDict({k: internals.non_tensor(v) for k, v in values.items()}) for _ in "ab"
    )
    theirs = TensorDict({k: NonTensorData(data=v, batch_size=()) for k, v in values.items()}, ())
    assert vars(ours.get("raw")).keys() == vars(theirs.get("raw")).keys()
    for use in (
        lambda node: node,
        lambda node: node.clone(),
        lambda node: node.expand(2),
        lambda node: torch.stack([node, node]),
        lambda node: pickle.loads(pickle.dumps(node)),
    ):
        assert plain(use(ours)) == plain(use(theirs))
    ours.get("raw").data = b"new"
    ours.batch_size = [3]
    ours.lock_()
    assert (plain(other), other.get("raw").is_locked) == (plain(theirs), False)
