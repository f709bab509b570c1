"""The stages of a batch, and what the logger `tdfs.read` says of the route that each took."""

import gzip
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader

from indexer.index import open_shards
from indexer.reading.fetch import fetch
from indexer.reading.locate import locate
from tdfs import Index, IndexedShardDataset, collate, mix
from tdfs.data.assembly import assemble
from tdfs.data.pipeline import decode, make_recipe
from tdfs.decoding.fields import Decoder
from tests.support.shards import numbered_tar, rollout, write_samples


@pytest.fixture
def said(caplog):
    """The messages about one batch of a whole dataset, under a stock DataLoader."""

    def read(dataset):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "tdfs.read"):
            next(iter(DataLoader(dataset, len(dataset))))
        return [record.message for record in caplog.records if record.name == "tdfs.read"]

    return read


def test_plain_files_are_read_together_and_collated_by_column(said, samples, folder):
    messages = said(IndexedShardDataset(folder, fields=["bin"]))
    assert "read 30 spans of plain files together" in messages
    assert messages[-1] == "collated 30 samples by column"


def test_a_compressed_shard_is_read_through_its_stream(said, tmp_path):
    numbered_tar(tmp_path / "a.tar", range(4))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    messages = said(IndexedShardDataset(tmp_path / "a.tar.gz", fields=["bin"]))
    assert "reading 4 spans shard by shard" in messages


def test_small_tensor_rows_are_gathered(said, tmp_path):
    rollout(20).save(tmp_path / "a.tdz")
    messages = said(IndexedShardDataset(tmp_path / "a.tdz", fields=["step"]))
    assert "gathered 20 spans from mapped files" in messages


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"npy": np.zeros(3)}, "the values of 'npy' do not stack"),
        ({"txt": "other"}, "they have 2 different sets of fields"),
    ],
)
def test_uneven_samples_say_why_they_are_built(second, cause, said, tmp_path):
    written = [{"__key__": "a", "npy": np.zeros(2)}, {"__key__": "b", **second}]
    dataset = IndexedShardDataset(write_samples(tmp_path / "a.tar", written))
    for view in (dataset, dataset.rename(name="__key__"), mix([dataset])):
        assert said(view)[-1] == f"collating 2 samples one by one: {cause}"


def test_only_steps_on_single_samples_leave_the_fast_route(said, samples, folder):
    dataset = IndexedShardDataset(folder)
    fast = mix([dataset.rename(y="cls").map_batches(lambda batch: batch).where("row < 5")])
    assert said(fast)[-1] == "collated 15 samples by column"
    for slow in (dataset.map(lambda s: s), IndexedShardDataset(folder, transform=lambda s: s)):
        assert said(slow)[-1].endswith("one by one: a function has been given the samples")


def test_each_stage_may_run_in_a_thread_of_its_own(samples, folder):
    shards = open_shards(Index(folder))
    recipe = make_recipe(shards, None, Decoder(True, False), nested=False, labels=None)
    batches = [np.array([n, 29 - n]) for n in range(30)]
    with ThreadPoolExecutor(4) as pool:
        located = pool.map(lambda numbers: locate(shards.catalog, numbers), batches)
        fetched = pool.map(lambda value: fetch(shards, value), located)
        decoded = pool.map(lambda value: decode(recipe, value), fetched)
        found = [collate(batch)["bin"] for batch in pool.map(assemble, decoded)]
    assert found == [[samples[n]["bin"] for n in batch] for batch in batches]


def test_a_transform_can_be_assigned_and_its_result_is_left_alone(samples, folder):
    dataset = IndexedShardDataset(folder)
    view = dataset.where("row = 1")
    assert dataset.transform is None
    dataset.transform = lambda sample: {"n": int(sample["cls"])}
    assert (dataset[3], view[1]) == ({"n": 3}, {"n": 11})
    dataset.transform = lambda sample: None
    assert (dataset[3], dataset[[3, 4]]) == (None, [None, None])
