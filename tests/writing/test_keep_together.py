"""`tdfs pack --keep-together`."""

from itertools import groupby

import pytest
import torch
from click.testing import CliRunner
from tensordict import TensorDict

from tdfs import IndexedShardDataset, ShardWriter, TdfsError, build_index
from tdfs.cli.pack import pack as command

each_suffix = pytest.mark.parametrize("suffix", [".tar", ".tar.zst", ".tdz"])
LENGTHS = [3, 1, 4, 2, 12, 2, 2, 5, 1]
EPISODES = [episode for episode, length in enumerate(LENGTHS) for _ in range(length)]


@pytest.fixture
def source(folder):
    """Flat shards that cut the episodes."""
    torch.manual_seed(0)
    total = len(EPISODES)
    noise = torch.randint(256, (total, 20_000), dtype=torch.uint8)
    fields = {"n": torch.arange(total), "info": {"episode": torch.tensor(EPISODES)[:, None]}}
    for shard, rows in enumerate(TensorDict({**fields, "noise": noise}, [total]).split(7)):
        rows.save(folder / f"{shard}.tdz")
    return folder


def pack(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def shards_of(out):
    """The source's sample numbers in each shard."""
    dataset = IndexedShardDataset(out, nested=True, fields=["n"])
    pairs = zip(dataset.column("shard"), dataset[:]["n"].tolist(), strict=True)
    return [[n for _, n in rows] for _, rows in groupby(pairs, lambda pair: pair[0])]


def episodes_in(shards):
    return [[episode for episode, _ in groupby(EPISODES[n] for n in shard)] for shard in shards]


@each_suffix
@pytest.mark.parametrize("limit", [("--max-samples", 6), ("--max-bytes", 138_500)])
def test_shards_are_filled_with_whole_runs(suffix, limit, source, tmp_path):
    out = tmp_path / "out"
    said = pack(source, out / f"%d{suffix}", *limit, "--keep-together", "info/episode").output
    shards = shards_of(out)
    assert [n for shard in shards for n in shard] == list(range(len(EPISODES)))
    assert episodes_in(shards[:1]) == [[0, 1]]
    assert [4] in episodes_in(shards)
    assert sum(map(len, episodes_in(shards))) == len(LENGTHS)
    assert said.count("each has a shard to itself") == 1
    if limit[0] == "--max-bytes":
        assert sum(path.stat().st_size > limit[1] for path in out.glob(f"*{suffix}")) == 1
    else:
        assert episodes_in(shards) == [[0, 1], [2, 3], [4], [5, 6], [7, 8]]
    everything = IndexedShardDataset(out, nested=True)[:]
    assert everything["noise"].equal(IndexedShardDataset(source)[:]["noise"])


def test_runs_are_shuffled_whole(source, tmp_path):
    options = ["--max-samples", 12, "--keep-together", "info/episode", "--shuffle", 1]
    assert "warning" not in pack(source, tmp_path / "out" / "%d.tdz", *options).output
    shards = shards_of(tmp_path / "out")
    order = [episode for shard in episodes_in(shards) for episode in shard]
    assert order != sorted(order) == list(range(len(LENGTHS)))
    expected = [n for episode in order for n, e in enumerate(EPISODES) if e == episode]
    assert [n for shard in shards for n in shard] == expected


def test_an_attached_column_with_gaps_after_a_filter(folder, tmp_path):
    with ShardWriter(folder / "all.tar") as writer:
        for n in range(9):
            writer.write({"__key__": f"k{n}", "n": n})
    table = tmp_path / "groups.csv"
    table.write_text("key,clip\nk0,a\nk1,b\nk2,x\nk3,b\nk8,c\n")
    with pytest.warns(match="sample"):
        build_index(folder).attach(table)
    options = ["--max-samples", 2, "--keep-together", "clip", "--where", "key <> 'k2'"]
    pack(folder, tmp_path / "out" / "%d.tar", *options)
    assert shards_of(tmp_path / "out") == [[0], [1, 3], [4, 5], [6, 7], [8]]


def test_a_run_moves_whole_when_its_keys_clash_with_the_shard(folder, tmp_path):
    for shard, samples in enumerate([{"a": 0, "b": 1}, {"b": 2, "c": 3}]):
        with ShardWriter(folder / f"{shard}.tar") as writer:
            for key, n in samples.items():
                writer.write({"__key__": key, "n": n})
    said = pack(folder, tmp_path / "out" / "%d.tar", "--keep-together", "shard").output
    assert "end early" in said
    assert shards_of(tmp_path / "out") == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("episod", "not among the columns"), ("noise", r"0\.tdz.*noise.*single number or text")],
)
def test_what_has_no_runs(name, cause, source, tmp_path):
    with pytest.raises(TdfsError, match=cause):
        pack(source, tmp_path / "out" / "%d.tdz", "--keep-together", name)
    assert not (tmp_path / "out").exists()


def test_loose_files_have_no_columns(folder, tmp_path):
    done = pack("--files", folder, tmp_path / "out" / "%d.tar", "--keep-together", "key")
    assert done.exit_code == 2
    assert "needs shards" in done.output
