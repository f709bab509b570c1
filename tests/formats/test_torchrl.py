"""What TorchRL's `dumps` writes gives the rows that the buffer holds, or is refused by name."""

import io
import shutil

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl import data as rl

from tdfs import IndexedShardDataset, ShardError, build_index
from tests.support.compare import in_tree, plain
from tests.support.tdz_cases import ramp
from tests.support.tools import run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def steps(*batch):
    count = ramp(*batch, 1, start=1)
    done, never = count % 3 == 0, count < 0
    after = {"obs": count + 1, "reward": count, "done": done, "terminated": done}
    return TensorDict({"obs": count, "done": never, "terminated": never, "next": after}, batch)


def filled(storage, *batches, kind=rl.ReplayBuffer):
    buffer = kind(storage=storage)
    for batch in batches:
        buffer.extend(batch)
    return buffer


def rows_in(source):
    return [plain(sample) for sample in IndexedShardDataset(source)]


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize(
    ("ndim", "batches", "rows"),
    [
        (1, [(4,)], 4),
        (1, [(7,), (7,)], 10),
        (1, [(4, 2)], 4),
        (1, [(10, 2)], 10),
        (1, [(8, 2), (7, 2)], 10),  # the length and cursor of the next but one
        (2, [(2, 3)], 3),
        (2, [(2, 5)], 5),
        (2, [(2, 7), (2, 7)], 10),
    ],
)
def test_only_valid_rows_are_samples_and_files(kind, ndim, batches, rows, folder):
    storage = rl.LazyTensorStorage(10 * ndim, ndim=ndim)
    filled(storage, *(steps(*batch) for batch in batches), kind=kind).dumps(folder)
    valid = TensorDict.load_memmap(folder / "storage")[:rows]
    assert valid["obs"].numel() in (len(storage), 2 * len(storage))
    assert rows_in(folder) == [plain(row) for row in valid]
    files = in_tree(folder, "storage")
    assert np.array_equal(np.load(io.BytesIO(files["next/obs.npy"])), valid["next", "obs"])
    assert files["obs.txt"].startswith(f"float32 [{rows}, ".encode())
    assert files["obs.memmap"] == (folder / "storage/obs.memmap").read_bytes()


def test_text_in_a_buffer(folder):
    batch = lazy_stack([TensorDict(x=torch.ones(1), text=f"t{n}") for n in range(3)])
    filled(rl.LazyTensorStorage(10), batch).dumps(folder)
    assert [sample["text"] for sample in IndexedShardDataset(folder)] == ["t0", "t1", "t2"]


def test_a_pytree(folder):
    tree = {"a.b": ramp(4, 2), "pair": (ramp(4, start=9), ramp(4, 3))}
    filled(rl.LazyTensorStorage(10), tree).dumps(folder)
    expected = TensorDict(
        {"a.b": tree["a.b"], "pair": dict(zip("01", tree["pair"], strict=True))}, [4]
    )
    assert rows_in(folder) == [plain(row) for row in expected]
    assert np.load(io.BytesIO(in_tree(folder, "storage")["pair/0.npy"])).tolist() == [9, 10, 11, 12]


def test_a_bare_tensor(folder):
    filled(rl.LazyTensorStorage(10), ramp(4, 2)).dumps(folder)
    (values,) = IndexedShardDataset(folder)[:].values()
    assert torch.equal(values, ramp(4, 2))


def test_an_ensemble(folder):
    first = filled(rl.LazyTensorStorage(10), steps(4, 2))
    second = filled(rl.LazyTensorStorage(20, ndim=2), steps(2, 3))
    rl.ReplayBufferEnsemble(first, second).dumps(folder)
    assert rows_in(folder) == [plain(row) for row in (*steps(4, 2), *steps(2, 3).unbind(1))]


def test_an_empty_buffer_adds_no_samples(folder):
    filled(rl.LazyTensorStorage(10), steps(4)).dumps(folder / "a")
    empty = filled(rl.LazyTensorStorage(10))
    empty.storage.checkpointer = rl.FlatStorageCheckpointer()
    empty.dumps(folder / "b")
    assert len(build_index(folder)) == 4


@pytest.mark.parametrize("name", ["FlatStorageCheckpointer", "NestedStorageCheckpointer"])
def test_compact_layouts_are_refused(name, folder):
    buffer = filled(rl.LazyTensorStorage(10), steps(7))
    buffer.storage.checkpointer = getattr(rl, name)(done_keys=("done", "terminated"))
    buffer.dumps(folder)
    with pytest.raises(ShardError, match=f"TorchRL.*{name}"):
        build_index(folder)


def test_a_compressed_storage_is_refused(folder):
    filled(rl.CompressedListStorage(10), steps(2).select("obs")).dumps(folder)
    with pytest.raises(ShardError, match="TorchRL CompressedListStorage"):
        build_index(folder)


def test_hdf5_is_refused(folder):
    """The file is told by its name and place, so this needs no h5py."""
    filled(rl.LazyTensorStorage(10), steps(2)).dumps(folder)
    shutil.rmtree(folder / "storage")
    (folder / "storage").mkdir()
    (folder / "storage" / rl.H5StorageCheckpointer().checkpoint_file).write_bytes(b"\x89HDF")
    with pytest.raises(ShardError, match="TorchRL H5StorageCheckpointer"):
        build_index(folder)


def test_a_length_that_only_the_writer_explains_is_not_guessed(folder):
    filled(rl.LazyTensorStorage(20, ndim=2), steps(2, 3)).storage.dumps(folder / "a")
    with pytest.raises(ShardError, match=r"TorchRL storage's ndim.*writer/"):
        build_index(folder)


def test_zipped_dumps(folder, tmp_path):
    filled(rl.LazyTensorStorage(10), steps(4)).dumps(folder)
    run("zip", "-qr", tmp_path / "storage.tdz", "storage", cwd=folder)
    assert rows_in(tmp_path / "storage.tdz") == [plain(row) for row in steps(4)]
    run("zip", "-qr", tmp_path / "whole.tdz", ".", cwd=folder)
    with pytest.raises(ShardError, match="whole TorchRL dump"):
        build_index(tmp_path / "whole.tdz")
