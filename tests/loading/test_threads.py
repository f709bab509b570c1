"""`make_loader(threads=)`: the same batches, a bounded way ahead, and no thread left behind."""

import gc
import threading
from itertools import islice

import numpy as np
import pytest
import torch

from tdfs import DecodeError, IndexedShardDataset, make_loader, mix
from tests.support.photos import rulers
from tests.support.shards import rollout, write_samples


class Numbers:
    """Calls `on_read` with each number."""

    def __init__(self, length, on_read=lambda _: None):
        self._length, self._on_read = length, on_read

    def __len__(self):
        return self._length

    def __getitem__(self, number):
        self._on_read(number)
        return number


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("tdfs-loader")]


def listed(value):
    if hasattr(value, "keys"):
        return {key: listed(value[key]) for key in value.keys()}  # noqa: SIM118
    return value.tolist() if hasattr(value, "tolist") else list(value)


@pytest.fixture
def shard(tmp_path):
    samples = ({"__key__": f"{n:02}", "cls": n, "npy": np.ones(1 + n % 4)} for n in range(24))
    return write_samples(tmp_path / "a.tar", samples)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True, "num_replicas": 2, "rank": 1},
        {"window": 1},
        {"weights": np.arange(24)},
        {"bucket_by": np.arange(24) % 3},
        {"batch_limit": [(1 + np.arange(24) % 4, 8)]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("as_dict", [False, True])
def test_batches_and_states_are_those_of_no_threads(options, as_dict, shard):
    dataset = IndexedShardDataset(shard, as_dict=as_dict).padded(npy=0)

    def make(threads):
        return make_loader(dataset, batch_size=5, threads=threads, **options)

    def two_epochs(loader):
        return [(listed(batch), loader.state_dict()) for _ in range(2) for batch in loader]

    expected = two_epochs(make(None))
    assert two_epochs(make(3)) == expected
    resumed = make(2)
    resumed.load_state_dict(expected[0][1])
    assert two_epochs(resumed) == expected[1:]


def test_episodes_and_mixes(shard, tmp_path):
    rollout(20).save(tmp_path / "a.tdz")
    slices = IndexedShardDataset(tmp_path / "a.tdz").episodes(by="shard").slices(4)
    for dataset in (slices, mix([IndexedShardDataset(shard, fields=["cls"])], length=10)):
        alone, threads = (make_loader(dataset, batch_size=4, threads=n) for n in (0, 3))
        for _ in range(2):
            assert list(map(listed, threads)) == list(map(listed, alone))


def test_order_is_kept_when_later_batches_finish_first():
    third_is_read = threading.Event()

    def on_read(number):
        if number == 2:
            third_is_read.set()
        assert number or third_is_read.wait(10)

    loader = make_loader(Numbers(6, on_read), batch_size=1, shuffle=False, threads=2)
    assert [int(batch) for batch in loader] == list(range(6))


@pytest.mark.parametrize(("options", "ahead"), [({}, 6), ({"prefetch_factor": 1}, 3)])
def test_it_reads_ahead_so_far_and_no_further(options, ahead):
    reads = threading.Semaphore(0)
    dataset = Numbers(1000, lambda _: reads.release())
    batches = iter(make_loader(dataset, batch_size=1, threads=3, **options))
    next(batches)
    assert all(reads.acquire(timeout=10) for _ in range(1 + ahead))
    assert not reads.acquire(timeout=0.05)


def test_an_error_comes_in_its_turn_and_the_caller_may_go_on(tmp_path):
    dataset = IndexedShardDataset(rulers(tmp_path / "a.tar", range(12), bad=[2]))
    batches = iter(make_loader(dataset, batch_size=1, shuffle=False, threads=2))
    assert [int(batch["cls"]) for batch in islice(batches, 2)] == [0, 1]
    with pytest.raises(DecodeError) as raised:
        next(batches)
    assert (raised.value.key, loader_threads()) == ("002", [])
    assert [int(batch["cls"]) for batch in batches] == list(range(3, 12))


def test_an_interrupt_while_waiting_loses_no_batch(monkeypatch):
    def interrupt(futures):
        raise KeyboardInterrupt

    loader = make_loader(range(4), batch_size=1, shuffle=False, threads=2)
    batches = iter(loader)
    with monkeypatch.context() as patch:
        patch.setattr("tdfs.loading.threads.wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    assert (int(next(batches)), loader.state_dict()["delivered"]) == (0, 1)


def test_stop_iteration_from_a_dataset_does_not_end_the_epoch():
    dataset = Numbers(9, lambda number: number == 4 and next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration was raised"):
        list(make_loader(dataset, batch_size=1, shuffle=False, threads=2))


@pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")
@pytest.mark.slow
def test_no_thread_is_left_behind():
    loader = make_loader(Numbers(100), batch_size=2, threads=3)
    batches = iter(loader)
    assert len(list(islice(batches, 50))) == 50
    assert not loader_threads()

    for _ in loader:
        assert loader_threads()
        break
    assert not loader_threads()

    with pytest.raises(ZeroDivisionError):
        [1 / 0 for _ in map(len, loader)]
    gc.collect()
    assert not loader_threads()

    cycle = [iter(loader)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert not loader_threads()


def test_torch_has_one_core_in_each_thread_and_keeps_its_setting_elsewhere():
    inside, later = set(), []
    torch.set_num_threads(2)
    try:
        dataset = Numbers(8, lambda _: inside.add(torch.get_num_threads()))
        list(make_loader(dataset, batch_size=1, threads=2))
        thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert (inside, later, torch.get_num_threads()) == ({1}, [2], 2)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"persistent_workers": True},
        {"worker_init_fn": print},
        {"multiprocessing_context": "fork"},
        {"timeout": 5},
        {"prefetch_factor": 0},
        *({"threads": threads} for threads in (-1, 1.5, True, "2")),
    ],
    ids=str,
)
def test_options_that_do_not_fit_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_loader(range(4), batch_size=2, **{"threads": 2, **options})
