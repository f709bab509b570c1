"""Files of tokens: Megatron's, llm.c's, datatrove's and raw ones."""

import os
import struct
from itertools import pairwise

import numpy as np
import pytest
import torch

from tdfs import IndexedShardDataset, StaleShardError, TdfsError, build_index
from tests.support.tokens import documents, write_megatron
from tests.support.tools import tdfs

DOCS = documents([5, 1, 0, 9])


def ids_in(source, field="input_ids"):
    samples = list(IndexedShardDataset(source))
    assert {sample[field].dtype for sample in samples} == {torch.int64}
    return [sample[field].tolist() for sample in samples]


def listed(docs):
    return [doc.tolist() for doc in docs]


def test_megatron_of_either_width_and_with_sentences(folder):
    wide = documents([4, 7], dtype="int32", highest=200_000)
    write_megatron(folder / "a", DOCS)
    write_megatron(folder / "b", wide, sequences_each=3)
    assert ids_in(folder) == listed(DOCS + wide)
    assert ids_in(folder / "b.bin") == listed(wide)
    batch = IndexedShardDataset(folder).padded(input_ids=0)[[4, 1]]
    assert batch["input_ids"].tolist() == [wide[0].tolist(), [DOCS[1][0], 0, 0, 0]]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_megatrons_own_writer_and_reader(public_data, folder, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "a.bin"), np.uint16)
    for doc in DOCS:
        builder.add_document(doc, [len(doc) // 2, len(doc) - len(doc) // 2])
    builder.finalize(str(folder / "a.idx"))
    assert ids_in(folder) == listed(DOCS)

    (shard,) = (public_data / "megatron").glob("*.bin")
    theirs = IndexedDataset(str(shard.with_suffix("")))
    bounds = theirs.document_indices.tolist()
    expected = [np.concatenate(theirs[a:b]) for a, b in pairwise(bounds)]
    assert ids_in(build_index(shard, output=tmp_path / "i.sqlite")) == listed(expected)


def test_an_index_file_that_changes_alone_is_noticed(folder):
    write_megatron(folder / "a", DOCS)
    index, regrouped = build_index(folder), np.split(np.concatenate(DOCS), [2, 3, 4])
    before = (folder / "a.bin").stat()
    write_megatron(folder / "new", regrouped).unlink()
    (folder / "new.idx").rename(folder / "a.idx")
    assert (folder / "a.bin").stat() == before
    with pytest.raises(StaleShardError, match=r"a\.idx has changed"):
        ids_in(index.path)
    assert "a.idx" in tdfs("verify", index.path, status=1).out
    assert ids_in(folder) == listed(regrouped)


@pytest.mark.parametrize(
    ("magic", "version", "dtype", "mark"),
    [(20240520, 1, "uint16", 50256), (20240801, 7, "uint32", 128000)],
)
def test_llm_c(magic, version, dtype, mark, folder):
    docs = [np.array(doc, dtype) for doc in ([7, 8], [mark, 1, 2], [mark], [mark, 3])]
    header = struct.pack("<3i", magic, version, 8).ljust(1024, b"\0")
    (folder / "fineweb_000.bin").write_bytes(b"".join([header, *docs]))
    assert ids_in(folder) == listed(docs)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_datatrove_with_its_mask(dtype, folder):
    docs = documents([3, 2], dtype=dtype)
    (folder / "a.ds").write_bytes(b"".join(docs))
    (folder / "a.ds.index").write_bytes(np.array([3, 5], "<u8"))
    (folder / "a.ds.metadata").write_text(f"gpt2|{docs[0].itemsize}\n5\n5.00 T")
    assert ids_in(folder) == listed(docs)
    (folder / "a.ds.loss").write_bytes(bytes([0, 1, 1, 0, 0]))
    assert ids_in(folder, "labels") == [[-100, *docs[0][1:]], [-100, -100]]


@pytest.mark.parametrize("name", ["train.bin", "part-0.npy"])
def test_raw_tokens_need_their_width(name, folder):
    np.array([1, 2, 9, 9, 3, 9, 4], "uint16").tofile(folder / name)
    with pytest.raises(TdfsError, match=r"width.*dtype="):
        build_index(folder, format="tokens")
    options = {"dtype": "uint16", "eos": 9}
    index = build_index(folder, format="tokens", format_options=options)
    assert ids_in(index) == [[1, 2, 9], [9], [3, 9], [4]]
    assert ids_in(build_index(folder, format_options={"dtype": "uint16"})) == [
        [1, 2, 9, 9, 3, 9, 4]
    ]
    with pytest.raises(TdfsError, match="size is not that of 3 tokens"):
        build_index(folder, format_options={"dtype": "uint32"})


def test_a_file_that_says_its_type_is_believed(folder):
    np.save(folder / "a.npy", np.array([1, 9, 2], "int32"))
    assert ids_in(build_index(folder, format="tokens", format_options={"eos": 9})) == [[1, 9], [2]]
    with pytest.raises(TdfsError, match="int32, not uint16"):
        build_index(folder, format_options={"dtype": "uint16"})


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_file_that_is_cut_short(name, folder):
    write_megatron(folder / "a", DOCS)
    os.truncate(folder / name, (folder / name).stat().st_size - 2)
    with pytest.raises(TdfsError, match=name):
        build_index(folder)
