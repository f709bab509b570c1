"""make_loader: batches, and resuming that loses and repeats nothing."""

import json
import shutil
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

from tdfs import DecodeError, IndexedShardDataset, TdfsError, TdfsWarning, make_loader, mix
from tests.support.shards import numbered_tar, rollout, write_tar

SIZES = [7, 1, 12, 0, 9, 3, 11]
ALL = list(range(sum(SIZES)))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard, size in enumerate(SIZES):
        first = sum(SIZES[:shard])
        numbered_tar(folder / f"s-{shard}.tar", range(first, first + size))
    return IndexedShardDataset(folder, fields=["cls"])


def read(batches):
    return [number for batch in batches for number in batch["cls"].tolist()]


def resumed(dataset, state, **options):
    loader = make_loader(dataset, **{"batch_size": 4} | options)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def run_job(dataset, state, count, steps, **options):
    """All ranks take the same number of steps. Gives what they read and where they are."""
    loaders = [resumed(dataset, state, num_replicas=count, rank=r, **options) for r in range(count)]
    parts = [read(islice(loader, steps)) for loader in loaders]
    state = loaders[0].state_dict()
    assert all(loader.state_dict() == state for loader in loaders)
    return parts, state


jobs = st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(0, 3))


@pytest.mark.parametrize("ending", [{"pad": False}, {"pad": True}, {"drop_last": True}], ids=str)
@given(st.lists(jobs, max_size=3), jobs, st.sampled_from([None, 1, 3]), st.booleans())
@pytest.mark.slow
def test_any_chain_of_jobs_reads_an_epoch_once(ending, dataset, stopped, last, window, shuffle):
    seen, state = Counter(), None
    for count, size, steps in [*stopped, (*last[:2], None)]:
        options = {"batch_size": size, "window": window, "shuffle": shuffle, **ending}
        parts, state = run_job(dataset, state, count, steps, **options)
        seen.update(number for part in parts for number in part)
        if state["epoch"]:
            break
        assert state["delivered"] == len(seen) == seen.total()
    assert (state["epoch"], state["delivered"]) == (1, 0)
    repeated, lost = seen.total() - len(seen), len(ALL) - len(seen)
    assert repeated < (count if ending.get("pad") else 1)
    assert lost < (count * size if ending.get("drop_last") else 1)
    if ending != {"pad": False}:
        assert len(set(map(len, parts))) == 1


@pytest.mark.parametrize("window", [None, 2])
def test_the_same_world_size_goes_on_in_the_same_order(window, dataset):
    whole, _ = run_job(dataset, None, 3, None, window=window, seed=5)
    before, state = run_job(dataset, None, 3, 2, window=window, seed=5)
    after, _ = run_job(dataset, state, 3, None, window=window, batch_size=3)
    assert [a + b for a, b in zip(before, after, strict=True)] == whole


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_prefetched_batches_are_not_counted(persistent, dataset):
    workers = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": persistent}
    plain, loader = resumed(dataset, None), resumed(dataset, None, **workers)
    first, second = read(plain), read(plain)
    assert read(islice(loader, 2)) == first[:8]
    state = loader.state_dict()
    assert state["delivered"] == 8
    loader.load_state_dict(state)
    assert read(loader) + read(loader) == first[8:] + second


def test_resuming_reads_nothing_again(dataset):
    touched = []
    spy = dataset.map(lambda sample: touched.append(int(sample["cls"])) or sample)
    _, state = run_job(dataset, None, 1, 9)
    assert read(resumed(spy, state)) == touched
    assert len(touched) == len(ALL) - 36


def test_set_epoch_keeps_a_loaded_position_only_in_its_epoch(dataset):
    loader = resumed(dataset, None)
    loader.set_epoch(2)
    before = read(islice(loader, 3))
    same, other = (resumed(dataset, loader.state_dict()) for _ in range(2))
    same.set_epoch(2)
    other.set_epoch(3)
    assert same.epoch == 2
    assert len(same) == 11
    assert sorted(before + read(same)) == ALL
    assert read(same) == read(other)


@pytest.mark.parametrize("steps", [11, None], ids=["in the last step", "after the loop"])
@pytest.mark.parametrize("epochs", [[None], [1], [0, 1]], ids=str)
def test_a_checkpoint_at_an_epochs_end_goes_on_with_the_next(epochs, steps, dataset):
    loader = resumed(dataset, None)
    first = read(islice(loader, steps))
    again, after = resumed(dataset, loader.state_dict()), []
    assert again.epoch == 1
    for epoch in epochs:
        if epoch is not None:
            again.set_epoch(epoch)
        after += read(again)
    assert after == read(loader) != first
    loader.set_epoch(0)
    assert read(loader) == first


def test_a_new_iteration_starts_where_the_broken_one_did(dataset):
    before, state = run_job(dataset, None, 1, 3)
    for loader, expected in [(resumed(dataset, None), []), (resumed(dataset, state), before[0])]:
        next(iter(loader))
        assert sorted(expected + read(loader)) == ALL


def test_set_epoch_inside_the_loop_holds(dataset):
    loader = resumed(dataset, None)
    for _ in loader:
        loader.set_epoch(7)
    assert loader.state_dict()["epoch"] == 7


def test_a_batch_that_fails_counts_only_once_the_loop_goes_on(tmp_path):
    members = {f"{n}.cls": b"x" if n == 1 else b"%d" % n for n in range(4)}
    broken = IndexedShardDataset(write_tar(tmp_path / "a.tar", members))
    loader = make_loader(broken, batch_size=1, shuffle=False)
    batches = iter(loader)
    next(batches)
    with pytest.raises(DecodeError):
        next(batches)
    assert loader.state_dict()["delivered"] == 1
    assert read([next(batches)]) == [2]
    assert loader.state_dict()["delivered"] == 3


def test_a_state_outlives_a_move_and_a_rebuild(samples, folder, tmp_path):
    rollout(5).save(folder / "t.tdz")
    rollout(5).memmap(folder / "u")
    loader = make_loader(IndexedShardDataset(folder).where("row > 1"), batch_size=4, collate_fn=len)
    assert next(iter(loader)) == 4
    skipped = shutil.ignore_patterns("tdfs.sqlite", ".tdfs")
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=skipped, copy_function=shutil.copy)
    view = IndexedShardDataset(copy, decode=False).where("row >= 2")
    assert sum(resumed(view, loader.state_dict(), collate_fn=len)) == 3 * 8 + 2 * 3 - 4


def test_a_state_fits_only_its_own_data(tmp_path):
    numbered_tar(tmp_path / "a.tar", range(10))
    numbered_tar(tmp_path / "b.tar", range(10, 20))
    a, b = (IndexedShardDataset(tmp_path / name) for name in ("a.tar", "b.tar"))
    both = [IndexedShardDataset([tmp_path / f"{n}.tar" for n in names]) for names in ("ab", "ba")]
    datasets = [
        *(a, b, *both, a + b, range(10)),
        *(a.where("row < 5"), a.where("row >= 5"), Subset(a, [0, 1]), Subset(a, [1, 0])),
        *(both[0].split(x=0.5, y=0.5, seed=seed)["x"] for seed in (0, 1)),
        *(mix([a, b]), mix([b, a]), mix([a, b], seed=1), mix([a, b], weights=[1, 2])),
    ]
    loaders = [make_loader(data, batch_size=2) for data in datasets]
    for saved in loaders:
        for other in set(loaders) - {saved}:
            with pytest.raises(TdfsError, match="for another dataset"):
                other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"epoch": 1}, "has no 'dataset'"),
        (lambda state: [1], "not the state of a tdfs loader"),
        (lambda state: state | {"delivered": 44}, "damaged"),
        (lambda state: state | {"epoch": "1"}, "damaged"),
        (lambda state: state | {"shuffle": False}, "shuffle=False"),
    ],
)
def test_a_bad_state_is_refused(change, message, dataset):
    _, state = run_job(dataset, None, 1, 1)
    with pytest.raises(TdfsError, match=message):
        resumed(dataset, change(state))


def test_a_dict_of_views_gives_a_dict_of_loaders(dataset):
    loaders = make_loader(dataset.split(train=0.7, val=0.3), batch_size=5)
    assert list(loaders) == ["train", "val"]
    assert isinstance(loaders["val"], DataLoader)
    assert sorted(read(loaders["train"]) + read(loaders["val"])) == ALL


def test_an_empty_view_gives_no_batches(dataset):
    for window in (None, 2):
        assert list(make_loader(dataset.where("0"), batch_size=2, window=window)) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0]}, "its own sampler"),
        ({"in_order": False}, "in_order=False"),
        ({"batch_size": None}, "batch_size must be a positive integer"),
    ],
)
def test_bad_options(options, message, dataset):
    with pytest.raises((TypeError, ValueError), match=message):
        resumed(dataset, None, **options)


def test_starting_an_unfinished_epoch_again_and_again_is_warned_of(dataset, recwarn):
    loader = resumed(dataset, None)
    for epoch in range(4):
        loader.set_epoch(epoch)
        first = read(islice(loader, 2))
    assert read(islice(loader, 2)) == first
    assert not recwarn
    with pytest.warns(TdfsWarning, match="set_epoch"):
        next(iter(loader))
