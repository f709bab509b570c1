"""`window`, `weights` and buckets over a mix, and with each other."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import IndexedShardDataset, make_loader, mix


@pytest.fixture
def sources(folder):
    """A sample's `n` is 10,000 for each source, and 100 for each shard, and then its row."""
    for source, (shards, rows) in enumerate([(16, 80), (8, 30), (3, 7)]):
        (folder / str(source)).mkdir()
        for shard in range(shards):
            n = 10_000 * source + 100 * shard + np.arange(rows)
            table = pa.table({"n": n, "w": n % 3, "kind": n % 2})
            pq.write_table(table, folder / str(source) / f"{shard:02}.parquet")
    return [IndexedShardDataset(folder / str(source)) for source in range(3)]


def batches(loader, count=None):
    return [batch["n"].tolist() for batch in islice(loader, count)]


def flat(lists):
    return [n for own in lists for n in own]


def ranks(dataset, count, **options):
    options |= {"batch_size": 10, "num_replicas": count, "pad": False}
    return [make_loader(dataset, rank=rank, **options) for rank in range(count)]


def most_open_shards(numbers):
    """Of one source, each being open from its first sample to its last."""
    shards = [n // 100 for n in numbers]
    spans = [(shards.index(s), len(shards) - shards[::-1].index(s)) for s in set(shards)]
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_window_goes_through_each_source_from_epoch_to_epoch(is_nested, sources):
    a, b, c = sources
    mixed = mix([a, b, c], weights=[32, 6, 2], length=400)
    if is_nested:
        mixed = mix([mix([c, b], weights=[1, 3]), a], weights=[1, 4], length=400)
    loaders = ranks(mixed.map(lambda sample: sample), 2, window=2)
    epochs = [[flat(batches(loader)) for loader in loaders] for _ in range(4)]
    for own in flat(epochs):
        assert Counter(n // 10_000 for n in own) == {0: 160, 1: 30, 2: 10}
        first = [n for n in own if n < 10_000]
        assert first != sorted(first)
        assert most_open_shards(first) <= 2
        assert len({n // 100 for n in first}) <= 3
    seen = Counter(flat(flat(epochs)))
    assert [seen[n] for n in [*a.column("n"), *b.column("n")]] == [1] * (len(a) + len(b))
    assert {seen[n] for n in c.column("n")} == {3, 4}


@pytest.mark.parametrize(
    "options",
    [
        {"window": 2},
        {"window": 2, "shuffle": False},
        {"weights": "w"},
        {"bucket_by": "kind"},
        {"window": 2, "weights": "w"},
        {"window": 2, "bucket_by": "kind"},
        {"weights": "w", "batch_limit": {"w": 12}},
        {"window": 2, "weights": "w", "bucket_by": "kind"},
    ],
)
@pytest.mark.parametrize("is_mixed", [False, True])
def test_each_option_holds_and_resumes_on_other_ranks(options, is_mixed, sources):
    dataset = mix(sources[:2], weights=[0.7, 0.3], length=600) if is_mixed else sources[0]
    loaders = ranks(dataset, 2, seed=5, **options)
    for loader in loaders:
        loader.set_epoch(1)
    before = flat(batches(loader, 7) for loader in loaders)
    state = loaders[0].state_dict()
    rests = [batches(loader) for loader in ranks_at(state, dataset, 2, options)]
    others = [batches(loader) for loader in ranks_at(state, dataset, 3, options)]
    assert sorted(flat(flat(rests))) == sorted(flat(flat(others)))

    whole = flat(before + flat(rests))
    shares = Counter(n // 10_000 for n in whole)
    assert shares == ({0: 420, 1: 180} if is_mixed else {0: len(dataset)})
    if "weights" in options:
        weights = Counter(n % 3 for n in whole)
        assert not weights[0]
        assert 1.5 < weights[2] / weights[1] < 2.7
    else:
        assert len({n for n in whole if n < 10_000}) == shares[0]
    for batch in before + flat(rests):
        assert "bucket_by" not in options or len({n % 2 for n in batch}) == 1
        assert "batch_limit" not in options or max(n % 3 for n in batch) * len(batch) <= 12
    if "window" in options:
        assert most_open_shards([n for n in flat(rests[0]) if n < 10_000]) <= (4 if is_mixed else 2)


def ranks_at(state, dataset, count, options):
    loaders = ranks(dataset, count, **options)
    for loader in loaders:
        loader.load_state_dict(state)
    return loaders


def test_buckets_have_the_samples_of_the_mixs_own_epoch(sources):
    mixed = mix(sources, length=300)
    plain, bucketed = (make_loader(mixed, batch_size=8, bucket_by=by) for by in (None, "kind"))
    for _epoch in range(2):
        length, own = len(bucketed), batches(bucketed)
        assert (sorted(flat(own)), len(own)) == (sorted(flat(batches(plain))), length)
    with pytest.raises(TypeError, match="with_columns"):
        make_loader(mixed, batch_size=8, weights=np.ones(300))
