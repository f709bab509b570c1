"""Language models: JSON Lines in place, tokenizing, and packed rows from a token file."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal, timed
from benchmarks.reading import epoch
from benchmarks.workloads import Workloads, shuffled_batches

_CONTEXT, _PACKED_BATCH, _TEXT_BATCH = 2048, 32, 256


def _lengths(count: int, median: int) -> list[int]:
    return (np.random.default_rng(0).lognormal(np.log(median), 1, count).astype(int) + 1).tolist()


def _write_lines(folder: Path, count: int) -> None:
    """Words of Python's own licence, about 1 KB to a line."""
    words = np.array((Path(os.__file__).parent / "LICENSE.txt").read_text().split(" "))
    generator = np.random.default_rng(0)
    with (folder / "shard.jsonl").open("w") as file:
        for number, length in enumerate(_lengths(count, 85)):
            text = " ".join(words[generator.integers(len(words), size=length)])
            row = {"id": number, "text": text, "meta": {"url": f"page/{number}", "score": 0.5}}
            print(json.dumps(row), file=file)


def _write_tokens(folder: Path, count: int) -> None:
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "shard.bin"), np.uint16)
    for length in _lengths(count, 400):
        builder.add_document(torch.randint(50_000, (length,)), [length])
    builder.finalize(str(folder / "shard.idx"))


def jsonl(workloads: Workloads) -> Rows:
    import datasets

    datasets.disable_progress_bars()
    count = workloads.sized(200_000)
    (shard,) = workloads.made(f"lines-{count}", partial(_write_lines, count=count))
    batches = shuffled_batches(count, _TEXT_BATCH)[: workloads.sized(200)]

    def ours() -> Any:
        index = tdfs.build_index(shard, output=workloads.scratch("lines") / "index.sqlite")
        return tdfs.IndexedShardDataset(index, as_dict=True)

    def theirs() -> Any:
        return datasets.Dataset.from_json(str(shard), cache_dir=str(workloads.scratch("datasets")))

    peer = Peer("`datasets`", lambda: timed(lambda: theirs()[batches[0]]))
    yield Row(
        "From 200 MB of JSON Lines to the first batch", timed(lambda: ours()[batches[0]]), [peer]
    )
    dataset = ours()

    def arrow_copy() -> Measure:
        copy = theirs()
        require_equal(dataset[batches[0]]["text"], copy[batches[0]]["text"], "the text")
        return epoch(copy.__getitem__, batches)

    peer = Peer("`datasets`, on its Arrow copy", arrow_copy)
    work = "Shuffled JSON Lines of 1 KB, samples"
    yield Row(work, epoch(dataset.__getitem__, batches), [peer], _TEXT_BATCH * len(batches))

    def kilobytes(path: Path) -> Measure:
        return lambda: {"Size, KB": path.stat().st_size / 1000}

    peer = Peer("the file", partial(kilobytes, shard), "floors")
    yield Row("The index of those lines", kilobytes(dataset.index.path), [peer], pairs=1)
    yield _tokenized(dataset, batches[: workloads.sized(20)])


def _tokenized(dataset: Any, batches: list[list[int]]) -> Row:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)
    view = dataset.tokenized(tokenizer)

    def in_memory() -> Measure:
        def encode(texts: list[str]) -> list[list[int]]:
            return [found.ids for found in tokenizer.backend_tokenizer.encode_batch_fast(texts)]

        texts = [dataset[batch]["text"] for batch in batches]
        ours = [ids.tolist() for ids in view[batches[0]]["input_ids"]]
        require_equal(ours, encode(texts[0]), "the tokens")
        return epoch(encode, texts)

    peer = Peer("the tokenizer on text in memory", in_memory, "floors")
    work = "`tokenized` JSON Lines, samples"
    return Row(work, epoch(view.__getitem__, batches), [peer], _TEXT_BATCH * len(batches))


def packed(workloads: Workloads) -> Rows:
    count = workloads.sized(100_000)
    shard, _ = workloads.made(f"tokens-{count}", partial(_write_tokens, count=count))
    documents = tdfs.IndexedShardDataset(shard, as_dict=True)
    rows = documents.packed(_CONTEXT)
    batches = shuffled_batches(len(rows) - 1, _PACKED_BATCH)[: workloads.sized(200)]

    def memmap_loop() -> Measure:
        """nanoGPT's, which knows no documents."""

        def read(batch: list[int]) -> list[torch.Tensor]:
            starts = [_CONTEXT * row for row in batch]
            parts = ([tokens[s + n : s + n + _CONTEXT] for s in starts] for n in (0, 1))
            return [
                torch.stack([torch.from_numpy(p.astype(np.int64)) for p in own]) for own in parts
            ]

        tokens = np.memmap(shard, np.uint16, "r")
        return epoch(read, batches)

    def megatron() -> Measure:
        theirs = _gpt_dataset(shard.with_suffix(""))
        return epoch(
            lambda batch: torch.utils.data.default_collate([theirs[n] for n in batch]), batches
        )

    peers = [
        Peer("a bare memmap loop", memmap_loop, "floors"),
        Peer("Megatron's `GPTDataset`", megatron),
    ]
    work = "Packed rows of 2,048, with positions and labels, tokens"
    yield Row(
        work, epoch(rows.__getitem__, batches), peers, _CONTEXT * _PACKED_BATCH * len(batches)
    )

    def length(view: Any) -> Measure:
        return lambda: {"Rows": len(view)}

    peer = Peer('`fit="cut"`', partial(length, rows), "floors")
    yield Row('`fit="whole"`', length(documents.packed(_CONTEXT, fit="whole")), [peer], pairs=1)


def _gpt_dataset(prefix: Path) -> Any:
    """With positions that restart at each document, and without its attention mask."""
    from types import SimpleNamespace

    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    tokenizer = SimpleNamespace(eod=50_256, pad=-1, vocab_size=50_257, unique_identifiers={})
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=_CONTEXT,
        tokenizer=tokenizer,
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    stored = IndexedDataset(str(prefix))
    return GPTDataset(
        stored, str(prefix), np.arange(len(stored), dtype="i4"), None, Split.train, config
    )
