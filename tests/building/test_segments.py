"""An index in segments answers as one file does, and a change writes only what it must."""

import gc
import json
import os
import pickle
import random
import sys
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdfs import Index, IndexedShardDataset, ShardError, TdfsError, build_index, make_loader
from tests.support.published import write_file
from tests.support.servers import FileServer
from tests.support.shards import rollout, write_tar
from tests.support.tools import TOP, python, run, tdfs

COLUMNS = {"label": "cls"}
QUERIES = [
    "SELECT * FROM samples ORDER BY number",
    "SELECT number, shard, row FROM samples WHERE number % 7 = 0 ORDER BY 1",
    "SELECT key FROM samples WHERE label > (SELECT avg(label) FROM samples) ORDER BY number",
    "SELECT path, offset, size FROM members ORDER BY shard, offset",
    "SELECT name, first_sample, samples FROM shards",
]


def write_shard(folder, number, count=10):
    keys = [f"d{n % 2}/{n % 10}-{number}" for n in range(count)]
    members = {f"{key}.cls": b"%d" % (number + n) for n, key in enumerate(keys)}
    members |= {f"{key}.txt": key.encode() for key in keys[::3]}
    return write_tar(folder / f"s-{number}.tar{'.gz' * (number == 3)}", members)


@pytest.fixture
def data(tmp_path):
    for number in range(9):
        write_shard(tmp_path / "data", number)
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "index"


def segmented(data, out, **options):
    return build_index(data, output=out, **{"segment_samples": 20, "columns": COLUMNS} | options)


def segments(out):
    return {path.name for path in out.glob("*/*.sqlite")}


def answers(index):
    dataset = IndexedShardDataset(index, decode=False, as_dict=True)
    order = random.Random(0).choices(range(len(index)), k=60)
    parts = dataset.split(a=0.5, b=0.5), dataset.split(a=0.5, b=0.5, by="label")
    tars = dataset.where("shard LIKE '%.tar%'")
    files = fsspec.filesystem(
        "tdfs", source=str(index.path), view="merged", skip_instance_cache=True
    )
    return repr(
        {
            "sql": [list(index.sql(query)) for query in QUERIES],
            "batch": index.read(order),
            "single": [dataset[n] for n in order[:9]],
            "columns": [dataset.column(name).tolist() for name in ("key", "size", "label")],
            "at": dataset.with_columns(own="key")[order[0]],
            "by key": tars.get("d1/3-4"),
            "splits": [own["a"].column("number").tolist() for own in parts],
            "join": tars.join(tars.where("label % 2 = 0"), prefix="r_").column("key").tolist(),
            "having": len(dataset.having("txt")),
            "order": list(make_loader(dataset, batch_size=7, seed=1).sampler),
            "files": {path: files.cat(path) for path in files.ls("d1", detail=False)},
        }
    )


def assert_as_one_file(index, data):
    assert answers(index) == answers(build_index(data, columns=COLUMNS))


def test_the_answers_are_those_of_one_file(data, out):
    rollout(4).save(data / "t.tdz")
    index = segmented(data, out, jobs=2)
    assert len(segments(out)) >= 3
    assert_as_one_file(Index(out), data)
    assert pickle.loads(pickle.dumps(index)).read([50, 3]) == index.read([50, 3])
    tdfs("verify", out, "--deep")


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "files", "recursive"])
def test_shards_that_are_read_otherwise(kind, tmp_path, out):
    for number in range(4):
        rows = [{"id": f"{number}-{n}", "n": n} for n in range(20)]
        path = tmp_path / "data" / f"{number}.{kind}"
        if kind == "jsonl":
            write_file(path, "\n".join(map(json.dumps, rows)).encode())
        elif kind == "parquet":
            write_file(path, b"")
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif kind == "files":
            for row in rows:
                write_file(path / f"{row['id']}.txt", b"text")
        else:
            inner = {f"{n}.tar": write_shard(tmp_path, 4 + n).read_bytes() for n in range(2)}
            write_tar(path.with_suffix(".tar"), inner)
    options = {"recursive": True, "key_field": "id", "columns": {}}
    whole, parts = build_index(path.parent, **options), segmented(path.parent, out, **options)
    assert len(segments(out)) == 4
    assert list(parts.sql(QUERIES[0])) == list(whole.sql(QUERIES[0]))
    assert parts.read(range(79, 0, -3)) == whole.read(range(79, 0, -3))


def test_a_refresh_writes_only_what_is_new(data, out):
    segmented(data, out)
    before = segments(out)
    write_shard(data, 1, count=8)
    (data / "s-7.tar").unlink()
    index = build_index(data, output=out)
    assert len(segments(out) - before) == 1
    assert_as_one_file(index, data)


def test_growth_leaves_few_segments_and_a_reader_keeps_its_own(data, out):
    reader = segmented(data, out, segment_samples=1000)
    expected = Index(data).read(range(90))
    for number in range(9, 25):
        write_shard(data, number)
        build_index(data, output=out).close()
        gc.collect()
    assert reader.read(range(90)) == expected
    held = segments(out)
    del reader
    gc.collect()
    write_shard(data, 25, count=1)
    assert_as_one_file(build_index(data, output=out), data)
    assert held - segments(out)
    assert len(segments(out)) <= 7


def test_tables_and_columns_are_attached(data, out):
    def attached(index):
        keys = [f"{n % 10}-{n // 10}.cls" for n in range(1, 100, 2)]
        with pytest.warns(UserWarning, match="no partner"):
            index = index.attach({"key": keys, "score": list(range(50))})
        index = index.attach({"id": [4, 4, 9], "tag": [1, 2, 3]}, on="id", to="label", many=True)
        return index.attach(columns={"text": "txt"})

    assert answers(attached(segmented(data, out))) == answers(
        attached(build_index(data, columns=COLUMNS))
    )
    write_shard(data, 9)
    with pytest.warns(UserWarning, match="found no row"):
        assert answers(build_index(data, output=out)) == answers(Index(data))


@pytest.mark.parametrize("how", ["missing", "cut", "flipped"])
def test_a_bad_segment_is_named_and_rebuilt_alone(how, data, out):
    segmented(data, out).close()
    before, bad = segments(out), next(out.glob("*/*.sqlite"))
    content = bad.read_bytes()
    bad.unlink()
    if how != "missing":
        bad.write_bytes(content[:9000] if how == "cut" else content.replace(b"512,", b"513,"))
    with pytest.raises(TdfsError, match=bad.name):
        Index(out).read(range(90))
    assert bad.name in tdfs("verify", out, status=1).err
    assert "scanned 9" not in tdfs("index", data, "-o", out).err
    assert len(segments(out) - before) == 1
    assert_as_one_file(Index(out), data)


def test_a_failed_build_goes_on_from_its_finished_segments(data, out):
    (data / "s-8.tar").write_bytes((data / "s-8.tar").read_bytes()[:700])
    with pytest.raises(ShardError, match="s-8"):
        segmented(data, out, jobs=1)
    finished = segments(out)
    write_shard(data, 8)
    assert_as_one_file(segmented(data, out), data)
    assert len(finished) >= 3
    assert finished < segments(out)


@pytest.mark.parametrize("parts_have_segments", [False, True])
def test_merging_copies_no_rows(parts_have_segments, data, out, tmp_path):
    parts = [tmp_path / f"part-{n}" for n in range(2)]
    for n, part in enumerate(parts):
        more = ["--segment-samples", "20"] * parts_have_segments
        tdfs("index", data, "--part", f"{n}/2", "--column", "label=cls", "-o", part, *more)
    tdfs("merge", *parts, "-o", out, "--segment-samples", "5")
    assert min(path.stat().st_nlink for path in out.glob("*/*.sqlite")) > 1
    assert_as_one_file(Index(out), data)
    assert_as_one_file(build_index(out, output=tmp_path / "one.sqlite"), data)


def test_one_file_becomes_segments_and_back(data):
    expected = answers(build_index(data, columns=COLUMNS))
    assert answers(build_index(data, segment_samples=20)) == expected
    assert len(segments(data)) >= 3
    assert answers(Index(data)) == expected
    assert answers(build_index(data, segment_samples=0)) == expected


def test_by_url_a_sample_takes_the_manifest_and_one_segment(data, out, tmp_path):
    segmented(data, out)
    with FileServer(tmp_path) as server:
        index = pickle.loads(pickle.dumps(Index(f"{server.url}/index")))
        assert index.read([55]) == Index(out).read([55])
        assert len({get.path for get in server.take_gets() if ".segments/" in get.path}) == 1
        assert list(index.sql(QUERIES[2])) == list(Index(out).sql(QUERIES[2]))


@pytest.mark.slow
def test_open_files_stay_bounded(tmp_path, out):
    first = write_shard(tmp_path / "data", 0)
    for number in range(1, 120):
        os.link(first, first.with_name(f"s-{number}.tar"))
    segmented(first.parent, out, segment_samples=1)
    code = f"""
import resource, tdfs
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
index = tdfs.Index({str(out)!r})
print(len(index.read(range(0, 1200, 7))), *index.sql("SELECT sum(label) AS s FROM samples"))
"""
    assert python(code).strip().split(maxsplit=1) == ["172", "{'s': 5400}"]


def test_a_pass_is_made_once_for_each_build(data, monkeypatch):
    monkeypatch.setattr("indexer.reading.passes._FEWEST_SAMPLES", 0)

    def views():
        dataset = IndexedShardDataset(data)
        low, high = dataset.where("label < ?", 5), dataset.where("label < ?", 9)
        splits = (
            own.split(a=0.5, b=0.5, by=by)["a"] for own in (low, high) for by in (None, "label")
        )
        return low, high, high.join(low, prefix="r_"), low.join(high, prefix="r_"), *splits

    build_index(data, columns=COLUMNS)
    expected = [view.column("number").tolist() for view in views()]
    assert len(set(map(len, expected))) > 3
    with monkeypatch.context() as patched:
        for name in (
            "columns.Columns.matches",
            "by_key.samples_with_keys",
            "subsets.parts_by_hash",
        ):
            patched.setattr(f"indexer.reading.{name}", None)
        assert [view.column("number").tolist() for view in views()] == expected
    write_shard(data, 0, count=2)
    assert len(views()[0]) == len(expected[0]) - 3


@pytest.fixture
def dali_idx(tmp_path, out):
    members = {
        "d/a.seg.bin": b"1",
        "d/a.cls": b"22",
        ".hidden": b"",
        "b.seg.bin": b"333",
        "b.cls": b"4",
    }
    tar = write_tar(tmp_path / "data/a.tar", members)
    segmented(tar.parent, out)
    run(sys.executable, TOP / "docs/examples/write_dali_idx.py", out, tmp_path / "idx")
    return tar, tmp_path / "idx/a.tar.idx"


def test_the_example_for_dali_has_the_offsets_of_tarfile(dali_idx):
    with tarfile.open(dali_idx[0]) as tar:
        at = {one.name: f"{one.offset_data} {one.size} {one.name}" for one in tar}
    lines = (f"seg.bin {at[f'{key}.seg.bin']} cls {at[f'{key}.cls']}" for key in ("d/a", "b"))
    assert dali_idx[1].read_text().splitlines() == ["v1.2 2", *lines]


def test_dali_reads_by_those_files(dali_idx):
    dali = pytest.importorskip("nvidia.dali", reason="DALI is too large to install for one test")
    tar, idx = map(str, dali_idx)
    with (pipeline := dali.Pipeline(batch_size=2, num_threads=1, device_id=None)):
        pipeline.set_outputs(
            dali.fn.readers.webdataset(paths=[tar], index_paths=[idx], ext=["seg.bin"])
        )
    (files,) = pipeline.run()
    assert [files.at(n).tobytes() for n in range(2)] == [b"1", b"333"]


def test_only_segments_are_cleared_away(data, out):
    write_file(notes := out / "manifest.segments/notes.sqlite", b"")
    segmented(data, out)
    assert notes.exists()
