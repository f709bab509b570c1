"""The Dataset under a stock DataLoader, with real workers."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, default_collate

from tdfs import DecodeError, IndexedShardDataset, StaleShardError, build_index, collate
from tests.support import tdz_cases
from tests.support.compare import plain
from tests.support.shards import (
    CHANGES,
    image_bytes,
    numbered_tar,
    rollout,
    write_tar,
)
from tests.support.tools import python


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_ranks_share_an_epoch_after_the_parent_has_read(start_method, samples, folder):
    rollout(30).save(folder / "t.tdz")
    dataset = IndexedShardDataset(folder)
    expected = [plain(sample) for sample in dataset]
    sampler = DistributedSampler(dataset, num_replicas=2, rank=1, seed=3)
    loader = DataLoader(
        dataset, batch_size=8, sampler=sampler, num_workers=2, multiprocessing_context=start_method
    )
    assert [plain(row) for batch in loader for row in batch] == [expected[n] for n in sampler]
    assert plain(dataset[0]) == expected[0]


def test_workers_started_after_a_refresh_read_the_jobs_build(samples, folder):
    loader = DataLoader(IndexedShardDataset(folder), batch_size=30, num_workers=1)
    numbered_tar(folder / "a.tar", [99])
    build_index(folder)
    assert next(iter(loader))["cls"].tolist() == list(range(30))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "case",
    [
        "dtypes",
        "dim_names",
        "empty_leaf_and_node",
        "stack_2d_dim1",
        "lazy_dim1_ragged",
        "nontensor_json",
    ],
)
def test_batches_leave_a_worker_unchanged(case, tmp_path):
    tdz_cases.CASES[case](tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz")
    batches = list(DataLoader(dataset, batch_size=3, num_workers=1))
    assert [plain(batch) for batch in batches] == [plain(dataset[:3]), plain(dataset[3:])]


@pytest.mark.slow
def test_256_ragged_images_fit_under_a_low_ulimit(tmp_path):
    images = {
        f"{n}.png": image_bytes(np.full((40 + n % 50, 60, 3), n % 256, np.uint8))
        for n in range(768)
    }
    code = """
        import resource, sys, torch, tdfs
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        dataset = tdfs.IndexedShardDataset(sys.argv[1])
        for collate_fn in (None, lambda samples: samples):
            loader = torch.utils.data.DataLoader(dataset, 256, num_workers=2, collate_fn=collate_fn)
            rows = [row["png"] for batch in list(loader) for row in batch]
            found = [(row.shape[1], int(row.max())) for row in rows]
            print(sum(pair == (40 + n % 50, n % 256) for n, pair in enumerate(found)))
    """
    assert python(code, write_tar(tmp_path / "a.tar", images)).split() == ["768", "768"]


def _edit_first(samples, then):
    samples[0]["cls"] = torch.tensor(-1)
    return then(samples)


def _drop_and_sort(samples):
    del samples[1]
    samples.sort(key=lambda sample: -sample["cls"])
    return collate(samples)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("collate_fn", "expected"),
    [
        (lambda samples: _edit_first(samples, default_collate), [-1, 1, 2]),
        (lambda samples: _edit_first(samples, collate), [-1, 1, 2]),
        (_drop_and_sort, [2, 0]),
        (torch.stack, [0, 1, 2]),
    ],
)
def test_a_collate_fn_gets_a_mutable_sequence(collate_fn, expected, workers, samples, folder):
    loader = DataLoader(IndexedShardDataset(folder), 3, collate_fn=collate_fn, num_workers=workers)
    assert next(iter(loader))["cls"].tolist() == expected


def test_a_subclass_is_honoured(samples, folder):
    class Doubled(IndexedShardDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["cls"]

    assert next(iter(DataLoader(Doubled(folder), batch_size=3))).tolist() == [0, 2, 4]


def test_torchs_own_wrappers(samples, folder):
    dataset = IndexedShardDataset(folder)
    wrapped = ConcatDataset([Subset(dataset, [5, 6]), dataset])
    assert next(iter(DataLoader(wrapped, batch_size=3, num_workers=1)))["cls"].tolist() == [5, 6, 0]
    assert next(iter(DataLoader(Subset(dataset, [9, 4]), batch_size=2)))["cls"].tolist() == [9, 4]


def test_other_peoples_tensordicts_collate_as_before():
    batch = default_collate([TensorDict(x=torch.tensor(n)) for n in range(2)])
    assert batch["x"].tolist() == [0, 1]


def test_errors_leave_a_worker_as_themselves(tmp_path):
    dataset = IndexedShardDataset(write_tar(tmp_path / "a.tar", {"k.png": b"no image"}))
    batches = iter(DataLoader(dataset, num_workers=1))
    with pytest.raises(DecodeError, match="sample 'k', field 'png'"):
        next(batches)
    assert list(batches) == []


@pytest.mark.slow
def test_a_refresh_between_epochs_with_spawned_workers(samples, folder):
    dataset = IndexedShardDataset(folder)
    loader = DataLoader(dataset, 10, num_workers=1, multiprocessing_context="spawn")
    for epoch in range(2):
        seen = []
        for batch in loader:
            if not epoch and not seen:
                numbered_tar(folder / "a.tar", [99])
                build_index(folder)
            seen += batch["cls"].tolist()
        assert seen == list(range(30))


@pytest.mark.parametrize("change", ["truncated", "replaced", "deleted"])
@pytest.mark.parametrize("name", ["s-1.tar", "t.tdz"])
def test_a_shard_changed_under_a_loader(name, change, samples, folder):
    rollout(1000).save(folder / "t.tdz")
    rows = list(range(10, 20) if name == "s-1.tar" else range(1000, 1030))
    batches = [rows]
    dataset = IndexedShardDataset(folder)
    loader = DataLoader(dataset, batch_sampler=batches, num_workers=1, persistent_workers=True)
    assert [len(batch) for batch in loader] == [len(rows)]
    CHANGES[change](folder / name)
    with pytest.raises(StaleShardError, match=name):
        list(loader)
    batches[0] = [3, 25]
    assert [batch["cls"].tolist() for batch in loader] == [[3, 25]]
    loader._iterator._shutdown_workers()  # left to the collector, this waits five seconds
