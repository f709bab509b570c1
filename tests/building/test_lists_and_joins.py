"""Tables that match a column, give a sample several rows, or hold lists."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pycocotools.coco import COCO

from tdfs import Index, IndexedShardDataset, QueryError, TdfsWarning
from tests.support.published import write_coco
from tests.support.shards import write_tar
from tests.support.tools import tdfs

KEYS = ["a", "b", "c"]


@pytest.fixture
def index(tmp_path):
    write_tar(tmp_path / "data/0.tar", {f"{key}.cls": b"%d" % n for n, key in enumerate(KEYS)})
    return Index(tmp_path / "data")


@pytest.mark.parametrize("is_packed", [False, True])
def test_coco_as_pycocotools_reads_it(is_packed, tmp_path):
    write_coco(tmp_path)
    file, folder = (
        tmp_path / "coco/annotations/instances_train2017.json",
        tmp_path / "coco/train2017",
    )
    coco, theirs = json.loads(file.read_text()), COCO(file)
    index = Index(folder).attach(coco["images"], on="file_name", prefix="image_")
    index = index.attach(coco["annotations"], on="image_id", to="image_id", many=True)
    if is_packed:
        tdfs("pack", folder, tmp_path / "packed/%d.tar")
        index = Index(tmp_path / "packed")
    dataset = IndexedShardDataset(index, as_dict=True)
    for sample in dataset.with_columns("image_id", "bbox", "category_id", "segmentation"):
        objects = theirs.imgToAnns[int(sample["image_id"])]
        assert (sample["bbox"].dtype, sample["bbox"].shape) == (torch.float64, (len(objects), 4))
        assert sample["bbox"].tolist() == [one["bbox"] for one in objects]
        assert sample["category_id"].tolist() == [one["category_id"] for one in objects]
        assert sample["segmentation"] == [one["segmentation"] for one in objects]
    chosen = dataset.where("88 IN (SELECT value FROM json_each(category_id))")
    assert sorted(chosen.column("image_id")) == sorted(theirs.getImgIds(catIds=[88]))


def test_a_table_matches_a_field_also_in_later_shards(tmp_path):
    def write(name, tasks):
        pq.write_table(pa.table({"task": pa.array(tasks, "uint64")}), tmp_path / f"{name}.parquet")

    write("0", [7, 1 << 63, 7])
    tasks = [{"id": 7, "text": "push"}, {"id": 1 << 63, "text": "pull"}]
    Index(tmp_path).attach(tasks, on="id", to="task")
    write("1", [1 << 63, 3])
    with pytest.warns(TdfsWarning, match="1 new sample found no row"):
        dataset = IndexedShardDataset(tmp_path)
    assert dataset.column("text").tolist() == ["push", "pull", "push", "pull", None]


def test_a_table_follows_the_column_that_it_matches(index):
    index = index.attach({"key": KEYS, "group": [1, 1, 2]})
    index = index.attach({"id": [1.0, 2.0], "name": ["one", "two"]}, on="id", to="group")
    index = index.attach({"key": KEYS, "group": [2, 1, 1]})
    assert IndexedShardDataset(index).column("name").tolist() == ["two", "one", "one"]
    with pytest.raises(QueryError, match="no sample has one as its 'group'"):
        index.attach({"id": [5], "other": [1]}, on="id", to="group")
    with pytest.raises(QueryError, match="names no field"):
        index.attach({"id": [5], "other": [1]}, on="id", to="grup")


def test_many_rows_in_several_files(index, tmp_path):
    (tmp_path / "1.csv").write_text("key,caption\nb,first\na,only\n")
    (tmp_path / "2.csv").write_text("key,caption\nb,second\n")
    with pytest.raises(QueryError, match="many=True"):
        index.attach(tmp_path / "*.csv")
    dataset = IndexedShardDataset(index.attach(tmp_path / "*.csv", many=True), as_dict=True)
    assert dataset.with_columns("caption")[:]["caption"] == [["only"], ["first", "second"], []]


@pytest.mark.parametrize("form", ["tensor", "list of tensors", "half", "parquet"])
def test_embeddings_stay_arrays(form, index, tmp_path):
    values = torch.rand(3, 2, 4096, dtype=torch.float16 if form == "half" else torch.float32)
    table = {"key": KEYS[::-1], "vector": values.flip(0).requires_grad_()}
    if form == "list of tensors":
        table["vector"] = list(table["vector"])
    if form == "parquet":
        table["vector"] = pa.array(table["vector"].tolist(), pa.list_(pa.list_(pa.float32())))
        pq.write_table(pa.table(table), table := tmp_path / "vectors.parquet")
    before, after = index.path.stat().st_size, index.attach(table)
    assert after.path.stat().st_size - before < 1.1 * values.nbytes + 20_000
    dataset = IndexedShardDataset(after).with_columns("vector")
    assert (dataset[:]["vector"].dtype, dataset[1]["vector"].shape) == (values.dtype, (2, 4096))
    assert torch.equal(dataset[:]["vector"], values)
    assert np.array_equal(dataset.column("vector"), values)


@pytest.mark.parametrize("odd", [["x"], [1, None], [[1], [2, 3]], [-1, 1 << 63], {"a": 1}])
def test_a_column_with_other_lists_is_json(odd, index):
    rows = [{"key": key, "cell": cell} for key, cell in zip(KEYS, [[1, 2], [], odd], strict=True)]
    dataset = IndexedShardDataset(index.attach(rows), as_dict=True).with_columns("cell")
    assert list(map(json.loads, dataset[:]["cell"])) == [[1, 2], [], odd]


def test_tensors_in_rows_and_a_sample_with_none(index):
    rows = [{"key": key, "v": torch.arange(2000.0), "loss": torch.tensor(0.25)} for key in "ab"]
    with pytest.warns(TdfsWarning, match="1 sample found no partner"):
        dataset = IndexedShardDataset(index.attach(rows)).with_columns("v", "loss")
    assert (dataset[0]["v"].tolist(), dataset[0]["loss"]) == (list(range(2000)), 0.25)
    assert ["v" in sample for sample in dataset[[2, 0]]] == [False, True]


def test_a_table_matches_a_path_in_a_field(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.json": b'{"id": 4}'})
    index = Index(tmp_path).attach([{"id": 4, "name": "four"}], on="id", to="json.id")
    assert IndexedShardDataset(index).column("name").tolist() == ["four"]
