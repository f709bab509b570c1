"""TensorDict shards give what tensordict gives, or what was saved where it does not."""

import json
import shutil
import zipfile

import pytest
import tensordict
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

from indexer.storage import file_set
from tdfs import DecodeError, Index, IndexedShardDataset, TdfsError, build_index, collate
from tests.support import tdz_cases
from tests.support.compare import in_tree, on_disk, plain
from tests.support.shards import rollout
from tests.support.tools import run, unavailable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFUSED = ("consolidated_not_a_zip", "keys_reserved")
MISREAD_BY_TENSORDICT = (
    "keys_legacy_ambiguous", "oversized_leaf", "stack_equal_lists", "zip_top_folder", "zip_unicode",
)  # fmt: skip


def write_case(name, folder):
    if name.startswith("zip_") and not shutil.which("zip"):
        unavailable("zip is not installed")
    path = folder / f"{name}.tdz"
    return path, tdz_cases.CASES[name](path)


def rows_of(saved):
    return [saved[row] for row in range(len(saved))] if saved.batch_dims else [saved]


def assert_holds(source, expected):
    dataset = IndexedShardDataset(source, allow_pickle=True)
    assert [plain(sample) for sample in dataset] == [plain(row) for row in expected]
    if expected:
        order = [*reversed(range(len(expected)))] * 3  # enough rows for the gathered read
        batch = dataset[order]
        assert plain(batch) == plain(collate([dataset[row] for row in order]))
        assert [plain(batch[at]) for at in range(len(order))] == [plain(expected[r]) for r in order]


@pytest.mark.parametrize("is_forbidden", [False, True])
def test_a_batch_that_takes_the_kernel_several_copies(is_forbidden, folder, monkeypatch):
    if is_forbidden:  # as by a sandbox
        monkeypatch.setattr(file_set, "_copy_in_process", lambda *_: -1)
    saved = rollout(700), rollout(900, first=700)
    for number, shard in enumerate(saved):
        shard.save(folder / f"{number}.tdz")
    order = torch.randint(1600, (2500,), generator=torch.Generator().manual_seed(0))
    assert plain(IndexedShardDataset(folder)[order]) == plain(torch.cat(saved)[order])


@pytest.mark.parametrize("rows", [8, 341, 342, 512, 1023, 1024, 1025])
def test_a_kernel_copy_may_end_anywhere_in_a_tensor(rows, folder, monkeypatch):
    saved = rollout(2000)
    for number, shard in enumerate(saved.chunk(10)):
        shard.save(folder / f"{number}.tdz")
    order = torch.randperm(2000, generator=torch.Generator().manual_seed(0))[:rows]
    dataset = IndexedShardDataset(folder)
    dataset[::200]  # which opens every shard
    monkeypatch.delattr("os.pread")  # the way that a failed copy would fall back to
    assert plain(dataset[order]) == plain(saved[order])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(tdz_cases.CASES) - set(REFUSED)))
def test_every_layout(name, tmp_path):
    path, saved = write_case(name, tmp_path)
    oracle = saved if name in MISREAD_BY_TENSORDICT else tensordict.load(path, allow_pickle=True)
    assert_holds(path, rows_of(oracle))
    assert len(in_tree(path, view="samples")) >= len(rows_of(oracle))


@pytest.mark.parametrize("name", ["plain", "lazy_inside_plain", "nested_strided", "keys_odd_nodes"])
def test_memmap_directories(name, tmp_path, folder):
    path, _ = write_case(name, tmp_path)
    tensordict.unpack_memmap(path, folder / "saved")
    before = on_disk(folder / "saved")
    for source in (folder, folder / "saved"):
        assert_holds(source, rows_of(tensordict.load(path)))
        assert in_tree(source, "saved", view="raw") == before
    assert on_disk(folder / "saved") == before


@pytest.mark.parametrize("name", ["plain", "compressed_lzma", "zip_top_folder", "tensorclass_lazy"])
def test_the_raw_view_is_the_zip(name, tmp_path):
    path, _ = write_case(name, tmp_path)
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "out")
    assert in_tree(path, path.name, view="raw") == on_disk(tmp_path / "out")


def test_a_consolidated_file_is_refused_by_name(tmp_path):
    with pytest.raises(TdfsError, match="a consolidated TensorDict"):
        build_index(write_case("consolidated_not_a_zip", tmp_path)[0])


def test_a_key_that_tensordict_lost_is_an_error_unless_left_out(tmp_path):
    path, saved = write_case("keys_reserved", tmp_path)
    with pytest.raises(TdfsError, match=r"row 1, field 'shape'.*fields="):
        IndexedShardDataset(path)[1]
    assert plain(IndexedShardDataset(path, fields=["x"])[1]) == plain(saved.select("x")[1])


@pytest.mark.parametrize("name", ["nontensor_pickle", "stack_bytes_pickle"])
def test_pickles_need_leave(name, tmp_path):
    path, saved = write_case(name, tmp_path)
    with pytest.raises(DecodeError, match="allow_pickle=True"):
        IndexedShardDataset(path)[0]
    assert torch.equal(IndexedShardDataset(path, fields=["x"])[:]["x"], saved["x"])


def test_one_row_of_a_non_tensor_stack_is_read_alone(tmp_path):
    path, _ = write_case("stack_strings", tmp_path)
    assert json.loads(Index(path).read([2], fields=["text"])[0]["text"]) == "é☃"
    assert in_tree(path, "0/2", view="samples")["text.txt"] == "é☃".encode()


def test_a_nested_tensor_inside_one_sample(tmp_path):
    saved = TensorDict(ragged=tdz_cases.nested())
    saved.save(tmp_path / "a.tdz")
    assert plain(IndexedShardDataset(tmp_path / "a.tdz")[0]) == plain(saved)


def test_fields_reach_inside_lazy_stacks(tmp_path):
    path, saved = write_case("lazy_dim1_ragged", tmp_path)
    assert plain(IndexedShardDataset(path, fields=["v"])[1]) == plain(saved[1])
    assert list(Index(path).read([1])[0]) == ["0/v", "1/v", "2/v"]


def test_keys_with_slashes_stay_apart_from_nested_keys(tmp_path):
    saved = TensorDict({"a/b": torch.ones(1).byte(), ("a", "b"): torch.zeros(1).byte()}, [1])
    saved.save(tmp_path / "a.tdz")
    assert Index(tmp_path / "a.tdz").read([0]) == [{"a%2Fb": b"\1", "a/b": b"\0"}]


@pytest.mark.parametrize(
    ("batch", "length", "cursor", "rows"),
    [
        ([10], 4, 4, 4),
        ([10], 10, 3, 10),
        ([10, 2], 4, 4, 4),
        ([10, 2], 6, 3, 3),
        ([10, 2], 20, 1, 10),
    ],
)
def test_a_replay_buffer_has_only_its_valid_rows(batch, length, cursor, rows, folder):
    storage = TensorDict(x=tdz_cases.ramp(*batch, 3), batch_size=batch)
    storage.memmap(folder / "storage")
    metadata = {"metadata": {}, "is_pytree": False, "len": length}
    (folder / "storage" / "storage_metadata.json").write_text(json.dumps(metadata))
    (folder / "writer").mkdir()
    (folder / "writer" / "metadata.json").write_text(json.dumps({"cursor": cursor}))
    assert_holds(folder, rows_of(storage[:rows]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: (saved / "obs/state.memmap").unlink(), "obs/state.memmap is missing"),
        (lambda saved: shutil.rmtree(saved / "obs"), "obs/meta.json is missing"),
        (lambda saved: (saved / "step.memmap").write_bytes(b"12"), "has 2 bytes, but int64"),
        (lambda saved: (saved / "meta.json").write_text("{"), "meta.json is not valid JSON"),
    ],
)
def test_what_tensordict_would_drop_silently_is_an_error(damage, message, folder, tmp_path):
    rollout(4).memmap(folder / "saved")
    damage(folder / "saved")
    run("zip", "-qr", tmp_path / "a.tdz", ".", cwd=folder / "saved")
    for source in (folder, tmp_path / "a.tdz"):
        with pytest.raises(TdfsError, match=message):
            build_index(source)


@pytest.mark.parametrize(("completed", "rows"), [("this", 2), ("another", 4), (None, 4)])
def test_the_length_that_tensordict_0_16_records(completed, rows, folder):
    stack = lazy_stack([TensorDict(v=torch.tensor(n)) for n in range(4)])
    stack.memmap(folder / "saved")
    meta = folder / "saved" / "meta.json"
    recorded = {"num_members": 2, "save_id": "this", "_completed_save": completed}
    meta.write_text(json.dumps(json.loads(meta.read_text()) | recorded))
    assert_holds(folder, rows_of(stack)[:rows])


@pytest.mark.parametrize(
    "holding",
    [
        lambda stack: TensorDict(inner=stack),
        lambda stack: lazy_stack([stack, stack.clone()]),
        lambda stack: lazy_stack([tdz_cases.Sample(x=row["v"], note="a") for row in stack]),
    ],
    ids=["node", "stack", "tensorclass"],
)
def test_a_stack_saved_over_a_longer_one(holding, folder):
    for length in (4, 2):
        members = [TensorDict(v=torch.tensor(length + n)) for n in range(length)]
        holding(lazy_stack(members)).memmap(folder / "saved")
    assert_holds(folder, rows_of(tensordict.load(folder / "saved")))


def test_nesting_past_the_limit_is_refused(tmp_path):
    TensorDict({("k",) * 70: torch.zeros(1)}, [1]).save(tmp_path / "a.tdz")
    with pytest.raises(TdfsError, match="nests deeper than the limit"):
        build_index(tmp_path / "a.tdz")


KEYS = st.text("ab. /%é", min_size=1, max_size=3)
DIMS = st.lists(st.integers(0, 3), max_size=2)
DTYPES = st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64])
VALUES = (
    st.none() | st.text('a"\\]é', max_size=3) | st.dictionaries(KEYS, st.integers(), max_size=2)
)


@st.composite
def tensordicts(draw, batch, depth=0):
    result = TensorDict({}, batch)
    for key in draw(st.lists(KEYS, min_size=1, max_size=3, unique=True)):
        kind = draw(
            st.sampled_from(["tensor", "tensor", "shared", "per row", "node"][: 5 - depth // 2])
        )
        if kind == "node":
            longer = draw(st.lists(st.integers(1, 2), max_size=1))
            result.set(key, draw(tensordicts([*batch, *longer], depth + 1)))
        elif kind == "per row" and len(batch) == 1:
            result.set(key, NonTensorStack(*(NonTensorData(draw(VALUES)) for _ in range(batch[0]))))
        elif kind == "shared":
            result.set(key, NonTensorData(draw(VALUES), batch_size=batch))
        else:
            start = draw(st.integers(0, 99))
            result.set(
                key, tdz_cases.ramp(*batch, *draw(DIMS), 1, dtype=draw(DTYPES), start=start)[..., 0]
            )
    return result


@pytest.mark.slow
@given(
    st.lists(st.integers(1, 4), max_size=2).flatmap(tensordicts)
    | st.lists(tensordicts([]), min_size=1, max_size=3).map(lazy_stack),
    st.sampled_from([None, "deflate"]),
)
def test_generated_tensordicts(new_folder, saved, compression):
    path = new_folder() / "a.tdz"
    saved.save(path, compression=compression)
    assert_holds(path, rows_of(tensordict.load(path)))
