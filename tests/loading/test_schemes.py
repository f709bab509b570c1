"""make_loader with weights=, bucket_by= and batch_limit=."""

import json
import pickle
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, Subset

from tdfs import (
    CheckpointError,
    DecodeError,
    IndexedShardDataset,
    TdfsWarning,
    build_index,
    make_loader,
    mix,
)
from tests.support.shards import write_tar

COUNT = 60
SECONDS = np.array([1 + n * 37 % 59 / 2 for n in range(COUNT)])
SHAPES = np.array([("wide", "tall", "square", "wide")[n % 4] for n in range(COUNT)])
POOLED = [
    {"bucket_by": SHAPES},
    {"batch_limit": [(SECONDS, 60)]},
    {"bucket_by": SHAPES, "batch_limit": [(SECONDS, 25)]},
]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder, members = tmp_path_factory.mktemp("clips"), {}
    for n in range(COUNT):
        facts = {"seconds": SECONDS[n], "shape": SHAPES[n], "gappy": None if n in (7, 9) else 1}
        members |= {f"{n:03}.cls": b"%d" % n, f"{n:03}.json": json.dumps(facts).encode()}
    write_tar(folder / "clips.tar", members)
    index = build_index(folder, columns={name: f"json.{name}" for name in facts})
    return IndexedShardDataset(index, fields=["cls"])


def numbers(length=COUNT, **options):
    """A loader whose batches are lists of sample numbers."""
    return make_loader(range(length), collate_fn=list, **{"batch_size": 4} | options)


def read(batches):
    return [batch["cls"].tolist() for batch in batches]


def flat(batches):
    return [number for batch in batches for number in batch]


def run_job(state, count, steps, **options):
    """The batches of all ranks, step by step, and where they are."""
    loaders = [numbers(num_replicas=count, rank=rank, **options) for rank in range(count)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    parts = [list(islice(loader, steps)) for loader in loaders]
    if options.get("pad", True):
        assert len(set(map(len, parts))) == 1
    if not state and steps is None:
        assert list(map(len, parts)) == list(map(len, loaders))
    state = loaders[0].state_dict()
    assert all(loader.state_dict() == state for loader in loaders)
    return [part[at] for at in range(len(parts[0])) for part in parts if at < len(part)], state


sizes = st.integers(0, 70) | st.floats(0, 70) | st.integers(1, 12).map(lambda n: 60 / n)
tables = st.lists(st.tuples(st.integers(-1, 1), sizes, st.integers(0, 9)), max_size=80)


@given(tables, st.integers(1, 14), st.booleans())
def test_batches_and_their_replacements_keep_to_buckets_and_limits(table, batch_size, shuffle):
    buckets, seconds, words = np.array(table).reshape(-1, 3).T
    limits = [(seconds, 60), (words, 40)]
    options = {"bucket_by": buckets, "batch_limit": limits, "batch_size": batch_size}
    loader, replacements = numbers(len(table), shuffle=shuffle, **options), {}

    def fits(batch):
        within = all(values[batch].max() * len(batch) <= limit for values, limit in limits)
        return len(set(buckets[batch])) == 1 and (within or len(batch) == 1)

    for epoch in range(2):
        loader.set_epoch(epoch)
        batches = pickle.loads(pickle.dumps(list(loader.batch_sampler)))
        assert len(batches) == len(loader)
        assert sorted(flat(batches)) == list(range(len(table)))
        for batch in batches:
            assert fits(batch)
            assert len(batch) <= batch_size
            assert (batch.replacements.shape, batch.replacements.dtype) == (
                (len(batch), 4),
                np.int64,
            )
            for at, row in enumerate(batch.replacements.tolist()):
                assert replacements.setdefault(batch[at], row) == row
                others = [other for other in row if other >= 0]
                assert len({batch[at], *others}) == len(others) + 1
                assert all(fits([*batch[:at], other, *batch[at + 1 :]]) for other in others)


@pytest.mark.parametrize("options", POOLED)
def test_every_sample_of_a_fair_bucket_has_a_stand_in(options):
    assert all((batch.replacements[:, 0] >= 0).all() for batch in numbers(**options).batch_sampler)


jobs = st.tuples(st.integers(1, 5), st.integers(0, 3))


@pytest.mark.parametrize("ending", [{"pad": False}, {"pad": True}, {"drop_last": True}], ids=str)
@given(st.sampled_from(POOLED), st.lists(jobs, max_size=3), st.integers(1, 40), st.booleans())
@pytest.mark.slow
def test_any_chain_of_jobs_reads_the_same_batches(ending, scheme, stopped, last, shuffle):
    options = {"shuffle": shuffle, **scheme, **ending}
    whole, seen, state = list(numbers(**options)), [], None
    for count, steps in [*stopped, (last, None)]:
        batches, state = run_job(state, count, steps, **options)
        seen += batches
        if state["epoch"]:
            break
    assert (state["epoch"], state["delivered"]) == (1, 0)
    assert seen[: len(whole)] == whole[: len(seen)]
    assert len(seen) - len(whole) < (count if ending.get("pad") else 1)
    assert len(whole) - len(seen) < (count if ending.get("drop_last") else 1)
    assert all(batch in whole for batch in seen)


@given(st.lists(st.tuples(jobs, st.integers(1, 4)), max_size=3), st.integers(1, 5))
def test_any_chain_of_jobs_makes_the_same_draws(stopped, last):
    seen, state = [], None
    for (count, steps), size in [*stopped, ((last, None), 3)]:
        batches, state = run_job(state, count, steps, weights=SECONDS, batch_size=size, pad=False)
        seen += flat(batches)
        if state["epoch"]:
            break
    assert Counter(seen) == Counter(flat(numbers(weights=SECONDS)))
    assert len(seen) == COUNT


@pytest.mark.parametrize(
    ("named", "given"),
    [
        ({"weights": "seconds"}, {"weights": torch.tensor(SECONDS, dtype=torch.bfloat16)}),
        ({"bucket_by": "shape"}, {"bucket_by": SHAPES.tolist()}),
        ({"batch_limit": {"seconds": 60}}, {"batch_limit": [(SECONDS, 60)]}),
    ],
)
def test_columns_resume_with_workers_as_arrays_do_without(named, given, dataset):
    plain = numbers(seed=3, **given)
    first, second = list(plain), list(plain)
    loader = make_loader(dataset, batch_size=4, seed=3, num_workers=1, **named)
    assert read(islice(loader, 3)) == first[:3]
    again = make_loader(dataset, batch_size=4, num_workers=2, persistent_workers=True, **named)
    again.load_state_dict(loader.state_dict())
    assert read(again) + read(again) == first[3:] + second


@pytest.mark.parametrize("options", POOLED)
def test_a_checkpoint_in_the_last_step_goes_on_with_the_next_epoch(options):
    loader, again = numbers(**options), numbers(**options)
    list(islice(loader, len(loader)))
    again.load_state_dict(loader.state_dict())
    again.set_epoch(0)
    assert list(again) == []
    assert list(again) == list(loader)


BAD = {3, 4, 8, 31}


def spoil(sample):
    if int(sample["cls"]) in BAD:
        raise DecodeError("it is spoiled")
    return sample


@pytest.mark.filterwarnings("ignore:.* a bad sample")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_sample_is_replaced_from_its_bucket_and_within_the_limit(workers, dataset):
    sturdy, replacements = dataset.map(spoil).on_error("replace", limit=1), {}
    loader = make_loader(sturdy, batch_size=4, num_workers=workers, **POOLED[2])
    plain = numbers(**POOLED[2])
    for _ in range(3):
        for batch, asked in zip(read(loader), plain, strict=True):
            assert set(SHAPES[batch]) == {SHAPES[asked[0]]}
            assert len(batch) == 1 or SECONDS[batch].max() * len(batch) <= 25
            for got, wanted in zip(batch, asked, strict=True):
                assert replacements.setdefault(wanted, got) == got
    assert {wanted for wanted, got in replacements.items() if wanted != got} == BAD
    assert BAD.isdisjoint(replacements.values())


@pytest.mark.filterwarnings("ignore:.* a bad sample")
@pytest.mark.parametrize("options", [*POOLED, {"weights": SECONDS}])
def test_skipping_bad_samples_keeps_the_count_of_batches(options, dataset):
    loader = make_loader(dataset.map(spoil).on_error("skip", limit=1), batch_size=4, **options)
    for batch, asked in zip(read(loader), numbers(**options), strict=True):
        sound = [number for number in asked if number not in BAD]
        assert batch == sound if sound else len(batch) > 0


def test_orders_are_pinned():
    assert list(islice(numbers(weights=SECONDS), 2)) == [[35, 54, 57, 33], [19, 50, 46, 6]]
    assert list(islice(numbers(**POOLED[0]), 2)) == [[30, 42, 14], [28, 4, 55, 20]]
    assert list(islice(numbers(**POOLED[1]), 3)) == [[42, 34, 58, 50], [32, 40, 24, 48], [3, 22]]
    assert numbers(**POOLED[2]).state_dict()["terms"] == {
        "batch_size": 4,
        "batch_limit": [25.0],
        "drop_last": False,
        "buckets or sizes": "1630601d0d2f8d630d029581",
    }
    assert numbers(weights=SECONDS).state_dict()["terms"] == {"weights": "6502a81ab75cc1e53721e5c1"}
    assert "terms" not in numbers().state_dict()


def test_draws_follow_the_weights():
    weights = np.tile([0, 1, 3, 0, 4], 4000) * 1e307
    loader = numbers(len(weights), weights=weights, batch_size=1000)
    first, second = np.array(flat(loader)), np.array(flat(loader))
    assert np.bincount(first % 5) / len(first) == pytest.approx([0, 1 / 8, 3 / 8, 0, 0.5], rel=0.05)
    assert (first == second).mean() < 0.01
    expected = (1 - np.exp(-np.tile([1, 3, 4], 4000) * 5 / 8)).sum()  # as independent draws give
    assert len(set(first)) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("limit", [60, 600])
@pytest.mark.slow
def test_batches_are_full_little_padded_and_new_in_each_epoch(limit):
    seconds = np.random.default_rng(0).uniform(1, 30, 10_000)
    loader = numbers(len(seconds), batch_size=256, batch_limit=[(seconds, limit)])
    first, second = list(loader), list(loader)
    padded = np.array([seconds[batch].max() * len(batch) for batch in first])
    assert seconds.sum() > 0.95 * padded.sum()
    assert padded.mean() > 0.8 * limit
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    assert abs(np.corrcoef(list(map(len, first)), range(len(first)))[0, 1]) < 0.2


def test_without_shuffle_the_largest_come_first_and_those_over_the_limit_alone():
    loader = numbers(7, batch_limit=[([30, 99, 30, 31, 20, 20, 20], 60)], shuffle=False)
    assert list(loader) == list(loader) == [[1], [3], [0, 2], [4, 5, 6]]


def test_a_million_samples_take_no_python_objects():
    seconds = np.random.default_rng(0).uniform(1, 30, 1_000_000)
    buckets = np.arange(len(seconds)) % 7
    tracemalloc.start()
    loader = numbers(len(seconds), bucket_by=buckets, batch_limit=[(seconds, 60)])
    next(iter(loader))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * len(seconds)


def test_drop_last_leaves_full_batches_and_names_buckets_that_never_fill_one():
    with pytest.warns(TdfsWarning, match="leaves 3 samples out of every epoch") as caught:
        loader = numbers(13, bucket_by=[0] * 10 + [1] * 3, drop_last=True)
    assert caught[0].filename == __file__
    epochs = [list(loader) for _ in range(6)]
    assert {tuple(map(len, epoch)) for epoch in epochs} == {(4, 4)}
    assert set(flat(flat(epochs))) == set(range(10))
    assert sorted(flat(numbers(drop_last=True, **POOLED[1]))) == list(range(COUNT))


def test_unrounded_buckets_are_warned_of():
    with pytest.warns(TdfsWarning, match="200 different values"):
        numbers(200, bucket_by=np.linspace(0.5, 2, 200))


@pytest.mark.parametrize(
    "values",
    [
        [np.nan, 0.5, np.nan, 0.5],
        np.array([None, "a", float("nan"), "a"], object),
        np.array([1, "1", 1.0, "1"], object),
        [2**40, 0, 2**40, 0],
        [True, False, True, False],
    ],
    ids=str,
)
def test_any_values_make_buckets(values):
    assert sorted(map(sorted, numbers(4, bucket_by=values))) == [[0, 2], [1, 3]]


def test_columns_reach_through_dicts_and_torchs_wrappers(dataset):
    parts = dataset.split(train=0.7, val=0.3)
    parts["joined"] = Subset(parts["val"], [4, 1]) + parts["train"]
    for name, loader in make_loader(parts, batch_size=4, bucket_by="shape").items():
        batches = read(loader)
        assert len(set(flat(batches))) == len(parts[name])
        assert all(len(set(SHAPES[batch])) == 1 for batch in batches)


@pytest.mark.parametrize("options", [{"weights": "seconds"}, {"bucket_by": "shape"}], ids=str)
def test_an_empty_view_gives_no_batches(options, dataset):
    assert list(make_loader(dataset.where("0"), batch_size=2, **options)) == []


@pytest.mark.parametrize(
    ("saved", "changed", "message"),
    [
        (POOLED[0], {"batch_size": 5}, "batch_size=4, not 5"),
        (POOLED[0], {"drop_last": True}, "drop_last=False, not True"),
        (POOLED[0], {"bucket_by": np.roll(SHAPES, 1)}, "other buckets or sizes"),
        (POOLED[0], {"bucket_by": None}, "another choice"),
        (POOLED[1], {"batch_limit": [(SECONDS, 61)]}, r"batch_limit=\[60.0\], not \[61.0\]"),
        (POOLED[1], {"batch_limit": [(SECONDS[::-1], 60)]}, "other buckets or sizes"),
        ({"weights": SECONDS}, {"weights": SECONDS + 1}, "other weights"),
        ({}, {"weights": SECONDS}, "another choice"),
    ],
)
def test_options_change_only_between_epochs(saved, changed, message):
    loader, other = numbers(**saved), numbers(**saved | changed)
    next(iter(loader))
    with pytest.raises(CheckpointError, match=message):
        other.load_state_dict(loader.state_dict())
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert (other.epoch, len(list(other))) == (1, len(other))


def with_sample_5(value):
    return np.where(np.arange(COUNT) == 5, value, 1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": with_sample_5(-1)}, r"sample 5 \('005' in clips.tar\) has -1.0"),
        ({"weights": with_sample_5(np.nan)}, "sample 5 .* has NULL or NaN"),
        ({"weights": with_sample_5(np.inf)}, "sample 5 .* has inf"),
        ({"weights": "shape"}, "sample 0 .* has 'wide' in the column shape"),
        ({"weights": np.zeros(COUNT)}, "all 0"),
        ({"weights": [1, 2]}, r"60 samples, not the shape \(2,\)"),
        ({"bucket_by": len}, "a column's name, or an array"),
        ({"batch_limit": {"gappy": 9}}, r"'007' .* NULL .* column gappy \(2 such samples"),
        ({"batch_limit": 60}, "columns and their limits"),
        ({"batch_limit": {}}, "columns and their limits"),
        ({"batch_limit": {"seconds": 0}}, "above 0"),
        ({"batch_limit": {"seconds": "60"}}, "a finite number"),
        ({"weights": "seconds", "shuffle": False}, "weights= cannot .* shuffle=False"),
    ],
)
def test_bad_options_are_refused_at_once(options, message, dataset):
    with pytest.raises((TypeError, ValueError), match=message):
        make_loader(dataset, batch_size=4, **options)


def test_datasets_that_the_values_cannot_describe_are_refused(dataset):
    with pytest.raises(TypeError, match="a mix has other samples in each epoch"):
        make_loader(mix([dataset]).map(str), batch_size=4, bucket_by=SHAPES)
    with pytest.raises(TypeError, match="belongs to one dataset"):
        make_loader({"a": dataset, "b": dataset}, batch_size=4, weights=SECONDS)
    with pytest.raises(TypeError, match="a range has no columns"):
        numbers(weights="seconds")


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_resumes_and_predicts(dataset, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.recorder import Recorder, trainer

    def loader():
        return make_loader(dataset, batch_size=8, batch_limit={"seconds": 60})

    assert isinstance(loader().sampler, DistributedSampler)  # or Lightning would split it again
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=5)
    whole, rest, plain = Recorder(), Recorder(), loader()
    batches = read(plain) + read(plain)
    trainer(max_epochs=2, callbacks=[saver]).fit(whole, loader())
    trainer(max_epochs=2).fit(rest, loader(), ckpt_path=tmp_path / "step=5.ckpt")
    assert (whole.seen, rest.seen) == (flat(batches), flat(batches[5:]))
    assert torch.cat(trainer().predict(Recorder(), loader())).tolist() == whole.seen[:COUNT]
    with pytest.raises(ValueError, match="limit_train_batches"):
        trainer(overfit_batches=2).fit(Recorder(), loader())
