"""Joins, against dicts of what was written."""

import io
import pickle
import random
import tarfile

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler, Subset

from tdfs import (
    CheckpointError,
    IndexedShardDataset,
    QueryError,
    TdfsWarning,
    build_index,
    collate,
    make_loader,
    mix,
)
from tests.support.compare import plain
from tests.support.shards import rollout, write_samples, write_tar

ON_THE_RIGHT = random.Random(0).sample(range(0, 40, 2), 20)
MATCHED = list(range(0, 30, 2))


@pytest.fixture
def left(samples, folder):
    return IndexedShardDataset(build_index(folder, columns={"n": "cls"}))


@pytest.fixture
def right(tmp_path):
    written = [
        {"__key__": f"{n:06}", "npy": np.full(2, n), "json": {"score": -n, "word": f"w{n % 3}"}}
        for n in ON_THE_RIGHT
    ]
    shard = write_samples(tmp_path / "right" / "a.tar", written)
    return build_index(shard.parent, columns={"score": "json.score", "word": "json.word"})


@pytest.mark.parametrize("dicts", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("step", [lambda d: d, lambda d: d.map(lambda s: s)], ids=["lazy", "built"])
@pytest.mark.slow
def test_samples_gain_their_partners_fields(dicts, step, left, right):
    a, b = (
        IndexedShardDataset(i, as_dict=d) for i, d in zip((left.index, right), dicts, strict=True)
    )
    joined = step(a).join(step(b))
    batch = joined[:]
    assert batch["cls"].tolist() == batch["npy"][:, 0].tolist() == MATCHED
    assert [value["score"] for value in batch["json"]] == [-n for n in MATCHED]
    assert batch["__key__"] == [f"{n:06}" for n in MATCHED]
    again = collate(list(joined))
    assert (again["json"], again["npy"].tolist()) == (batch["json"], batch["npy"].tolist())
    assert (type(batch) is dict) == dicts[0]


def test_a_left_join_keeps_samples_with_no_partner(left, right):
    joined = left.join(right, how="left")
    assert ["npy" in sample for sample in joined[:4]] == [True, False, True, False]
    assert plain(joined[[1, 3]]) == plain(left[[1, 3]])
    assert joined.having("npy", "cls").column("n").tolist() == MATCHED
    assert joined.where("score IS NULL").column("n").tolist() == list(range(1, 30, 2))
    np.testing.assert_array_equal(joined.column("score")[:3], [0, np.nan, -2])
    assert joined.with_columns("word")[:3]["word"] == ["w0", None, "w2"]


def test_every_view_works_after_a_join(left, right):
    small = IndexedShardDataset(right).where("score > -20").rename(z="npy")
    joined = left.where("n > 2").join(small, prefix="r_").join(right.path.parent)
    assert joined.column("n").tolist() == list(range(4, 20, 2))
    view = pickle.loads(pickle.dumps(joined.where("r_word <> 'w0' AND n > 4 AND score < 0")))
    assert view.with_columns("r_score")[:]["r_score"].tolist() == [-8, -10, -14, -16]
    assert view.get("000010")["r_z"].tolist() == [10, 10]
    assert view.locate(1).key == "000010"
    for part in joined.split(a=0.5, b=0.5, by="r_word").values():
        assert len(part) == np.isin(joined.column("word"), part.column("word")).sum()
    windowed = make_loader(joined.to_tuple("cls", "r_z"), batch_size=8, window=1)
    ((cls, z),) = windowed
    assert cls.tolist() == z[:, 0].tolist()
    loader = DataLoader(joined, 4, sampler=DistributedSampler(joined, 2, 1, shuffle=False))
    assert next(iter(loader))["npy"][:, 0].tolist() == [6, 10, 14, 18]
    assert sorted(mix([view])[:]["r_z"][:, 0].tolist()) == [8, 10, 14, 16]
    nested = left.rename(keep=False, y="cls").join(joined, prefix="j_")
    assert nested.where("j_r_score = -6")[0]["j_r_z"].tolist() == [6, 6]


def test_keys_may_repeat_on_the_left_only(left, tmp_path):
    for name in ("a.tar", "b.tar"):
        write_tar(tmp_path / "twice" / name, {"000004.txt": name.encode()})
    twice = IndexedShardDataset(tmp_path / "twice")
    assert twice.join(left)[:]["cls"].tolist() == [4, 4]
    with pytest.raises(QueryError, match=r"'000004' is repeated .* of a.tar and row 0 of b.tar"):
        left.join(twice)
    assert left.join(twice.exclude([0]))[0]["txt"] == "b.tar"


def test_rows_join_by_shard_and_row(tmp_path):
    for name, rows in {"a": rollout(3), "b": rollout(3, first=10)}.items():
        (tmp_path / name).mkdir()
        rows.save(tmp_path / name / "0.tdz")
    batch = IndexedShardDataset(tmp_path / "a").join(tmp_path / "b", prefix="b_")[:]
    assert batch["b_obs", "state"].tolist() == rollout(3, first=10)["obs", "state"].tolist()


def test_lhotses_parallel_tars_join(public_data):
    folder = public_data / "lhotse"
    features = folder / "features.000000.tar"
    joined = IndexedShardDataset(folder / "recording.000000.tar").join(features)
    with tarfile.open(features) as archive:
        for sample in joined:
            stored = archive.extractfile(f"{sample['__key__']}.npy").read()
            np.testing.assert_array_equal(sample["npy"], np.load(io.BytesIO(stored)))
    assert len(joined) == 2


def test_bad_joins_are_refused(left, right, tmp_path):
    other = write_tar(tmp_path / "other.tar", {"4.txt": b""})
    for make, message in [
        (lambda: left.join(left), "already a field 'bin'; .* prefix="),
        (lambda: left.join(left.map(lambda s: s))[[3]], "'000003': join: .*already a field"),
        (lambda: left.join(right, how="outer"), "how must be"),
        (lambda: left.join(mix([left]), prefix="m"), "use join on its sources"),
        (lambda: left.join(Subset(left, [0])), "join needs keys"),
        (lambda: left.join(other), "like '000000' on the left, and on the right like '4'"),
        (lambda: left.to_tuple("cls").join(right)[0], "a tuple, which has no fields"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    with pytest.warns(TdfsWarning, match="no sample has a partner"):
        assert len(left.join(other, how="left")) == 30


def test_a_state_fits_only_the_same_two_sides(left, right):
    loader = make_loader(left.join(right, how="left"), batch_size=4, collate_fn=list)
    seen = [int(sample["cls"]) for sample in next(iter(loader))]
    resumed = make_loader(left.join(right, how="left"), batch_size=5, collate_fn=list)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + [int(s["cls"]) for batch in resumed for s in batch]) == list(range(30))
    for other in (left, left.join(IndexedShardDataset(right).exclude([0]), how="left")):
        with pytest.raises(CheckpointError):
            make_loader(other, batch_size=4).load_state_dict(loader.state_dict())


@pytest.mark.slow
def test_a_join_works_in_a_spawned_worker(left, right):
    view = IndexedShardDataset(left.index, as_dict=True).join(right).with_columns("word")
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    (batch,) = DataLoader(view.padded(npy=0).on_error("skip"), 15, **options)
    assert (type(batch), {type(key) for key in batch}) == (dict, {str})
    assert (batch["npy"][:, 0].tolist(), batch["word"][:2]) == (MATCHED, ["w0", "w2"])
