"""The writers, with limits that are too large to reach in a test made small."""

import pytest
import tensordict
import torch
from tensordict import TensorDict

from tdfs import ShardWriter, TdfsError
from tdfs.writing import mds, tdz
from tests.writing.test_extend import BATCHES, check_same_as_a_loop, dense
from tests.writing.test_mds_output import either_form, manifest, numbers, write


@pytest.mark.parametrize("last", ["dense", "lazy", "text"])
def test_large_batches_wait_in_memory_and_then_on_disk(last, tmp_path, monkeypatch):
    monkeypatch.setattr(tdz, "_MOST_IN_MEMORY", 2 << 20)
    batches = [dense(4, 100_000), dense(4, 100_000), dense(2, 100_000), BATCHES[last](2)]
    check_same_as_a_loop(tmp_path, ".tdz", batches, [True] * 4)


def test_a_dense_batch_is_written_by_column_and_may_then_change(tmp_path, monkeypatch):
    batch, encoded, row_of = dense(5000, 40).detach(), [], tdz.row_of
    expected = batch.clone()
    monkeypatch.setattr(tdz, "row_of", lambda *a, **k: encoded.append(a) or row_of(*a, **k))
    with ShardWriter(tmp_path / "%d.tdz", max_samples=3000) as writer:
        writer.extend(batch)
        writer.extend(batch[:0])
        batch.zero_()
    assert len(encoded) == 1
    assert (torch.cat([tensordict.load(path) for path in writer.paths]) == expected).all()


@either_form
def test_a_shard_ends_before_its_offsets_overflow(folder, tmp_path, suffix, monkeypatch):
    out = tmp_path / "out"
    monkeypatch.setattr(mds.MdsWriter, "most_bytes", 3000)
    monkeypatch.setattr(mds, "MAX_SHARD_BYTES", 3000)
    samples = [{"n": n, "data": bytes(1000)} for n in range(5)]
    for options in ({"max_samples": 100}, {"max_bytes": "10GB"}):
        write(folder / f"%d{suffix}", samples, overwrite=True, **options)
        assert [entry["samples"] for entry in manifest(folder)] == [2, 2, 1]
    with ShardWriter(out / f"one{suffix}") as writer:
        with pytest.raises(TdfsError, match=r"'data'.*4 GiB"):
            writer.write({"n": 0, "data": bytes(3000)})
        with pytest.raises(TdfsError, match=r"4 GiB.*%05d"):
            writer.extend(TensorDict({"n": torch.arange(3), "x": torch.zeros(3, 250)}, [3]))
        writer.write(samples[3])
    assert numbers(out) == [3]
