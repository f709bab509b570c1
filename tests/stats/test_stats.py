"""`ds.stats()`, against NumPy."""

import json
import pickle
import statistics
import tracemalloc
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack

from tdfs import (
    DecodeError,
    ImageDecoder,
    IndexedShardDataset,
    QueryError,
    TdfsWarning,
    build_index,
    mix,
)
from tdfs.dataset.adapters import view_of
from tdfs.stats.scan import StatsScan
from tdfs.stats.tally import Block, Tally
from tests.support.shards import copy_case, image_bytes, rollout, write_samples, write_tar
from tests.support.tfrecords import example, write_records


def check(found, values, axis=0):
    """`axis` are the dimensions of `values` that are taken together."""
    values = np.asarray(values, np.float64)
    finite = np.where(np.isfinite(values), values, np.nan)
    for name in ("min", "max", "mean", "std"):
        measure = getattr(np, f"nan{name}")
        each, expected = getattr(found, name).numpy(), measure(finite, axis)
        assert each.squeeze().shape == expected.squeeze().shape
        np.testing.assert_allclose(each.squeeze(), expected.squeeze(), rtol=1e-6, atol=1e-12)
        assert getattr(found.overall, name) == pytest.approx(measure(finite), rel=1e-10, abs=1e-12)
    counts = [test(values).sum() for test in (np.isfinite, np.isnan, np.isinf)]
    assert [found.count, found.nans, found.infs] == counts


def saved(folder, **entries):
    rows = len(next(iter(entries.values())))
    TensorDict(entries, [rows]).save(folder / "a.tdz")
    return IndexedShardDataset(folder)


def tar(folder, samples, name="a.tar"):
    return write_samples(
        folder / name, ({"__key__": f"{n:03}", **s} for n, s in enumerate(samples))
    )


@pytest.fixture
def steps(folder):
    parts = [rollout(30), rollout(70, 30)]
    for number, part in enumerate(parts):
        part["episode"] = part["step"] // 10
        part.save(folder / f"{number}.tdz")
    return torch.cat(parts)


@pytest.mark.parametrize("as_dict", [False, True])
def test_tensors_by_dimension_and_pixels_by_channel(steps, folder, as_dict):
    dataset = IndexedShardDataset(folder, as_dict=as_dict)
    stats = pickle.loads(pickle.dumps(dataset.stats()))
    assert list(stats) == ["episode", "obs/pixels", "obs/state", "step"]
    check(stats["step"], steps["step"])
    check(stats["obs", "state"], steps["obs", "state"])
    check(stats["obs/pixels"], steps["obs", "pixels"], (0, 2, 3))
    assert (stats["step"].samples, stats["step"].first_nan, stats.skipped) == (100, None, 0)
    for key, axes in (("state", 0), ("pixels", (0, 2, 3))):
        normal = (dataset[:]["obs"][key] - stats["obs", key].mean) / stats["obs", key].std
        assert normal.dtype == torch.float32
        assert normal.mean(axes).abs().max() < 1e-5
        assert (normal.std(axes, correction=0) - 1).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("shape", "axis", "kept"),
    [
        ((20, 30, 3), (0, 1, 2), (3,)),
        ((4, 16, 16), (0, 2, 3), (4, 1, 1)),
        ((40, 20), (0, 1), (20,)),
        ((768,), 0, (768,)),
        ((2, 3), 0, (2, 3)),
        ((1,), 0, (1,)),
        ((50_000,), None, ()),
    ],
)
def test_which_dimensions_are_kept(folder, shape, axis, kept):
    values = torch.randn(12, *shape, generator=torch.Generator().manual_seed(0))
    found = saved(folder, x=values).stats()["x"]
    assert found.mean.shape == kept
    check(found, values, axis)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int8", "float16", "bfloat16", "float8_e4m3fn", "float64"]
)
def test_dtypes(folder, dtype):
    values = (torch.arange(200.0).reshape(100, 2) % 7).to(getattr(torch, dtype))
    check(saved(folder, x=values).stats()["x"], values.double())


def test_large_offsets_cost_no_precision(folder):
    small = torch.arange(1000) % 17
    extremes = torch.tensor([-(2**63), 2**63 - 1]).repeat(500)
    both = torch.stack([small + 2**62, small], 1)
    stats = saved(folder, time=both, x=small.double() + 1e15, wide=extremes).stats()
    expected = small.numpy().std()
    assert stats["time"].std.tolist() == pytest.approx([expected] * 2, rel=1e-12)
    assert stats["time"].max.tolist() == [2**62 + 16, 16]
    assert stats["x"].overall.std == pytest.approx(expected, rel=1e-12)
    assert stats["wide"].overall.std == pytest.approx(2.0**63)


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(0, 1000), min_size=1), min_size=1),
    st.sampled_from([(np.int64, -(2**63)), (np.uint64, 2**64 - 1001), (np.float64, 2**52)]),
)
def test_any_cut_into_reads_gives_the_same(pieces, kind):
    dtype, offset = kind
    arrays = [np.array([offset + n for n in piece], dtype) for piece in pieces]
    moments = Tally.of([Block(np.arange(len(array)), array) for array in arrays]).moments
    exact = [offset + n for piece in pieces for n in piece]
    assert moments.std == pytest.approx(statistics.pstdev(exact), rel=1e-10, abs=1e-10)
    assert (moments.low.item(), moments.high.item()) == (min(exact), max(exact))


def test_nans_and_infinities_are_counted_and_found(folder):
    values = torch.arange(300.0).reshape(100, 3)
    values[[41, 77], 0], values[60, 1], values[90, 0] = torch.nan, -torch.inf, torch.inf
    dataset = saved(folder, x=values, none=torch.full((100,), torch.nan))
    stats = dataset.stats()
    check(stats["x"], values)
    assert (stats["x"].first_nan, stats["x"].first_inf) == (41, 60)
    assert (stats["none"].count, stats["none"].nans, stats["none"].first_nan) == (0, 100, 0)
    assert np.isnan(stats["none"].overall).all()
    view = dataset.where("number >= 50")
    assert view[view.stats("x")["x"].first_nan]["x"].isnan().any()


def test_members_of_a_tar(folder):
    rng = np.random.default_rng(0)
    frames = [rng.normal(size=(n * 9, 6)).astype(np.float32) for n in range(20)]
    samples = [
        {"cls": n, "npy": frames[n], "txt": "7", "bin": b"1", "json": {"a": n / 2, "b": "x"}}
        for n in range(20)
    ]
    del samples[3]["cls"]
    stats = IndexedShardDataset(tar(folder, samples)).stats()
    assert {name: s.samples for name, s in stats.items()} == {"cls": 19, "json/a": 20, "npy": 19}
    check(stats["cls"], [n for n in range(20) if n != 3])
    check(stats["json/a"], np.arange(20) / 2)
    check(stats["npy"], np.concatenate(frames))


def test_images_are_decoded_only_if_named(folder):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(2 + n, 9 - n, 3), dtype=np.uint8) for n in range(8)]
    dataset = IndexedShardDataset(tar(folder, [{"png": image_bytes(i), "cls": 1} for i in images]))
    assert list(dataset.stats()) == ["cls"]
    (found,) = dataset.stats("png").values()
    assert found.mean.shape == (3, 1, 1)
    check(found, np.concatenate([image.reshape(-1, 3) for image in images]))
    broken = tar(folder, [{"png": b"broken", "cls": 1}], "b.tar")
    assert IndexedShardDataset(broken).stats().skipped == 0


def test_parquet(folder):
    table = {
        "n": [1, None, 5],
        "score": [0.5, float("nan"), 2.0],
        "tokens": [[1, 2], [], [3, 4, 9]],
        "boxes": [[[1.0, 2.0]], [[3.0, 4.0], [5.0, 9.0]], []],
        "text": ["a", "b", "c"],
    }
    pq.write_table(pa.table(table), folder / "a.parquet")
    stats = IndexedShardDataset(folder).stats()
    assert list(stats) == ["boxes", "n", "score", "tokens"]
    check(stats["n"], [1, 5])
    check(stats["score"], table["score"])
    check(stats["tokens"], [1, 2, 3, 4, 9])
    check(stats["boxes"], [[1, 2], [3, 4], [5, 9]])


@pytest.mark.filterwarnings("ignore:stats leaves out")
@pytest.mark.parametrize("case", ["all_encodings", "to_mds_ragged", "fixed_size_only"])
def test_mds(tmp_path, case):
    source, _ = copy_case(case, tmp_path)
    stats = IndexedShardDataset(source).stats()
    samples = list(IndexedShardDataset(source, allow_pickle=True))
    assert stats
    for name in (name for name in stats if isinstance(samples[0].get(name), torch.Tensor)):
        values = np.concatenate([s[name].double().numpy().ravel() for s in samples])
        assert stats[name].overall.mean == pytest.approx(values[np.isfinite(values)].mean())


def test_lazy_stacks(folder):
    rows = [TensorDict({"x": torch.arange(n + 1.0)}, []) for n in range(4)]
    lazy_stack(rows).save(folder / "a.tdz")
    check(IndexedShardDataset(folder).stats()["x"], torch.cat([row["x"] for row in rows]))


def test_columns(folder):
    values = [{"w": 3, "t": "a", "id": 2**64 - 1}, {"t": "b", "id": 1}, {"w": 4.5, "t": "c"}]
    tar(folder, [{"json": value} for value in values])
    index = build_index(folder, columns={name: f"json.{name}" for name in ("w", "t", "id")})
    dataset = IndexedShardDataset(index, decode=False)
    (folder / "a.tar").unlink()
    stats = dataset.stats()
    assert list(stats) == ["w", "id"]
    check(stats["w"], [3, 4.5])
    check(stats["id"], [2**64 - 1, 1])
    check(dataset.where("row > 0").stats("size")["size"], [len(json.dumps(v)) for v in values[1:]])


def test_views_are_followed(steps, folder):
    dataset, state = IndexedShardDataset(folder), steps["obs", "state"]
    part = dataset.split(a=0.5, b=0.5, by="row")["a"].where("number > 9")
    check(part.stats()["obs/state"], state[part.column("number")])
    check(dataset.map(lambda s: {"y": s["obs", "state"] * 2}).stats()["y"], state * 2)
    check(dataset.map_batches(lambda b: b.apply(torch.neg)).stats()["obs/state"], -state)
    check(dataset.to_tuple("step", "obs/state").stats()["1"], state)
    check(dataset.with_columns(w=np.arange(100) / 3).stats()["w"], np.arange(100) / 3)
    check(mix([dataset, dataset]).stats()["obs/state"], torch.cat([state, state]))
    assert dataset.where("0").stats("step") == {}


@pytest.mark.parametrize("as_dict", [False, True])
def test_time_is_no_dimension(folder, as_dict):
    values = torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0))
    episode = torch.arange(24).reshape(4, 6) // 3
    TensorDict({"x": values, "episode": episode}, [4, 6]).save(folder / "a.tdz")
    dataset = IndexedShardDataset(folder, as_dict=as_dict)
    for view in (dataset, dataset.steps(), dataset.episodes(), dataset.episodes().slices(3)):
        found = view.stats()["x"]
        check(found, values, (0, 1))
        assert found.samples == len(view)


def test_padding_is_not_counted(folder):
    rows = [np.full(n + 1, n, np.float32) for n in range(20)]
    dataset = IndexedShardDataset(tar(folder, [{"npy": row} for row in rows]))
    check(dataset.padded(npy=-1).stats()["npy"], np.concatenate(rows))


def test_a_join_has_both_sides_and_decodes_no_image(folder):
    left = tar(folder, [{"cls": n} for n in range(9)])
    right = tar(folder, [{"cls": n * n, "png": b"broken"} for n in range(5)], "b.tar")
    right = build_index(right, columns={"square": "cls"})
    stats = IndexedShardDataset(left).join(right, how="left", prefix="r_").stats()
    assert list(stats) == ["cls", "r_cls", "r_square"]
    check(stats["cls"], np.arange(9))
    check(stats["r_cls"], np.arange(5) ** 2)
    check(stats["r_square"], np.arange(5) ** 2)


def test_a_bad_sample_is_named_and_left_out(folder):
    write_tar(folder / "a.tar", {f"{n}.cls": b"x" if n == 17 else b"%d" % n for n in range(40)})
    dataset = IndexedShardDataset(folder)
    for view in (dataset, dataset.on_error("replace"), dataset.map(lambda sample: sample)):
        with pytest.warns(TdfsWarning, match=r"a\.tar: sample '17', field 'cls'") as caught:
            stats = view.stats()
        assert (len(caught), stats.skipped) == (1, 1)
        check(stats["cls"], [n for n in range(40) if n != 17])
    with pytest.raises(DecodeError, match="'17'"):
        dataset.select([17]).stats()


def test_pickles_are_left_alone(folder):
    source = tar(folder, [{"cls": n, "pkl": pickle.dumps(n / 2)} for n in range(5)])
    with pytest.warns(TdfsWarning, match="leaves out the field 'pkl'"):
        stats = IndexedShardDataset(source).stats()
    assert (list(stats), stats["cls"].samples) == (["cls"], 5)
    check(IndexedShardDataset(source, allow_pickle=True).stats()["pkl"], np.arange(5) / 2)


def test_names_without_numbers_are_errors(samples, folder):
    with pytest.raises(QueryError, match=r"is called 'clz'\. There are: bin, cls"):
        IndexedShardDataset(folder).stats("clz")
    with pytest.raises(QueryError, match="no sample has a number in 'bin'"):
        IndexedShardDataset(folder).stats("bin")


@pytest.mark.slow
def test_memory_follows_the_read_and_progress_is_told(folder, monkeypatch):
    monkeypatch.setattr("tdfs.stats.scan._BYTES_PER_READ", 1 << 20)
    dataset, seen = saved(folder, x=torch.zeros(400, 100_000, dtype=torch.uint8)), []
    tracemalloc.start()
    scan = StatsScan(view_of(dataset), [])
    scan.run(lambda *counts: seen.append(counts))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert scan.fields["x"].moments.finite.sum() == 40_000_000
    assert peak < 10_000_000
    assert seen == sorted(seen)
    assert seen[-1] == (400, 400)


@pytest.mark.parametrize("kind", ["parquet", "json"])
@pytest.mark.parametrize(
    "rows",
    [
        [[1.0, 200.0, 3.0], [2.0, None, 5.0], [None, 100.0, 4.0]],
        [[None, 2, None], [1, None, None], [None, None, None], [3, 4, 5]],
        [[[1, 2], [3, 4]], [None, [5, None]], [[None, None], [7, 8]]],
    ],
)
def test_a_null_in_a_list_is_a_missing_entry(rows, kind, folder):
    pq.write_table(pa.table({"json": rows}), folder / "a.parquet")
    source = tar(folder, ({"json": row} for row in rows)) if kind == "json" else folder
    found = IndexedShardDataset(source).stats()["json"]
    gap = np.full(np.shape(rows[0])[1:], np.nan)
    values = np.array([[gap if item is None else item for item in row] for row in rows], float)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(getattr(found, name), getattr(np, f"nan{name}")(values, 0))
    assert (found.count, found.nans, found.infs) == (np.isfinite(values).sum(), 0, 0)


def test_a_null_costs_no_digit_and_hides_no_nan(folder):
    columns = {"n": [[2**60 + 1, None], [None, 2**60 + 3]], "x": [[1.0, None], [np.nan, None]]}
    pq.write_table(pa.table(columns), folder / "a.parquet")
    stats = IndexedShardDataset(folder).stats()
    assert stats["n"].min.tolist() == stats["n"].max.tolist() == [2**60 + 1, 2**60 + 3]
    assert (stats["x"].count, stats["x"].nans, stats["x"].first_nan) == (1, 1, 1)


def test_decimals_are_numbers(folder):
    prices = [Decimal("1.25"), Decimal("2.50")]
    pq.write_table(pa.table({"one": prices, "both": [prices, prices]}), folder / "a.parquet")
    stats = IndexedShardDataset(folder).stats()
    check(stats["one"], [1.25, 2.5])
    check(stats["both"], [[1.25, 2.5]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("small", "is_mixed"), [(100, False), (0, True)])
def test_text_around_the_numbers_sizes_the_reads(small, is_mixed, folder, monkeypatch):
    monkeypatch.setattr("tdfs.stats.scan._BYTES_PER_READ", 1 << 20)
    texts = [""] * small + ["x" * 100_000] * 200
    dataset = IndexedShardDataset(tar(folder, ({"json": {"n": 1, "text": t}} for t in texts)))
    dataset = mix([dataset]) if is_mixed else dataset
    tracemalloc.start()
    stats = dataset.stats()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert stats["json/n"].count == len(texts)
    assert peak < 8_000_000


def test_a_part_may_be_named_with_dots(folder):
    tar(folder, [{"json": {"n": 1, "m": 2}, "a.json": {"b": {"c": 3}}}])
    assert list(IndexedShardDataset(folder).stats("json.n", "a.json.b.c")) == [
        "a.json/b/c",
        "json/n",
    ]


@pytest.mark.parametrize("decoder", [ImageDecoder(4), "stored"])
def test_a_tfrecord_s_images_are_read_only_if_named(decoder, folder):
    photo = image_bytes(np.zeros((4, 4, 3), np.uint8))
    write_records(folder / "a.tfrecord", [example({"photo": [photo], "n": [1]})])
    dataset = IndexedShardDataset(folder, decode={"photo": decoder})
    assert list(dataset.stats()) == ["n"]
    assert dataset.stats("photo")["photo"].count == dataset[0]["photo"].numel()
