"""Attached tables that change under a running job."""

import pandas as pd
import pytest

from tdfs import IndexedShardDataset, SourceError, TdfsWarning, build_index
from tests.support.shards import numbered_tar
from tests.support.tools import tdfs

pytestmark = pytest.mark.filterwarnings("error::tdfs.TdfsWarning")

WAITS = "left for later, as it may still be being written"


def write(path, numbers):
    frame = pd.DataFrame({"key": [f"{n:06}" for n in numbers], "x": [1000 + n for n in numbers]})
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False)


def start(folder, suffix="csv"):
    numbered_tar(folder / "0.tar", range(2))
    write(folder / f"0.{suffix}", range(2))
    return IndexedShardDataset(build_index(folder).attach(folder / f"*.{suffix}")).where("x > 0")


def refreshed(dataset):
    """Its values, and all that was said."""
    with pytest.warns(TdfsWarning) as said:
        values = dataset.refreshed().column("x").tolist()
    return values, "\n".join(str(warning.message) for warning in said)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "jsonl", "parquet"])
@pytest.mark.parametrize("length", [0, 5, 6, -3])
@pytest.mark.parametrize("name", ["0", "new"])
@pytest.mark.slow
def test_a_half_written_file_waits_alone(name, length, suffix, folder):
    dataset, path = start(folder, suffix), folder / f"{name}.{suffix}"
    write(path, [0, 1, 3] if name == "0" else [3])
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    before = (folder / "tdfs.sqlite").stat().st_ino
    assert WAITS in tdfs("ls", folder).err
    assert (folder / "tdfs.sqlite").stat().st_ino == before
    numbered_tar(folder / "1.tar", [2, 3])
    write(folder / f"1.{suffix}", [2])
    values, said = refreshed(dataset)
    assert values == [1000, 1001, 1002]
    assert f"{path.name}: {WAITS}" in said
    path.write_bytes(whole)
    assert dataset.refreshed().column("x").tolist() == [1000, 1001, 1002, 1003]


def test_patience_ends(folder, wait):
    dataset = start(folder)
    (folder / "0.csv").write_text("key,x\n000000,1000\n000001,1001\n000002,2")
    numbered_tar(folder / "1.tar", [2])
    wait(30)
    assert dataset.refreshed().column("x").tolist() == [1000, 1001, 2]
    (folder / "1.csv").touch()
    with pytest.raises(SourceError, match="empty"):
        build_index(folder)
    wait(600)
    with pytest.raises(SourceError, match="empty"):
        dataset.refreshed()


def test_a_file_that_is_at_odds_with_another(folder):
    dataset = start(folder)
    write(folder / "1.csv", [1])
    numbered_tar(folder / "1.tar", [2])
    values, said = refreshed(dataset)
    assert (values, WAITS in said, "is repeated" in said) == ([1000, 1001], True, True)
    assert "1 new sample found no row" in said


def test_a_refresh_says_what_found_no_partner(folder, wait):
    dataset = start(folder)
    write(folder / "1.csv", [7])
    assert "1.csv: none of its rows matches a sample" in refreshed(dataset)[1]
    numbered_tar(folder / "1.tar", [2, 3])
    assert "2 new samples found no row, such as in 1.tar" in refreshed(dataset)[1]
    numbered_tar(folder / "2.tar", [7])
    assert len(dataset.refreshed()) == 3  # with no word of those again
    write(folder / "2.csv", [])
    wait(30)
    said = refreshed(dataset)[1]
    assert "2.csv: it has no rows" in said
    assert "2 samples found no row" in said


def test_a_file_that_is_cut_short_waits_and_then_is_an_error(folder, wait):
    dataset = start(folder)
    write(folder / "0.csv", [0])
    assert refreshed(dataset)[0] == [1000, 1001]
    wait(600)
    with pytest.raises(SourceError, match="no longer has the row for '000001'"):
        dataset.refreshed()
