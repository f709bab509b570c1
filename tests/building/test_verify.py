import hashlib
import json
import os

import pytest

from tdfs import build_index
from tests.support import tdz_cases
from tests.support.shards import copy_case, numbered_tar, overwrite, rollout, write_tar, write_zip
from tests.support.tools import tdfs

UNSAMPLED = 100_000  # an offset in a file of a megabyte that the fingerprint does not cover


def test_sound_shards_of_every_kind_pass(samples, folder):
    tdz_cases.CASES["stale_crc"](folder / "a.tdz")
    tdz_cases.CASES["compressed_bzip2"](folder / "b.tdz")
    rollout(3).memmap(folder / "c")
    write_tar(folder / "d.tgz", {"a.txt": b"1"}, "w:gz")
    copy_case("merged", folder)
    build_index(folder, hash=True)
    os.utime(folder / "s-0.tar")
    assert "No problems in 9 shards" in tdfs("verify", folder, "--deep").err


def test_every_problem_is_listed_and_nothing_is_changed(samples, folder):
    write_tar(folder / "big.tar", {"a.bin": bytes(UNSAMPLED), "b.bin": bytes(900_000)})
    path = build_index(folder).path
    before = path.read_bytes()
    (folder / "s-0.tar").unlink()
    os.truncate(folder / "s-2.tar", 1000)
    overwrite(folder / "big.tar", 100_864, b"?", keep_time=True)
    numbered_tar(folder / "s-3.tar", [0])
    problems = [line.split(": ")[:2] for line in tdfs("verify", folder, status=1).out.splitlines()]
    assert problems == [
        ["big.tar", "damaged"], ["s-0.tar", "missing"], ["s-2.tar", "changed"], ["s-3.tar", "new"],
    ]  # fmt: skip
    assert path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (write_tar, {"hash": True}, "differ from the hash"),
        (write_zip, {}, "a.bin fails its CRC"),
        (lambda path, _: rollout(15_000).save(path, archive=True), {}, "memmap fails its CRC"),
    ],
)
def test_deep_finds_payload_changed_in_place(write, options, message, folder):
    write(folder / "shard", {"a.bin": bytes(1_000_000)})
    build_index(folder, **options)
    overwrite(folder / "shard", UNSAMPLED, b"???", keep_time=True)
    tdfs("verify", folder)
    assert message in tdfs("verify", folder, "--deep", status=1).out


@pytest.mark.slow
@pytest.mark.parametrize("remedy", ["restored", "accepted"])
def test_a_refresh_does_not_hash_damage_in(remedy, folder):
    shard = write_tar(folder / "a.tar", {"a.bin": bytes(1_000_000)})
    build_index(folder, hash=True)
    overwrite(shard, UNSAMPLED, b"???")
    assert "differ from their hashes" in tdfs("index", folder).err
    build_index(folder, split="last")
    assert "differ from the hash" in tdfs("verify", folder, "--deep", status=1).out
    if remedy == "restored":
        overwrite(shard, UNSAMPLED, bytes(3))
    assert "differ" not in tdfs("index", folder, *["--hash"] * (remedy == "accepted")).err
    tdfs("verify", folder, "--deep")


def test_deep_checks_the_hashes_in_an_mds_manifest(tmp_path):
    folder, _ = copy_case("to_mds", tmp_path)
    manifest = json.loads((folder / "index.json").read_text())
    right = hashlib.sha1((folder / "shard.00000.mds").read_bytes()).hexdigest()
    for digest, status in [(right, 0), (right[::-1], 1)]:
        manifest["shards"][0]["raw_data"]["hashes"] = {"sha1": digest}
        (folder / "index.json").write_text(json.dumps(manifest))
        report = tdfs("verify", folder, "--deep", status=status).out
    assert "fails the sha1 hash" in report
