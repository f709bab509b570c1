"""Resuming with allow_growth=True, after shards have been added."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from tdfs import CheckpointError, IndexedShardDataset, make_loader, mix
from tests.support.shards import numbered_tar

SIZES = [40, 24, 0, 7, 1, 30]  # the second ends where a word of a subset does
VIEWS = [
    lambda data: data,
    lambda data: data.where("row % 3 = 1").map(lambda sample: sample),
    lambda data: data.where("number < 64 OR row = 20"),
    lambda data: data.split(train=0.6, val=0.4)["val"],
    lambda data: data.exclude(["000005"]).with_columns("row").on_error("skip"),
]
OPTIONS = [
    {},
    {"window": 2},
    {"weights": "size"},
    {"bucket_by": "shard"},
    {"batch_limit": {"row": 50}},
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard, size in enumerate(SIZES):
        first = sum(SIZES[:shard])
        numbered_tar(folder / f"s-{shard}.tar", range(first, first + size), size=shard + 1)
    return sorted(folder.glob("*.tar"))


@pytest.fixture(scope="module")
def stages(shards):
    """The dataset after each shard has arrived."""
    return [IndexedShardDataset(shards[: n + 1], fields=["cls"]) for n in range(len(shards))]


def read(batches):
    return [batch["cls"].tolist() for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def stopped(dataset, **options):
    loader = make_loader(dataset, batch_size=3, **options)
    next(iter(loader))
    return saved(loader)


@given(
    st.lists(st.integers(0, len(SIZES) - 1), min_size=3, max_size=3).map(sorted),
    st.sampled_from(VIEWS),
    st.sampled_from(OPTIONS),
    st.lists(st.integers(1, 3), min_size=3, max_size=3),
)
@pytest.mark.slow
def test_the_epoch_ends_as_it_would_have_and_the_next_has_the_new(
    stages, times, view, options, worlds
):
    def loader(time, world, state=None, **how):
        ranks = {"num_replicas": world, "rank": world - 1}
        made = make_loader(view(stages[time]), batch_size=2, **ranks, **options)
        if state:
            made.load_state_dict(state, **how)
        return made

    grown_state = plain_state = None
    for time, world in zip(times[:2], worlds, strict=False):
        grown = loader(time, world, grown_state, allow_growth=True)
        plain = loader(times[0], world, plain_state)
        assert read(islice(grown, 1)) == read(islice(plain, 1))
        grown_state, plain_state = saved(grown), saved(plain)
    grown = loader(times[2], worlds[2], grown_state, allow_growth=True)
    grown = loader(times[2], worlds[2], saved(grown))  # its own state needs no option
    if not plain_state["epoch"]:
        assert read(grown) == read(loader(times[0], worlds[2], plain_state))
    fresh = loader(times[2], worlds[2])
    fresh.set_epoch(1)
    assert saved(grown) == saved(fresh) | {"follows_end": True}
    assert read(grown) == read(fresh)


def test_a_released_state_may_grow():
    state = {
        "dataset": "d7745d0bca71c5e0d3a517db",
        "samples": 10,
        "seed": 0,
        "shuffle": True,
        "window": None,
        "epoch": 0,
        "delivered": 3,
        "legs": [],
        "follows_end": False,
    }
    old, grown = (make_loader(range(n), batch_size=3) for n in (10, 14))
    old.load_state_dict(state)
    assert old.state_dict() == state
    grown.load_state_dict(state, allow_growth=True)
    assert np.concatenate(list(grown)).tolist() == [3, 8, 9, 4, 6, 7, 1]
    assert sorted(np.concatenate(list(grown))) == list(range(14))


def test_another_epoch_has_the_new_samples_at_once(stages):
    loader = make_loader(stages[1], batch_size=3)
    loader.load_state_dict(stopped(stages[0]), allow_growth=True)
    loader.set_epoch(4)
    assert sum(map(len, loader)) == 64


def test_a_concatenation_grows_at_its_end(stages):
    state = stopped(stages[1] + stages[0])
    for parts in ([stages[1], stages[3]], [stages[1], stages[0], stages[0]]):
        loader = make_loader(ConcatDataset(parts), batch_size=3)
        loader.load_state_dict(state, allow_growth=True)
        assert sum(map(len, loader)) == 64 + 40 - 3
    with pytest.raises(CheckpointError, match="not the first 104"):
        make_loader(stages[3] + stages[0], batch_size=3).load_state_dict(state, allow_growth=True)


def test_the_left_side_of_a_join_may_grow(shards, stages):
    right = IndexedShardDataset(shards, fields=["bin"]).where("row < 6")
    loader = make_loader(stages[3].join(right), batch_size=3)
    loader.load_state_dict(stopped(stages[1].join(right)), allow_growth=True)
    assert [sum(map(len, loader)) for _ in range(2)] == [12 - 3, 18]


def test_anything_but_growth_is_refused(shards, stages, tmp_path):
    numbered_tar(tmp_path / "other.tar", range(100, 124), size=2)
    old = stages[1]
    for before, after, message in [
        (old, stages[0], "has only 40"),
        (old, IndexedShardDataset([shards[0], shards[3], shards[1]]), "not the first 64"),
        (old, IndexedShardDataset([shards[0], tmp_path / "other.tar", shards[3]]), "not the first"),
        (old.where("row < 5"), stages[3].where("row BETWEEN 1 AND 5"), "not the first 10"),
        (mix([old]), mix([stages[3]]), "which samples of mix.* are new"),
    ]:
        loader = make_loader(after, batch_size=3)
        with pytest.raises(CheckpointError, match=f"{message}.*--order arrival"):
            loader.load_state_dict(stopped(before), allow_growth=True)
        assert loader.state_dict() == make_loader(after, batch_size=3).state_dict()


def test_growth_must_be_allowed_and_leave_the_old_weights(stages):
    state = stopped(stages[0], weights=np.arange(40))
    loader = make_loader(stages[1], batch_size=3, weights=np.arange(64) + 1)
    with pytest.raises(CheckpointError, match="pass allow_growth=True"):
        loader.load_state_dict(state)
    with pytest.raises(CheckpointError, match="other weights"):
        loader.load_state_dict(state, allow_growth=True)
