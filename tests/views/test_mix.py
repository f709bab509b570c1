"""mix: proportions, evenness and resuming."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict
from torch.utils.data import DataLoader

from tdfs import IndexedShardDataset, ShardSampler, collate, make_loader, mix
from tests.support.compare import plain
from tests.support.shards import numbered_tar, rollout


@pytest.fixture
def pair(tmp_path):
    numbered_tar(tmp_path / "a.tar", range(30))
    numbered_tar(tmp_path / "b.tar", range(100, 107))
    return [IndexedShardDataset(tmp_path / name) for name in ("a.tar", "b.tar")]


def read(batches):
    return [number for batch in batches for number in batch["cls"].tolist()]


def unevenness(numbers, source):
    counts = Counter(numbers)
    return np.ptp([counts[number] for number in source])


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.001, 10)), min_size=1, max_size=4),
    st.integers(1, 200),
)
@pytest.mark.slow
def test_each_epoch_and_all_together_are_even_and_in_proportion(described, length):
    sources = [range(100 * at, 100 * at + size) for at, (size, _) in enumerate(described)]
    weights = [weight for _, weight in described]
    loader = make_loader(mix(sources, weights=weights, length=length), batch_size=64)
    epochs = [torch.cat(list(loader)).tolist() for _ in range(3)]
    assert list(map(len, epochs)) == [length] * 3
    for numbers in (*epochs, epochs[0] + epochs[1] + epochs[2]):
        for source, weight in zip(sources, weights, strict=True):
            drawn = sum(number in source for number in numbers)
            assert abs(drawn - len(numbers) * weight / sum(weights)) <= len(sources) / 2 + 1e-6
            assert unevenness(numbers, source) <= 1


def test_round_weights_are_met_exactly(pair):
    numbers = read([mix(pair, weights=[0.8, 0.2], length=100)[:]])
    assert sum(number < 100 for number in numbers) == 80
    assert numbers[:8] == [28, 5, 102, 10, 24, 9, 12, 105]


def test_by_default_each_sample_comes_once(pair):
    orders = [read([mix(pair, seed=seed)[:]]) for seed in (0, 1)]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == [*range(30), *range(100, 107)]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1, "persistent_workers": True}, {"batch_size": None, "collate_fn": dict}],
    ids=str,
)
def test_short_epochs_go_on_through_the_source(options, pair):
    short = mix([mix(pair[:1], length=6)], length=10).rename(key="__key__")
    sampler = ShardSampler(short)
    loader, seen = DataLoader(short, sampler=sampler, **options), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        numbers = [int(batch["cls"]) for batch in loader]
        assert numbers == [short.locate(index).row for index in sampler]
        seen += numbers
    assert sorted(seen) == list(range(30))


def test_it_resumes_with_another_world_size(pair):
    def job(count, state):
        mixed = mix(pair, weights=[2, 1], length=24)
        loaders = [
            make_loader(mixed, batch_size=2, num_replicas=count, rank=rank) for rank in range(count)
        ]
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(3)
        return loaders

    first = job(2, None)
    before = [number for loader in first for number in read(islice(loader, 3))]
    after = [number for loader in job(3, first[0].state_dict()) for number in read(loader)]
    assert sorted(before + after) == sorted(read(*job(1, None)))


def test_a_batch_is_its_samples_collated(pair, tmp_path, monkeypatch):
    rollout(5).save(tmp_path / "t.tdz")
    rows = IndexedShardDataset(tmp_path / "t.tdz")
    numbers, unlike = [9, 0, 4, 4, 7, 1], mix([pair[1], rows])
    assert isinstance(unlike[numbers], LazyStackedTensorDict)
    assert plain(unlike[numbers]) == plain(collate([unlike[number] for number in numbers]))
    alike = [mix(pair, weights=[1, 1]), mix([rows, rows.map_batches(lambda batch: -batch)])]
    expected = [plain(collate([mixed[number] for number in numbers])) for mixed in alike]
    assert [plain(next(iter(DataLoader(m, 6, sampler=numbers)))) for m in alike] == expected
    assert [plain(mixed[numbers]) for mixed in alike] == expected


def test_its_size_does_not_follow_its_length():
    mixed = mix([range(10**10), range(-(10**9), 0)], weights=[0.7, 0.3], length=10**15)
    numbers = mixed[-1000:]
    assert (int((numbers < 0).sum()), len(numbers.unique())) == (300, 1000)
    assert len(pickle.dumps(mixed)) < 2000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pair: mix([]), "needs a dataset"),
        (lambda pair: mix(pair[0]), "a list of datasets"),
        (lambda pair: mix(["shards/"]), "map-style datasets"),
        (lambda pair: mix(pair, weights=[1]), "2 datasets but 1 weights"),
        (lambda pair: mix(pair, weights=[1, float("nan")]), "finite"),
        (lambda pair: mix(pair, weights=[0, 0]), "above 0"),
        (lambda pair: mix([pair[0], []], weights=[1, 1]), "dataset 1 of the mix is empty"),
        (lambda pair: mix(pair, length=0), "length must be a positive"),
        (lambda pair: mix(pair).where("1"), "use where on its sources"),
        (lambda pair: ShardSampler(mix([*pair, range(3)]), window=2), "window= needs"),
    ],
)
def test_bad_mixes(make, message, pair):
    with pytest.raises((TypeError, ValueError), match=message):
        make(pair)


def test_weights_and_lengths_as_people_have_them():
    mixed = mix([[0], [1]], weights=torch.tensor([3.0, 1.0]), length=1e3)
    assert (len(mixed), int(mixed[:].sum())) == (1000, 250)
