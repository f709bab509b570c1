"""`tokenized` and `packed`."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tdfs import (
    CheckpointError,
    DecodeError,
    IndexedShardDataset,
    QueryError,
    TdfsWarning,
    build_index,
    make_loader,
    mix,
)
from tests.support.tokens import documents, write_megatron

LENGTHS = [3, 8, 0, 1, 20, 16, 5, 7, 2, 9]
EOS = 1000


@pytest.fixture
def tokenizer():
    """The word `w7` is the token 7."""
    made = Tokenizer(models.WordLevel({f"w{n}": n for n in range(EOS + 1)}, "w0"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


def write_text(path, docs):
    texts = (" ".join(f"w{token}" for token in doc) for doc in docs)
    path.write_text("".join(json.dumps({"n": n, "text": t}) + "\n" for n, t in enumerate(texts)))


def numbered(lengths, first=1):
    """Every token is another, so that a row tells where it is from."""
    return np.split(np.arange(first, first + sum(lengths), dtype="uint16"), np.cumsum(lengths)[:-1])


def pieces_in(batch):
    """By `position_ids`, and without padding, which is 0."""
    rows = zip(*(batch[name].tolist() for name in ("input_ids", "position_ids")), strict=True)
    found = []
    for ids, positions in rows:
        for token, position in zip(ids, positions, strict=True):
            found += [] if position else [[]]
            assert position == len(found[-1])
            found[-1].append(token)
    return [piece for piece in found if any(piece)]


def test_tokens_are_the_tokenizers_without_its_truncation_and_padding(tokenizer, folder):
    write_text(folder / "a.jsonl", docs := numbered(LENGTHS))
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    dataset = pickle.loads(pickle.dumps(IndexedShardDataset(folder).tokenized(tokenizer, eos=EOS)))
    assert [sample["input_ids"].tolist() for sample in dataset] == [[*d, EOS] for d in docs]
    assert dataset.where("n = 3").padded(input_ids=0)[:]["input_ids"].tolist() == [[12, EOS]]
    assert len(tokenizer.encode("w1").ids) == 4


def test_an_end_that_the_tokenizer_adds_comes_once(tokenizer, folder):
    write_text(folder / "a.jsonl", [[5]])
    marks = [("w9", 9), ("w1000", EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("w9 $A w1000", special_tokens=marks)
    sample = IndexedShardDataset(folder).tokenized(tokenizer, eos=EOS)[0]
    assert sample["input_ids"].tolist() == [9, 5, EOS]


def test_what_cannot_be_tokenized_or_packed(tokenizer, folder):
    (folder / "a.jsonl").write_text('{"text": "w1", "n": 0}\n{"n": 1}\n')
    dataset = IndexedShardDataset(folder)
    with pytest.raises(QueryError, match="no field 'txt'"):
        dataset.tokenized(tokenizer, field="txt")
    with pytest.raises(QueryError, match=r"a\.jsonl/1.*having\('text'\)"):
        len(dataset.tokenized(tokenizer).packed(4))
    assert len(dataset.having("text").tokenized(tokenizer).packed(4)) == 1
    with pytest.raises(QueryError, match="call tokenized"):
        dataset.packed(4)
    with pytest.raises(TypeError, match="packed on its sources"):
        mix([dataset.tokenized(tokenizer)]).packed(4)


@pytest.mark.parametrize("fit", ["cut", "whole"])
@pytest.mark.parametrize("stored", ["tokens", "text"])
@pytest.mark.parametrize("length", [1, 8, 100])
def test_every_token_comes_once_and_in_its_order(fit, stored, length, tokenizer, folder):
    shards = [numbered(LENGTHS), numbered([0, 0]), numbered(LENGTHS[::-1], 500)]
    for number, docs in enumerate(shards):
        if stored == "tokens":
            write_megatron(
                folder / str(number), [d.astype("int32") for d in docs] if number else docs
            )
        else:
            write_text(folder / f"{number}.jsonl", docs)
    dataset = IndexedShardDataset(folder)
    packed = (dataset if stored == "tokens" else dataset.tokenized(tokenizer)).packed(
        length, fit=fit
    )
    batch, docs = packed[:], [doc.tolist() for docs in shards for doc in docs]
    pieces = pieces_in(batch)
    assert [token for piece in sorted(pieces) for token in piece] == sum(docs, [])  # noqa: RUF017
    assert all(any(set(piece) <= set(doc) for doc in docs) for piece in pieces)
    if fit == "whole":
        assert all(doc in pieces for doc in docs if 0 < len(doc) <= length)
    else:
        assert len(packed) == 2 * -(-sum(LENGTHS) // length)
    is_learned = (batch["position_ids"] > 0) & (batch["input_ids"] > 0)
    assert torch.equal(batch["labels"], batch["input_ids"].where(is_learned, -100))
    assert {(t.dtype, t.shape) for t in packed[-1].values()} == {(torch.int64, (length,))}
    assert (pickle.loads(pickle.dumps(packed))[[1, 0, 1]] == batch[[1, 0, 1]]).all()


def test_rows_follow_from_the_seed_and_are_nearly_full(folder):
    lengths = np.random.default_rng(0).lognormal(3.5, 1, 3000).astype(int) + 1
    write_megatron(folder / "a", documents(lengths))
    dataset = IndexedShardDataset(folder, as_dict=True)
    assert lengths.sum() / (128 * len(dataset.packed(128, fit="whole"))) > 0.98
    first, same, other = (dataset.packed(128, seed=seed, pad=7)[:] for seed in (1, 1, 2))
    assert type(first) is dict
    assert first["input_ids"][-1, -1] == 7
    assert torch.equal(first["input_ids"], same["input_ids"])
    assert not torch.equal(first["input_ids"], other["input_ids"])


def test_a_document_longer_than_memory_is_read_in_part(folder):
    with (folder / "a.bin").open("wb") as file:
        file.seek(2 * 5_000_000_000)
        file.write(np.array([1, 2, 3], "uint16"))
    index = build_index(folder, format="tokens", format_options={"dtype": "uint16"})
    packed = IndexedShardDataset(index).packed(4, pad=9)
    assert (len(packed), packed[-1]["input_ids"].tolist()) == (1_250_000_001, [1, 2, 3, 9])


def chat(sample):
    ids = sample["input_ids"]
    return {"input_ids": ids.tolist(), "labels": [-100, -100, *ids[2:].tolist()][: len(ids)]}


def test_a_documents_own_labels_are_packed(tokenizer, folder):
    write_text(folder / "a.jsonl", docs := numbered([4, 3, 5]))
    packed = IndexedShardDataset(folder, as_dict=True).tokenized(tokenizer).map(chat).packed(16)
    labels = packed[:]["labels"]
    assert sorted(labels[labels >= 0].tolist()) == [token for doc in docs for token in doc[2:]]


@pytest.mark.slow
def test_tokens_are_counted_once_and_a_failure_keeps_the_counts(tokenizer, folder, tmp_path):
    for number in range(4):
        write_text(folder / f"{number}.jsonl", numbered([2] * 20, 1 + 100 * number))
    log, stop = tmp_path / "log", tmp_path / "stop"

    def noted(ids):
        if ids[0] > 300 and stop.exists():
            raise RuntimeError("stopped")
        with log.open("a") as file:
            print(int(ids[0]) // 100, file=file)
        return ids

    def reads_of_later_shards(length):
        log.write_text("")
        view = IndexedShardDataset(folder).tokenized(tokenizer).map_dict(input_ids=noted)
        assert len(view.packed(length)) == 160 // length
        return Counter(log.read_text().split()) - Counter({"0": 100})

    stop.touch()
    with pytest.raises(RuntimeError, match="stopped"):
        reads_of_later_shards(4)
    stop.unlink()
    assert reads_of_later_shards(4) == {"3": 20}
    assert reads_of_later_shards(8) == {}


def test_counts_are_not_used_for_other_code_or_another_tokenizer(tokenizer, folder):
    write_text(folder / "a.jsonl", numbered([1] * 10 + [30]))
    dataset = IndexedShardDataset(folder)
    for most in (10, 20):
        cut = dataset.tokenized(tokenizer).map_dict(input_ids=lambda ids, most=most: ids[:most])
        assert len(cut.packed(1)) == 10 + most
    assert len(dataset.tokenized(tokenizer, eos=EOS).packed(1)) == 51
    limits = [10]
    cut = dataset.tokenized(tokenizer).map_dict(input_ids=lambda ids: ids[: limits[0]]).packed(100)
    assert len(cut) == 1
    limits[0] = 20
    with pytest.raises(QueryError, match="has 20 tokens, but had 10"):
        cut[0]


def test_a_long_text_is_tokenized_once_for_all_its_rows(tokenizer, folder):
    write_text(folder / "a.jsonl", [[1, 2, 3, 4] * 10_000])
    calls = []
    view = IndexedShardDataset(folder).tokenized(tokenizer).map(lambda s: calls.append(1) or s)
    packed = view.packed(400)
    assert packed[0]["input_ids"].tolist() == [1, 2, 3, 4] * 100
    calls.clear()
    assert packed[50]["input_ids"].tolist() == [1, 2, 3, 4] * 100
    assert not calls


def test_a_bad_line_is_left_out_only_on_request(tokenizer, folder):
    (folder / "a.jsonl").write_text('{"text": "w1 w2"}\n{"text": \n{"text": "w3"}\n')
    dataset = IndexedShardDataset(folder)
    with pytest.raises(DecodeError, match="line 2"):
        len(dataset.tokenized(tokenizer).packed(4))
    with pytest.warns(TdfsWarning, match="line 2"):
        batch = dataset.on_error("skip").tokenized(tokenizer).packed(4)[:]
    assert sorted(pieces_in(batch)) == [[1, 2], [3]]


@pytest.mark.parametrize("window", [None, 1])
def test_a_loader_resumes_over_more_shards(window, folder):
    for number in range(3):
        write_megatron(folder / str(number), numbered(LENGTHS, 1 + 100 * number))
    packed = IndexedShardDataset(folder).packed(8).rename(ids="input_ids")
    loader = make_loader(packed, batch_size=5, window=window)
    seen, state = [next(iter(loader))["ids"]], loader.state_dict()
    with pytest.raises(CheckpointError):
        make_loader(IndexedShardDataset(folder).packed(8, seed=1), batch_size=5).load_state_dict(
            state
        )
    write_megatron(folder / "3", numbered(LENGTHS, 301))
    loader = make_loader(packed.refreshed(), batch_size=3, window=window)
    loader.load_state_dict(state, allow_growth=True)
    tokens = torch.cat([*seen, *(batch["ids"] for batch in loader)]).ravel()
    assert sorted(tokens[tokens > 0].tolist()) == [n for n in range(300) if 0 < n % 100 <= 71]
    assert sum(map(len, loader)) == 36
