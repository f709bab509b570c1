"""One sample has a short path of its own, which must agree with the batch path in everything."""

import copy
import io
import json
import multiprocessing
import pickle
import random
import shutil
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDictBase
from torch.utils.data import ConcatDataset

from indexer.reading import single
from indexer.reading.subsets import Subset
from tdfs import (
    DecodeError,
    ImageDecoder,
    Index,
    IndexedShardDataset,
    IndexFileError,
    StaleShardError,
    TdfsError,
    build_index,
    make_loader,
)
from tests.support.compare import plain
from tests.support.photos import rulers
from tests.support.shards import (
    CHANGES,
    copy_case,
    hardlink,
    image_bytes,
    numbered_tars,
    rollout,
    write_tar,
    write_zip,
)

pytestmark = pytest.mark.filterwarnings("ignore::tdfs.TdfsWarning")
CROPS = {"png": ImageDecoder(4, crop="random", flip=True)}


def members(shard):
    """Samples with any fields in any order, some of them large, empty or undecodable."""
    generator, array = random.Random(shard), io.BytesIO()
    np.save(array, np.arange(6, dtype=np.float32).reshape(2, 3))
    choices = {
        "cls": [b"3", b"-1", b"7", b"three"],
        "txt": [b"", "é".encode(), b"text"],
        "json": [b'{"a": [1]}', b"null", b"[1, 2]", b"{"],
        "obs.npy": [array.getvalue()],
        "png": [image_bytes(np.arange(90, dtype=np.uint8).reshape(5, 6, 3))],
        "bin": [b"", generator.randbytes(50), generator.randbytes(20_000)],
    }
    return {
        f"{'ab'[number % 2]}/{shard}é{number}.{name}": generator.choice(choices[name])
        for number in range(6)
        for name in generator.sample(sorted(choices), generator.randint(1, 6))
    }


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    archives, others = tmp_path_factory.mktemp("archives"), tmp_path_factory.mktemp("others")
    write_tar(archives / "a.tar", members("a"))
    write_tar(archives / "b.tar.gz", members("b"), "w:gz")
    write_zip(archives / "c.zip", members("c"))
    write_zip(archives / "d.zip", members("d"), zipfile.ZIP_DEFLATED)
    odd = {"a/x.txt": b"far", "a/y.__key__": b"y", "b/z.cls": b"1", "b/z.txt": hardlink("a/x.txt")}
    write_tar(archives / "e.tar", odd)
    for case in ("all_encodings", "zstd", "fixed_size_only"):
        copy_case(case, others)
    rollout(3).save(others / "t.tdz")
    write_tar(others / "u.tar", members("u"))
    copied = shutil.copytree(
        archives, tmp_path_factory.mktemp("copy") / "a", copy_function=shutil.copy
    )
    found = [build_index(archives), build_index(others)]
    return [*found, Index(found[0].path, root=copied)]


def described(value):
    if isinstance(value, TensorDictBase):
        entries = [(type(key), key, described(value.get(key))) for key in value.keys()]  # noqa: SIM118
        return type(value), value.batch_size, value.device, entries
    if isinstance(value, NonTensorData):
        return NonTensorData, value.batch_size, described(value.data)
    if isinstance(value, dict):
        return type(value), [(type(key), key, described(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    if isinstance(value, torch.Tensor):
        return plain(value)
    return type(value), value.tobytes() if hasattr(value, "tobytes") else repr(value)


def outcome(read):
    torch.default_generator.manual_seed(0)
    try:
        return described(read())
    except Exception as error:  # noqa: BLE001
        place = (error.shard, error.key, error.field) if isinstance(error, TdfsError) else None
        return type(error), str(error), place, getattr(error, "__notes__", None)


def in_a_batch(dataset, number):
    return dataset.__getitems__([number])[0]


def needs_text(sample):
    return {"text": sample["txt"]}


VIEWS = [
    lambda data: data.where("number % 3 <> 1"),
    lambda data: data.exclude([0]),
    lambda data: data.split(a=0.8, b=0.2)["a"],
    lambda data: data.map(needs_text),
    lambda data: data.map_dict(txt=len),
    lambda data: data.map_batches(lambda batch: batch),
    lambda data: data.rename(x="txt;bin;cls"),
    lambda data: data.to_tuple("__key__"),
    lambda data: data.with_columns(n="number"),
    lambda data: data.on_error("replace", limit=1),
]
OPTIONS = st.fixed_dictionaries(
    {
        "decode": st.sampled_from([False, False, True, "pil", {"txt": len, "json": bytes}, CROPS]),
        "as_dict": st.booleans(),
    },
    optional={
        "fields": st.sampled_from([["txt"], ["cls", "bin"], ["obs.npy", "png", "txt"], []]),
        "nested": st.booleans(),
        "labels": st.just("shard"),
        "transform": st.sampled_from([None, None, needs_text]),
    },
)


@pytest.mark.slow
@pytest.mark.parametrize("source", range(3), ids=["archives", "other formats", "copies"])
@given(options=OPTIONS, views=st.lists(st.sampled_from(VIEWS), max_size=2, unique=True))
def test_a_sample_alone_is_as_in_a_batch(indexes, source, options, views):
    dataset = IndexedShardDataset(indexes[source], **options)
    for view in views:
        dataset = view(dataset)
    for number in range(-1, len(dataset) + 1):
        alone = outcome(lambda: dataset[number])  # noqa: B023
        assert alone == outcome(lambda: in_a_batch(dataset, number))  # noqa: B023


@pytest.mark.parametrize("fields", [None, "txt", ["bin", "cls"], ["absent"]])
def test_the_index_reads_a_sample_alone_as_in_a_batch(indexes, fields):
    for index in indexes:
        for number in range(-1, len(index) + 1):
            alone = outcome(lambda: index.read([number], fields=fields))  # noqa: B023
            assert alone == outcome(lambda: index.read(np.array([number]), fields=fields))  # noqa: B023


def test_a_list_of_one_truth_value_is_a_mask(tmp_path):
    index = build_index(write_tar(tmp_path / "a.tar", {"a.txt": b"1"}))
    assert (index.read([True]), index.read([False])) == ([{"txt": b"1"}], [])


class Doubled(IndexedShardDataset):
    def __getitem__(self, index):
        return {"cls": super().__getitem__(index)["cls"] * 2}


def test_every_way_to_one_sample(samples, folder):
    data = IndexedShardDataset(folder)
    found = [
        data[np.int64(4)],
        list(data)[4],
        data.get("000004"),
        ConcatDataset([data, data])[34],
        Doubled(folder).where("row > 0")[1],
        data.select([1, 4]).map(lambda sample: sample).with_columns("row")[1],
        data.exclude([0]).on_error("replace")[3],
        data.exclude([0]).on_error("skip").get("000004"),
        Index(folder).read([4])[0],
    ]
    assert [int(sample["cls"]) for sample in found] == [4] * 9


def test_a_sample_that_is_not_decoded_takes_its_place_in_the_epoch(tmp_path):
    shard = rulers(tmp_path / "a.tar", range(3))
    raw, cropped = (IndexedShardDataset(shard, decode=decode) for decode in (False, CROPS))

    def last_crops(first):
        both = ConcatDataset([first, cropped])
        (batch,) = make_loader(both, batch_size=6, shuffle=False, collate_fn=list)
        return [sample["png"].tolist() for sample in batch[3:]]

    assert last_crops(raw) == last_crops(cropped)


@pytest.mark.parametrize("change", CHANGES)
def test_a_shard_that_changes_while_it_is_open(change, samples, folder):
    data = IndexedShardDataset(folder, decode=False)
    assert data[10]["bin"] == samples[10]["bin"]
    CHANGES[change](folder / "s-1.tar")
    with pytest.raises(StaleShardError, match=r"s-1\.tar"):
        data[10]
    assert outcome(lambda: data[10]) == outcome(lambda: in_a_batch(data, 10))


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE records SET spans = '1' || spans",
        "UPDATE records SET spans = 'x'",
        "UPDATE records SET layout = layout + 1",
        "UPDATE records SET spans = (SELECT spans FROM records WHERE id = 0)",
        "DELETE FROM records WHERE id = 1",
    ],
)
def test_a_damaged_record(damage, samples, folder):
    path = build_index(folder).path
    path.chmod(0o600)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(damage)
    data = IndexedShardDataset(path)
    with pytest.raises(IndexFileError, match="damaged"):
        data[1]
    assert outcome(lambda: data[1]) == outcome(lambda: in_a_batch(data, 1))


def test_a_field_over_the_limit(tmp_path, monkeypatch):
    index = build_index(write_tar(tmp_path / "a.tar", {"a.bin": bytes(20_000)}))
    monkeypatch.setattr(single, "MAX_FIELD_BYTES", 19_999)
    monkeypatch.setattr("indexer.reading.fetch.MAX_FIELD_BYTES", 19_999)
    with pytest.raises(TdfsError, match="over the limit"):
        index.read([0])


def test_a_transform_can_be_assigned_and_its_result_is_left_alone(samples, folder):
    dataset = IndexedShardDataset(folder)
    view = dataset.where("row = 1")
    assert dataset.transform is None
    dataset.transform = lambda sample: {"n": int(sample["cls"])}
    assert (dataset[3], view[1]) == ({"n": 3}, {"n": 11})
    other = copy.copy(dataset)
    other.transform = lambda sample: None
    assert (other[3], other[[3, 4]], dataset[3]) == (None, [None, None], {"n": 3})


def test_a_decoder_that_fails_is_called_once(tmp_path):
    calls = []
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b"{"})
    data = IndexedShardDataset(
        shard, decode={"txt": lambda raw: json.loads(calls.append(1) or raw)}
    )
    with pytest.raises(DecodeError) as caught:
        data[0]
    error = caught.value
    assert (error.shard, error.key, error.field, calls) == (str(shard), "a", "txt", [1])


def test_closing_pickling_forking_and_threads(folder):
    expected = [sample["bin"] for sample in numbered_tars(folder, 3, 10)]
    data = IndexedShardDataset(folder, decode=False, as_dict=True)

    def check(dataset=data):
        assert [sample["bin"] for sample in dataset] == expected

    check()
    check(pickle.loads(pickle.dumps(data)))
    child = multiprocessing.Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: check() if turn % 4 else data.index.close(), range(24)))


@given(st.lists(st.booleans(), max_size=200))
def test_one_place_in_a_subset(mask):
    subset, numbers = Subset.of_mask(np.array(mask, bool)), np.flatnonzero(mask).tolist()
    assert [subset.number_at(position) for position in range(len(numbers))] == numbers
    positions = [numbers.index(number) if held else None for number, held in enumerate(mask)]
    assert [subset.position_of(number) for number in range(len(mask))] == positions
