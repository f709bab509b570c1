"""What goes into a .tdz is what `tensordict.load` and tdfs take out."""

import datetime
import zipfile

import numpy as np
import pytest
import tensordict
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensordict import LazyStackedTensorDict, NonTensorData, TensorDict

from tdfs import IndexedShardDataset, ShardWriter, TdfsError
from tests.support.compare import plain
from tests.support.shards import rollout
from tests.support.tdz_cases import CASES, all_dtypes
from tests.support.tools import run

UNWRITABLE_CASES = ("batch_zero_rows", "consolidated_not_a_zip", "keys_reserved")


def write(folder, samples, **options):
    with ShardWriter(folder / "a.tdz", **options) as writer:
        for sample in samples:
            writer.write(sample)
    return writer.paths[0]


def assert_holds(path, samples, allow_pickle=False):
    expected = list(map(plain, samples))
    loaded = tensordict.load(path, allow_pickle=allow_pickle)
    assert [plain(loaded[row]) for row in range(len(loaded))] == expected
    assert list(map(plain, IndexedShardDataset(path, allow_pickle=allow_pickle))) == expected
    return loaded


def test_rows_that_are_alike_make_a_plain_tensordict(folder):
    rows = rollout(50)
    path = write(folder, rows)
    assert plain(tensordict.load(path)) == plain(rows)
    run("unzip", "-t", path)
    with zipfile.ZipFile(path) as archive:
        leaves = [archive.read(name) for name in archive.namelist() if name.endswith(".memmap")]
    assert [path.read_bytes().index(leaf) % 64 for leaf in leaves] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(CASES) - set(UNWRITABLE_CASES)))
def test_every_kind_of_row_can_be_written_again(name, folder, tmp_path):
    CASES[name](tmp_path / "source.tdz")
    samples = list(IndexedShardDataset(tmp_path / "source.tdz", allow_pickle=True))
    allow_pickle = "pickle" in name
    assert_holds(write(folder, samples, allow_pickle=allow_pickle), samples, allow_pickle)


def test_ragged_rows_make_nested_tensors(folder):
    full = all_dtypes()[1]
    samples = [full.apply(lambda leaf, n=n: leaf[:n]).set("same", torch.ones(2)) for n in (1, 3, 2)]
    loaded = assert_holds(write(folder, samples), samples)
    assert (loaded["int64"].is_nested, loaded["same"].shape) == (True, (3, 2))


def test_rows_with_other_keys_make_a_lazy_stack(folder):
    samples = [TensorDict(a=torch.ones(2)), TensorDict(b=torch.ones(1), c="text"), TensorDict()]
    assert isinstance(assert_holds(write(folder, samples), samples), LazyStackedTensorDict)


TENSORS = st.builds(
    lambda shape, dtype, seed: (torch.rand(shape, generator=torch.manual_seed(seed)) * 99).to(
        dtype
    ),
    st.lists(st.integers(0, 2), max_size=2),
    st.sampled_from([torch.float32, torch.uint8]),
    st.integers(0, 9),
)
JSON = st.recursive(
    st.none() | st.integers(-9, 9) | st.text('a"é\n', max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)


@pytest.mark.slow
@given(
    st.sampled_from([TENSORS, JSON.map(NonTensorData)]).flatmap(
        lambda values: st.lists(
            st.fixed_dictionaries({"a": values}, optional={"a.shape": TENSORS}),
            min_size=1,
            max_size=3,
        )
    )
)
def test_any_rows_come_back(new_folder, rows):
    samples = [TensorDict(row) for row in rows]
    assert_holds(write(new_folder(), samples), samples)


def test_plain_values(folder):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    sample = {
        "__key__": "any.key/../at all",
        "int": 3,
        "float": 0.1,
        "bool": True,
        "huge": 1 << 70,
        "Text": "a\r\nb",
        "json": {"a": [1, None]},
        "obs": {"state": np.arange(2, dtype=">i2"), "name": "x"},
        "image": Image.fromarray(pixels),
    }
    expected = TensorDict(
        {
            "__key__": sample["__key__"],
            "int": torch.tensor(3),
            "float": torch.tensor(0.1, dtype=torch.float64),
            "bool": torch.tensor(True),
            "huge": NonTensorData(1 << 70),
            "Text": "a\r\nb",
            "json": NonTensorData({"a": [1, None]}),
            "obs": {"state": torch.arange(2, dtype=torch.int16), "name": "x"},
            "image": torch.from_numpy(pixels).permute(2, 0, 1),
        }
    )
    assert_holds(write(folder, [sample, dict(reversed(sample.items()))]), [expected] * 2)


def test_pickling_when_it_is_allowed(folder):
    values = [b"\0\xff", datetime.date(2020, 1, 2), {1: "a"}]
    path = write(folder, [{"v": value} for value in values], allow_pickle=True)
    assert_holds(path, [TensorDict(v=NonTensorData(value)) for value in values], allow_pickle=True)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"jpg": b"\xff"}, "'jpg'.*bytes.*allow_pickle"),
        ({"a": {1: "x"}}, "allow_pickle"),
        ({"a": np.array(["x"])}, "allow_pickle"),
        ({"shape": np.ones(1)}, "'shape'.*own metadata"),
        ({"obs": {"device": "cpu", "x": np.ones(1)}}, "'obs/device'.*own metadata"),
        ({"_type": 1}, "own metadata"),
        ({"meta.json": {"a": 1}}, "another file"),
        ({"x": 1, "x.memmap": "text"}, "another file"),
        ({"\udce9": 1}, "encode"),
        ({"png": Image.new("RGBA", (1, 1))}, "transparency"),
        (TensorDict(x=torch.ones(2), batch_size=[2]), "batch size has 1"),
    ],
)
def test_a_refused_sample_leaves_no_trace(sample, cause, folder):
    rows = rollout(2)
    with ShardWriter(folder / "a.tdz") as writer:
        writer.write(rows[0])
        with pytest.raises(TdfsError, match=rf"a\.tdz: sample 1: .*{cause}"):
            writer.write(sample)
        writer.write(rows[1])
    assert plain(tensordict.load(folder / "a.tdz")) == plain(rows)
