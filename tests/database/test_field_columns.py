"""The scalar fields of rows are columns, with nothing declared."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict

from tdfs import IndexedShardDataset, QueryError, build_index, make_loader
from tests.support.tools import tdfs

TABLE = pa.table(
    {
        "episode_index": np.arange(40) // 7,
        "Lang": [["en", "de", None][n % 3] for n in range(40)],
        "id": pa.array([2**64 - 1 - n * 2**58 for n in range(40)], pa.uint64()),
        "meta": [{"score": n / 40} for n in range(40)],
        "ok": [[True, False, None][n % 3] for n in range(40)],
        "Änderung": np.arange(40),
        "day": [datetime.date(2024, 1, 1 + n % 28) for n in range(40)],
    }
)


@pytest.fixture
def dataset(folder):
    for part in range(2):
        pq.write_table(TABLE.slice(20 * part, 20), folder / f"{part}.parquet", row_group_size=8)
    return IndexedShardDataset(folder)


@pytest.mark.parametrize(
    ("condition", "mask"),
    [
        ("episode_index < 3", pc.less(TABLE["episode_index"], 3)),
        ("lang = 'de'", pc.equal(TABLE["Lang"], "de")),
        ("Änderung < 3", np.arange(40) < 3),
        ("lang IS NULL", pc.is_null(TABLE["Lang"])),
        (f"id = {2**64 - 1}", np.arange(40) == 0),
        ('"meta.score" >= 0.5 AND "meta/score" < 0.6', np.arange(40) // 4 == 5),
        ("day > '2024-01-26'", pc.greater(TABLE["day"], datetime.date(2024, 1, 26))),
    ],
)
def test_where(condition, mask, dataset):
    expected = [n for n, is_kept in enumerate(pa.array(mask).to_pylist()) if is_kept]
    assert dataset.where(condition).column("number").tolist() == expected


def test_everything_that_takes_a_column(dataset, folder):
    for name in ("id", "Lang", "episode_index"):
        assert dataset.column(name).tolist() == TABLE[name].to_pylist()
    assert dataset.with_columns(language="lang")[[4, 0]]["language"] == ["de", "en"]
    for batch in make_loader(dataset, batch_size=8, bucket_by="episode_index"):
        assert len(batch["episode_index"].unique()) == 1
    assert tdfs("sql", folder, "SELECT max(episode_index) AS n FROM samples").out == "n\n5\n"
    with pytest.raises(QueryError, match="lang holds text"):
        dataset.where("lang > 3")
    with pytest.raises(QueryError, match="day holds text"):
        dataset.where("day > 2023")
    np.testing.assert_array_equal(dataset.column("ok"), TABLE["ok"].cast(pa.int8()).to_numpy())
    assert IndexedShardDataset(folder, labels="episode_index").classes == list(range(6))


def test_a_tensordicts_text_and_single_values(folder):
    done = torch.tensor([[False], [True]])
    TensorDict({"task": "pick", "next": {"done": done}}, [2]).save(str(folder / "a.tdz"))
    dataset = IndexedShardDataset(folder)
    assert dataset.where('"next.done"').column("row").tolist() == [1]
    with pytest.raises(QueryError, match="task holds text"):
        dataset.where("task > 1")


def test_the_fields_of_both_sides_of_a_join(dataset, folder):
    joined = IndexedShardDataset(folder, fields=["id"]).join(dataset.where("ok"), prefix="r_")
    assert joined.where("r_episode_index = 1").column("r_id").tolist() == [
        TABLE["id"][n].as_py() for n in (9, 12)
    ]
    assert sum(map(len, joined.split(a=0.5, b=0.5, by="r_lang").values())) == 14
    assert "r_id" not in joined.to_pandas()


def test_a_declared_column_comes_first(dataset, folder):
    index = build_index(folder, columns={"lang": "episode_index"})
    assert len(IndexedShardDataset(index).where("lang = 0")) == 7


def test_a_field_with_a_built_in_name_is_never_mistaken(folder):
    TensorDict({"size": torch.tensor([1, 9000])}, [2]).save(str(folder / "a.tdz"))
    with pytest.raises(QueryError, match="columns="):
        IndexedShardDataset(folder).where("SIZE > 2")
    with pytest.raises(QueryError, match="columns="):
        IndexedShardDataset(folder).split(a=0.5, b=0.5, by="size")
    with pytest.raises(QueryError, match="columns="):
        build_index(folder).sql("SELECT key FROM samples WHERE size > 2")
    index = build_index(folder, columns={"own_size": "size"})
    assert len(IndexedShardDataset(index).where("own_size > 2")) == 1


def test_a_field_or_an_array_called_true_is_never_taken_for_1(dataset, tmp_path):
    pq.write_table(pa.table({"true": [0, 1], "pred": [0, 0]}), tmp_path / "a.parquet")
    for view in IndexedShardDataset(tmp_path / "a.parquet"), dataset.with_columns(true=np.ones(40)):
        with pytest.raises(QueryError, match="an SQL keyword"):
            view.where("true = 0")
