"""`tdfs stats` and `tdfs sql --csv`."""

import csv
import io
import json

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from PIL import Image
from tensordict import TensorDict

from tdfs import build_index
from tdfs.cli import app
from tests.support.shards import write_tar
from tests.support.tfrecords import example, write_records


def invoke(*arguments, status=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def rollouts(folder):
    x = torch.tensor([[1.0, torch.nan], [2.0, torch.nan], [torch.inf, torch.nan]])
    TensorDict({"obs": {"x": x}, "t": torch.arange(3) + 2**62}, [3]).save(folder / "a.tdz")
    build_index(folder, columns={"time": "t"})
    return folder


def test_the_table(rollouts):
    lines = [" ".join(line.split()) for line in invoke("stats", rollouts).stdout.splitlines()]
    times = f"3 3 {2**62} {2**62 + 2} 4.61169e+18 0.816497 0 0"
    assert lines == [
        "fields samples count min max mean std nans infs",
        "obs/x 3 2 1 2 1.5 0.5 3 1",
        "[0] 2 1 2 1.5 0.5 0 1",
        "[1] 0 - - - - 3 0",
        f"t {times}",
        "columns samples count min max mean std nans infs",
        f"time {times}",
        "obs/x: the first NaN is in sample 0 (a.tdz, 'a.tdz/0')",
        "obs/x: the first infinity is in sample 2 (a.tdz, 'a.tdz/2')",
    ]


def test_json_is_strict_and_exact(rollouts):
    printed = invoke("stats", rollouts, "--field", "obs", "--field", "time", "--json").stdout
    facts = json.loads(printed, parse_constant=pytest.fail)
    (x,) = facts["fields"].values()
    assert (x["mean"], x["dimensions"]["mean"]) == (1.5, [1.5, None])
    assert x["first_inf"] == {"index": 2, "shard": "a.tdz", "row": 2, "key": "a.tdz/2"}
    assert facts["columns"]["time"]["max"] == 2**62 + 2


def test_a_sound_is_decoded_if_named(folder):
    wave = np.sin(np.arange(5000, dtype=np.float32))
    soundfile.write(file := io.BytesIO(), wave, 8000, "FLOAT", format="WAV")
    write_tar(folder / "a.tar", {"a.wav": file.getvalue(), "a.jpg": b""})
    assert "only if --field names them: jpg" in invoke("stats", folder).stderr
    facts = json.loads(invoke("stats", folder, "--field", "wav", "--json").stdout)
    assert facts["fields"]["wav"]["std"] == pytest.approx(wave.std())


def test_a_bad_sample_fails_the_command_after_the_results(folder):
    write_tar(folder / "a.tar", {"a.cls": b"4", "b.cls": b"four"})
    with pytest.warns(UserWarning, match="sample 'b'"):
        facts = json.loads(invoke("stats", folder, "--json", status=1).stdout)
    assert (facts["skipped"], facts["fields"]["cls"]["mean"]) == (1, 4)


def test_csv_keeps_any_text(folder):
    texts = ['a,"b"', "two\nlines", "cr\rtab\t", "é"]
    write_tar(
        folder / "a.tar", {f"{n}.json": json.dumps({"t": t}).encode() for n, t in enumerate(texts)}
    )
    build_index(folder, columns={"t": "json.t"})
    printed = invoke("sql", folder, "SELECT t, NULL AS n FROM samples", "--csv").stdout_bytes
    rows = list(csv.reader(io.StringIO(printed.decode(), newline="")))
    assert rows == [["t", "n"], *([text, ""] for text in texts)]
    invoke("sql", folder, "SELECT 1", "--csv", "--json", status=2)


def test_csv_keeps_formulas_from_running(folder):
    write_tar(folder / "a.tar", {"a.txt": b"a"})
    formulas = ["=1+1", " =A1", "\t=A1", "-2+3", "+SUM(A1)", "@SUM(A1)", "-A1|B1"]
    others = ["-a3Xk", "-a_3-Xk", "@name", "+49", "-1.5e+30", "-", "a=b"]
    query = 'SELECT -1e30 AS "=n", ' + ", ".join(f"'{text}'" for text in formulas + others)
    result = invoke("sql", folder, query, "--csv")
    names, row = csv.reader(io.StringIO(result.stdout))
    assert (names[0], row) == ("'=n", ["-1e+30", *(f"'{text}" for text in formulas), *others])
    assert "8 values" in result.stderr
    exact = json.loads(invoke("sql", folder, query, "--json").stdout)
    assert list(exact.values())[1:] == formulas + others


def test_a_tfrecord_s_images_are_told_from_its_other_bytes(folder):
    Image.new("RGB", (4, 2), (10, 20, 30)).save(file := io.BytesIO(), "PNG")
    images = {"image/encoded": [file.getvalue()], "frames": [file.getvalue()] * 2}
    others = {"image/format": [b"PNG"], "words": [b"a", b"b"], "n": [1]}
    write_records(folder / "a.tfrecord", [example(images | others)])
    assert invoke("stats", folder).stderr.endswith("names them: frames, image/encoded\n")
    for name, count in (("image/encoded", 24), ("image", 24), ("frames", 48)):
        fields = json.loads(invoke("stats", folder, "--field", name, "--json").stdout)["fields"]
        (found,) = fields.values()
        assert (found["count"], np.ravel(found["dimensions"]["mean"]).tolist()) == (
            count,
            [10, 20, 30],
        )


def test_stats_cover_all_splits(folder):
    for split, label in (("train", b"10"), ("test", b"21")):
        write_tar(folder / f"{split}.tar", {"a.cls": label})
    assert "15.5" in invoke("stats", folder).stdout
