"""ShardSampler, beside DistributedSampler and inside StatefulDataLoader."""

import tracemalloc
from collections import Counter
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tdfs import IndexedShardDataset, ShardSampler
from tests.support.shards import numbered_tars

PER_SHARD = 20


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    numbered_tars(folder, 24, PER_SHARD, size=1)
    return IndexedShardDataset(folder)


def ranks(data, count, **options):
    return [ShardSampler(data, num_replicas=count, rank=rank, **options) for rank in range(count)]


def shards_of(numbers):
    return {number // PER_SHARD for number in numbers}


@given(st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_unshuffled_it_is_distributed_sampler(length, count, drop_last):
    for rank, ours in enumerate(ranks(range(length), count, shuffle=False, drop_last=drop_last)):
        theirs = DistributedSampler(range(length), count, rank, False, drop_last=drop_last)
        assert list(ours) == list(theirs)
        assert (len(ours), ours.num_samples, ours.total_size) == (
            len(theirs),
            theirs.num_samples,
            theirs.total_size,
        )


@given(st.integers(0, 40) | st.integers(8000, 9000), st.integers(1, 7))
@pytest.mark.slow
def test_ranks_share_out_an_epoch(length, count):
    padded, exact, dropped = (
        [list(sampler) for sampler in ranks(range(length), count, **options)]
        for options in ({}, {"pad": False}, {"drop_last": True})
    )
    assert sorted(n for part in exact for n in part) == list(range(length))
    assert {n for part in padded for n in part} == set(range(length))
    assert set(map(len, padded)) == {-(-length // count)}
    assert set(map(len, dropped)) == {length // count}
    assert len({n for part in dropped for n in part}) == length - length % count


def test_each_seed_and_epoch_has_its_own_order():
    def order(seed, epoch):
        sampler = ShardSampler(range(50), seed=seed)
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler)
        return tuple(sampler)

    assert len({order(seed, epoch) for seed in range(4) for epoch in range(4)}) == 16


def test_orders_are_pinned(dataset):
    assert list(ShardSampler(range(10))) == [5, 0, 2, 3, 8, 9, 4, 6, 7, 1]
    assert list(islice(ShardSampler(dataset, num_replicas=2, rank=1, window=2), 6)) == [
        119,
        107,
        254,
        105,
        118,
        113,
    ]


def test_ten_billion_samples_take_no_memory():
    tracemalloc.start()
    sampler = ShardSampler(range(10**10), num_replicas=8, rank=3)
    first = list(islice(sampler, 10_000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 << 20
    assert len(sampler) == 10**10 // 8
    assert len(set(first)) == 10_000
    assert {number // 10**9 for number in first} == set(range(10))


@pytest.mark.parametrize("count", [1, 2, 5, 7])
@pytest.mark.parametrize("window", [1, 3, 100])
def test_a_window_keeps_a_rank_to_few_shards_of_its_own(window, count, dataset):
    parts = [list(sampler) for sampler in ranks(dataset, count, window=window)]
    assert {n for part in parts for n in part} == set(range(len(dataset)))
    assert len(set(map(len, parts))) == 1
    assert sum(len(shards_of(part)) for part in parts) <= 24 + count - 1
    for part in parts:
        last_use = {number // PER_SHARD: at for at, number in enumerate(part)}
        for at in range(len(part)):
            assert sum(last_use[shard] >= at for shard in shards_of(part[: at + 1])) <= window


def test_a_window_shuffles_shards_and_samples_anew(dataset):
    sampler = ShardSampler(dataset, window=4)
    first = list(sampler)
    sampler.set_epoch(1)
    assert len(shards_of(first[:PER_SHARD])) == 4
    assert shards_of(first[:80]) != shards_of(islice(sampler, 80))
    assert 200 < sum(a % PER_SHARD < b % PER_SHARD for a, b in pairwise(first)) < 260


def test_a_window_without_shuffle_gives_each_rank_a_run(dataset):
    parts = [list(sampler) for sampler in ranks(dataset, 2, window=1, shuffle=False)]
    assert parts == [list(range(240)), list(range(240, 480))]


def test_a_window_follows_the_shards_of_a_view(dataset):
    view = dataset.where("row < 5 AND shard != 's-3.tar'")
    shards = [view.locate(number).shard for number in ShardSampler(view, window=1)]
    assert Counter(len(set(shards[at : at + 5])) for at in range(0, len(shards), 5)) == {1: 23}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replicas": 2, "rank": 2}, "rank must be from 0 to 1"),
        ({"num_replicas": 0}, "num_replicas must be a positive"),
        ({"num_replicas": 2}, "rank= is needed"),
        ({"window": 0}, "window must be a positive"),
        ({"window": 2}, "window= needs an IndexedShardDataset"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        list(ShardSampler(range(9), **options))


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [0, 2, 5, "all"])
@pytest.mark.slow
def test_stateful_dataloader_resumes_it(taken, workers):
    def make():
        sampler = ShardSampler(range(37), num_replicas=2, rank=1)
        return StatefulDataLoader(range(37), 4, sampler=sampler, num_workers=workers)

    def epoch(number):
        sampler = make().sampler
        sampler.set_epoch(number)
        return list(sampler)

    def read(batches):
        return [number for batch in batches for number in batch.tolist()]

    loader, resumed = make(), make()
    loader.sampler.set_epoch(3)
    before = read(loader if taken == "all" else islice(iter(loader), taken))
    resumed.load_state_dict(loader.state_dict())
    assert before + read(resumed) == epoch(3) + (epoch(4) if taken == "all" else [])
    resumed.sampler.set_epoch(5)
    assert read(resumed) == epoch(5)
