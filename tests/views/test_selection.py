"""`select`, `exclude`, `split(by=)`, `with_columns` and `get` of several keys."""

import json
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tdfs import (
    IndexedShardDataset,
    QueryError,
    SampleKeyError,
    TdfsWarning,
    build_index,
    collate,
    make_loader,
    mix,
)
from tests.support.compare import plain
from tests.support.shards import numbered_tar, rollout, write_tar


@pytest.fixture
def dataset(samples, folder):
    return IndexedShardDataset(build_index(folder, columns={"n": "cls"}))


def with_values(folder, name, values, first=0):
    members = {f"{first + n}.json": json.dumps({"v": v}).encode() for n, v in enumerate(values)}
    write_tar(folder / name, members)
    return IndexedShardDataset(build_index(folder, columns={"v": "json.v"}))


@pytest.mark.parametrize(
    "which",
    [
        [7, 1, 1, -1],
        np.array([14, 7, 1]),
        torch.tensor([1, 7, 14]),
        {1, 7, 14},
        np.isin(np.arange(15), [1, 7, 14]),
        ["000028", "000002", "000014", "000003"],
        np.array(["000028", "000002", "000014"]),
        {"000028", "000002", "000014"},
        ["\ufeff000028\r\n", "000002\n", "000014"],
    ],
)
def test_select_and_exclude_keep_the_order_of_the_view(which, dataset):
    even = dataset.where("n % 2 = 0").rename(y="cls")
    assert even.select(which)[:]["y"].tolist() == [2, 14, 28]
    assert even.exclude(which)[:]["y"].tolist() == [
        n for n in range(0, 30, 2) if n not in (2, 14, 28)
    ]


def test_what_select_cannot_find_is_named(dataset):
    assert (len(dataset.select([])), len(dataset.exclude([])), len(dataset.select(3))) == (0, 30, 1)
    assert len(dataset.exclude(["000001", "gone"])) == 29
    with pytest.warns(TdfsWarning, match="1 key given to select, such as 'gone'"):
        assert len(dataset.select(["000001", "gone"])) == 1
    with pytest.warns(TdfsWarning, match="exclude, such as '1'"):
        assert len(dataset.exclude(["1"])) == 30
    for which, kind in [
        ("1", SampleKeyError),
        ([30], IndexError),
        ([True], IndexError),
        (["000001", 2], TypeError),
        ([2, "000001"], TypeError),
        ([0.5], TypeError),
    ]:
        with pytest.raises(kind):
            dataset.select(which)


def test_rows_are_selected_by_shard_and_row(tmp_path):
    rollout(70_000).select("step").save(tmp_path / "a.tdz")
    rows = IndexedShardDataset(tmp_path / "a.tdz")
    assert rows.select(["a.tdz/69999", "a.tdz/4"])[:]["step"].tolist() == [4, 69_999]
    most = rows.exclude([0]).with_columns(twice=np.arange(1, 70_000) * 2).exclude([1])
    assert most.column("twice").tolist() == [2, *range(6, 140_000, 2)]


def test_get_gives_a_batch_in_the_order_asked(dataset):
    view = dataset.where("n > 3")
    assert view.get(["000020", "000004", "000020"])["cls"].tolist() == [20, 4, 20]
    with pytest.raises(SampleKeyError, match="not in this view"):
        view.get(["000020", "000001"])
    with pytest.raises(TypeError, match="which are text"):
        view.get([4])


def parts_by_key(dataset, **options):
    parts = dataset.split(a=0.7, b=0.3, **options)
    assert sum(map(len, parts.values())) == len(dataset)
    return {int(key): name for name, part in parts.items() for key in part.column("key")}


@pytest.mark.filterwarnings("ignore:.*the column v holds")
def test_a_value_keeps_its_part_in_any_shard_and_type(folder):
    before = parts_by_key(with_values(folder, "m.tar", range(200)), by="v")
    assert 120 < list(before.values()).count("a") < 160
    with_values(folder, "a.tar", map(float, range(200)), first=200)
    grown = with_values(folder, "z.tar", map(str, range(200)), first=400)
    assert parts_by_key(grown, by="v") == {key: before[key % 200] for key in range(600)}
    assert parts_by_key(grown, by="v", seed=1) != parts_by_key(grown, by="v")
    by_array = grown.with_columns(group=np.arange(600) % 200)
    assert parts_by_key(by_array, by="group") == parts_by_key(grown, by="v")
    assert all(
        map(len, grown.split(a=0.5, b=0.5, by="v")["a"].split(c=0.5, d=0.5, by="v").values())
    )


@pytest.mark.filterwarnings("ignore:.*the column v holds")
def test_the_hash_of_a_value_never_changes(folder):
    parts = parts_by_key(with_values(folder, "a.tar", [*range(10), 0.5, "é", 2**63]), by="v")
    assert "".join(parts[key] for key in range(13)) == "bbababaabaaab"


def test_samples_with_no_value_are_split_one_by_one(folder):
    dataset = with_values(folder, "a.tar", [None] * 50 + [1])
    by_value, alone = parts_by_key(dataset, by="v"), parts_by_key(dataset)
    assert [by_value[key] for key in range(50)] == [alone[key] for key in range(50)]


def test_by_is_always_a_column(dataset):
    with pytest.raises(TypeError, match="no part can be called 'by'"):
        dataset.split(by=0.5, a=0.5)
    with pytest.raises(QueryError, match="no such column"):
        dataset.split(a=1, by="speaker")


def test_every_column_is_a_field_as_it_is_in_the_index(folder):
    numbered_tar(folder / "a.tar", range(3))
    rollout(3).save(folder / "b.tdz")
    (table := folder.parent / "t.csv").write_text("key,text,x\n000001,é,1\nb.tdz/2,it's,2\n")
    with pytest.warns(TdfsWarning):
        dataset = IndexedShardDataset(build_index(folder).attach(table), as_dict=True)
    names = ["number", "shard", "row", "key", "size", "text", "x"]
    view = pickle.loads(pickle.dumps(dataset.with_columns(*names).exclude([0])))
    for name in names:
        found = view[[4, 0, 2]][name]
        np.testing.assert_array_equal(found, dataset.column(name)[[5, 1, 3]])
    dataset = dataset.where("text IS NOT NULL")
    joined = dataset.join(dataset.rename(keep=False), prefix="r_")
    for name in names:  # these take the way of a batch's text
        assert [len(part) for part in joined.split(a=0.5, b=0.5, by=f"r_{name}").values()] == [
            len(part) for part in dataset.split(a=0.5, b=0.5, by=name).values()
        ]
    assert view[:]["text"] == ["é", None, None, None, "it's"]


def test_arrays_follow_their_samples_through_later_views(dataset):
    rows = torch.arange(40.0).reshape(20, 2)
    view = dataset.where("n >= 10").with_columns("n", name="key", pair=rows, half=np.arange(20) / 2)
    view = view.where("HALF >= 4 AND n % 2").select([0, 2])
    batch = view[:]
    assert (batch["n"].tolist(), batch["name"]) == ([19, 23], ["000019", "000023"])
    assert torch.equal(batch["pair"], rows[[9, 13]])
    assert plain(batch) == plain(collate([view[0], view[1]]))
    assert view.column("half").tolist() == [4.5, 6.5]


def test_a_sample_keeps_the_batch_dimensions_that_its_columns_have(tmp_path):
    TensorDict({"x": torch.zeros(4, 3)}, [4, 3]).save(tmp_path / "a.tdz")
    dataset = IndexedShardDataset(tmp_path / "a.tdz")
    assert dataset.with_columns(rtg=np.ones((4, 3)))[:2].batch_size == (2, 3)
    assert dataset.with_columns("row")[:2].batch_size == (2,)
    assert dataset.with_columns("key")[1].batch_size == ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda d: d.with_columns(), "takes the names of columns"),
        (lambda d: d.with_columns("nope"), "no such column"),
        (lambda d: d.with_columns(x=[1, 2]), "a row for each of the 30 samples"),
        (lambda d: d.with_columns(cls="n"), "already a field 'cls'"),
        (lambda d: d.with_columns("n").with_columns("n"), "already a field 'n'"),
        (lambda d: d.with_columns("n", n="row"), "two fields"),
        (lambda d: d.map(lambda s: s).with_columns(cls="n")[2], "'000002'.*already a field"),
        (lambda d: mix([d]).select([0]), "use select on its sources"),
    ],
)
def test_bad_columns_are_refused(make, message, dataset):
    with pytest.raises((TypeError, ValueError), match=message):
        make(dataset)


def test_a_state_fits_only_the_same_selection(dataset):
    state = make_loader(dataset.select([1, 2]), batch_size=1).state_dict()
    make_loader(dataset.select(["000002", "000001"]), batch_size=1).load_state_dict(state)
    with pytest.raises(ValueError, match="sample"):
        make_loader(dataset.select([1, 3]), batch_size=1).load_state_dict(state)
