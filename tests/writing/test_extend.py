"""`ShardWriter.extend`, which must give the files that a loop over `write` gives."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass

from tdfs import IndexedShardDataset, ShardWriter, TdfsError, TdfsWarning

each_suffix = pytest.mark.parametrize("suffix", [".tar", ".tar.zst", ".tdz"])


@tensorclass
class Step:
    x: torch.Tensor
    task: str
    missing: torch.Tensor | None = None


def dense(n, width=3):
    obs = {"half": torch.randn(n, 2).bfloat16(), "turned": torch.randn(2, n).T}
    values = {"x": torch.randn(n, width, requires_grad=True), "done": torch.rand(n) < 0.5}
    return TensorDict({**values, "obs": obs}, [n])


def with_values(values, name="note"):
    stack = NonTensorStack(*(NonTensorData(value, batch_size=[]) for value in values))
    return TensorDict({"x": torch.arange(len(values)), name: stack}, [len(values)])


def steps(n):
    notes = NonTensorStack(*texts(n))
    return TensorDict({"x": torch.randn(n, 2, 3), "note": notes}, [n, 2], names=["env", "time"])


def texts(n):
    return [NonTensorStack(NonTensorData(f"{b}"), NonTensorData("a\nb")) for b in range(n)]


BATCHES = {
    "dense": dense,
    "wider": lambda n: dense(n, 40),
    "hollow": lambda n: dense(n, 0),
    "views": lambda n: TensorDict(
        {"x": torch.tensor(7).expand(n), "z": torch.randn(n, dtype=torch.cfloat).conj()}, [n]
    ),
    "lazy": lambda n: lazy_stack([dense(1, 1 + row)[0] for row in range(n)]),
    "text": lambda n: with_values(["é,\n" * row for row in range(n)]),
    "mixed": lambda n: with_values([[None, {"a": 1}, "b"][row % 3] for row in range(n)]),
    "lists": lambda n: with_values([[0] * (1 + row // 4) for row in range(n)]),
    "pickles": lambda n: with_values([b"raw" if row == 2 else "b" for row in range(n)]),
    "keys": lambda n: with_values([f"k{torch.rand(()):.9f}"[3:] for _ in range(n)], "__key__"),
    "some keys": lambda n: with_values(
        [int(torch.randint(1 << 40, ())) if row % 2 else None for row in range(n)], "__key__"
    ),
    "shared": lambda n: TensorDict({"x": torch.arange(n), "note": "same"}, [n]),
    "class": lambda n: Step(torch.randn(n, 2), "lift", batch_size=[n]),
    "inner class": lambda n: TensorDict(
        {"step": Step(torch.randn(n, 2), "lift", batch_size=[n])}, [n]
    ),
}
BATCHES_OF_STEPS = {
    "steps": steps,
    "bare": lambda n: dense(2 * n).reshape(n, 2),
    "stacked across": lambda n: lazy_stack([dense(n), dense(n)], 1),
}


def written(pattern, batches, uses_extend, **limits):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TdfsWarning)
        with ShardWriter(pattern, allow_pickle=True, **limits) as writer:
            for batch, extends in zip(batches, uses_extend, strict=True):
                if extends:
                    writer.extend(batch)
                else:
                    for row in range(len(batch)):
                        writer.write(batch[row])
    said = {str(warning.message).removeprefix(str(pattern)) for warning in caught}
    return [path.read_bytes() for path in writer.paths], {s for s in said if s.startswith(":")}


def check_same_as_a_loop(folder, suffix, batches, uses_extend, **limits):
    ours = written(folder / "a" / f"%d{suffix}", batches, uses_extend, **limits)
    assert ours == written(folder / "b" / f"%d{suffix}", batches, [False] * len(batches), **limits)


@pytest.mark.parametrize("kind", [*BATCHES, *BATCHES_OF_STEPS])
def test_each_kind_of_batch(kind, tmp_path):
    batch = (BATCHES | BATCHES_OF_STEPS)[kind](9)
    check_same_as_a_loop(tmp_path, ".tdz", [batch, batch], [True, True], max_samples=7)


@pytest.mark.parametrize(
    ("suffix", "kinds"),
    [
        (".tdz", BATCHES),
        (".tdz", {kind: BATCHES[kind] for kind in ("dense", "wider")}),
        (".tdz", {kind: BATCHES[kind] for kind in ("text", "mixed", "lists", "shared")}),
        (".tdz", BATCHES_OF_STEPS),
        (".tar", BATCHES),
        (".tar.zst", BATCHES),
    ],
)
@settings(max_examples=15)
@given(data=st.data())
@pytest.mark.slow
def test_the_same_bytes_as_writing_row_by_row(suffix, kinds, data, new_folder):
    torch.manual_seed(0)
    calls = st.tuples(st.sampled_from(list(kinds)), st.integers(1, 12), st.integers(0, 3))
    plan = data.draw(st.lists(calls, min_size=1, max_size=4))
    check_same_as_a_loop(
        new_folder(),
        suffix,
        [kinds[kind](rows) for kind, rows, _ in plan],
        [choice < 3 for _, _, choice in plan],
        max_samples=data.draw(st.none() | st.integers(3, 20)),
        max_bytes=data.draw(st.none() | st.integers(1500, 6000) | st.integers(6000, 30_000)),
    )


@pytest.mark.parametrize("max_bytes", range(1500, 1900, 57))
def test_a_limit_on_bytes_cuts_a_dense_batch_at_the_same_row(max_bytes, tmp_path):
    check_same_as_a_loop(tmp_path, ".tdz", [BATCHES["text"](24)], [True], max_bytes=max_bytes)


@each_suffix
def test_a_refused_row_leaves_the_writer_as_it_was(suffix, folder):
    with ShardWriter(folder / f"%d{suffix}", max_samples=2) as writer:
        writer.extend(with_values(["a"]))
        with pytest.raises(TdfsError, match=r"sample 5 \(row 4 of the batch\).*note"):
            writer.extend(with_values(["b", "c", "d", "e", object()]))
        assert writer.paths == []
        writer.extend(with_values(["f", "g"]))
    assert list(IndexedShardDataset(folder, nested=True)[:]["note"]) == ["a", "f", "g"]


def test_a_clash_anywhere_in_the_batch_refuses_all_of_it(folder):
    with ShardWriter(folder / "%d.tar", max_samples=2) as writer:
        with pytest.raises(TdfsError, match=r"'c' \(row 3 of the batch\).*has this key"):
            writer.extend(with_values(list("abcc"), "__key__"))
        writer.extend(with_values(list("ab"), "__key__"))
    assert list(IndexedShardDataset(folder)[:]["__key__"]) == ["a", "b"]
    with ShardWriter(folder / "%d.tdz") as writer:
        writer.extend(dense(2))
        with pytest.raises(TdfsError, match="1 dimensions"):
            writer.extend(steps(2))
    assert len(writer.index) == 2


def test_what_is_no_batch(folder):
    with ShardWriter(folder / "%d.tdz") as writer:
        for value in ({"x": torch.zeros(3)}, torch.zeros(3)):
            with pytest.raises(TypeError, match="a batch is a TensorDict"):
                writer.extend(value)
        with pytest.raises(ValueError, match="no rows"):
            writer.extend(dense(1)[0])
    with pytest.raises(TdfsError, match="closed"):
        writer.extend(dense(1))
