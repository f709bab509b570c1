"""Pretrain a small GPT-2 on a 70/30 mix of text and of a token file.

    torchrun --standalone --nproc-per-node 2 train_gpt.py text/ tokens.bin checkpoint.pt

`text/` has Parquet or JSON Lines files with a field `text`. `tokens.bin` has GPT-2's tokens, as
nanoGPT writes them. Stop it at any time and run it again, with any number of processes: it goes on
from its last checkpoint, and no token is lost or repeated.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import tdfs

CONTEXT = 32
STEPS_BETWEEN_CHECKPOINTS = 5


def blend(text: Path, tokens: Path, rows: int) -> tdfs.DatasetView:
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    eos = tokenizer.eos_token_id
    raw = tdfs.build_index(tokens, format="tokens", format_options={"dtype": "uint16", "eos": eos})
    sources = [
        tdfs.IndexedShardDataset(text, as_dict=True).tokenized(tokenizer, eos=eos),
        tdfs.IndexedShardDataset(raw, as_dict=True),
    ]
    return tdfs.mix([one.packed(CONTEXT) for one in sources], weights=[0.7, 0.3], length=rows)


def train(
    text: Path,
    tokens: Path,
    checkpoint: Path,
    rows: int,
    after_step: Callable[[int, dict[str, torch.Tensor], float], None],
) -> None:
    dist.init_process_group("gloo")
    loader = tdfs.make_loader(blend(text, tokens, rows), batch_size=4, window=4, pad=False)

    torch.manual_seed(0)
    sizes = {"n_positions": CONTEXT, "n_embd": 16, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    parallel = DistributedDataParallel(model)
    with parallel.join():  # without padding, a rank may have one batch more than another
        for batch in loader if loader.epoch == 0 else ():
            optimizer.zero_grad()
            (loss := parallel(**batch).loss).backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0 and step % STEPS_BETWEEN_CHECKPOINTS == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                # By rename, so that a kill leaves either the old checkpoint or the new one.
                torch.save({"step": step, **states}, checkpoint.with_suffix(".partial"))
                checkpoint.with_suffix(".partial").rename(checkpoint)
            after_step(step, batch, loss.item())
    del parallel  # torch can deadlock if this outlives the group
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Pretrain a small GPT-2.")
    for name in ("text", "tokens", "checkpoint"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", type=int, default=10_000, help="how many rows to train on")
    train(**vars(parser.parse_args()), after_step=lambda step, _, loss: print(step, f"{loss:.2f}"))
