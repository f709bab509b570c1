"""Packed rows with real models, which are loaded by name."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tdfs import IndexedShardDataset
from tests.support.tools import torchrun

pytestmark = pytest.mark.slow

TEXTS = [f"Story {n}:" + " the cat sat on the mat" * (1 + n % 5) for n in range(90)]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.mark.parametrize("fit", ["cut", "whole"])
def test_a_packed_row_has_the_loss_of_its_documents(fit, tokenizer, folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    pq.write_table(pa.table({"text": TEXTS[:3]}), folder / "a.parquet")
    dataset = IndexedShardDataset(folder, as_dict=True).tokenized(tokenizer, eos=50256)
    (batch,) = torch.utils.data.DataLoader(dataset.packed(64, fit=fit))
    alone = [torch.tensor([[*tokenizer(text)["input_ids"], 50256]]) for text in TEXTS[:3]]
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in alone]
        expected = sum(losses) / sum(ids.numel() - 1 for ids in alone)
        assert model(**batch).loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_pretraining_survives_a_kill_with_every_token_once(tokenizer, tmp_path):
    (tmp_path / "text").mkdir()
    tokens, rows = Counter(), 0
    for shard in range(3):
        pq.write_table(pa.table({"text": TEXTS[shard::3]}), tmp_path / "text" / f"{shard}.parquet")
        own = [n for ids in tokenizer(TEXTS[shard::3])["input_ids"] for n in (*ids, 50256)]
        tokens, rows = tokens + Counter(own), rows + -(-len(own) // 32)
    assert rows % 7 == 0  # so that 70% of the mix is all of them
    raw = np.arange(20_000, 20_000 + rows // 7 * 3 * 32, dtype="uint16")
    raw[::50] = 50256
    raw.tofile(tmp_path / "tokens.bin")
    code = f"""
        import json, os, pathlib, signal, sys
        import train_gpt

        job, rank = sys.argv[1], os.environ["RANK"]

        def after_step(step, batch, loss):
            with open(f"{{job}}-{{rank}}.log", "a") as log:
                print(json.dumps([step, loss, batch["input_ids"].ravel().tolist()]), file=log)
            if (job, rank, step) == ("killed", "1", 7):
                os.kill(os.getpid(), signal.SIGKILL)

        paths = map(pathlib.Path, ["text", "tokens.bin", "checkpoint.pt"])
        train_gpt.train(*paths, {rows // 7 * 10}, after_step)
    """

    def steps(job):
        logs = tmp_path.glob(f"{job}-*.log")
        return sorted(json.loads(line) for log in logs for line in log.read_text().splitlines())

    killed = torchrun(2, code, tmp_path, "killed", check=False)
    assert b"SIGKILL" in killed.stderr, killed.stderr.decode()
    torchrun(1, code, tmp_path, "resumed")
    kept = [entry for entry in steps("killed") if entry[0] <= 5] + steps("resumed")
    seen = Counter(token for _, _, ids in kept for token in ids if token)  # 0 is padding
    assert seen == tokens + Counter(raw.tolist())
    assert kept[-1][1] < kept[0][1] - 1
