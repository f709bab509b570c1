"""Finding, checking and using TFRecord shards."""

import io
import json
import sys
import tarfile
import wave
import zlib

import numpy as np
import pytest

from tdfs import (
    ImageDecoder,
    Index,
    IndexedShardDataset,
    ShardError,
    StaleShardError,
    TdfsError,
    build_index,
)
from tests.support.compare import in_tree
from tests.support.servers import FileServer
from tests.support.shards import image_bytes, numbered_tar, overwrite
from tests.support.tfrecords import as_python, example, samples_in, write_records
from tests.support.tools import bytes_read, tdfs

PIXELS = np.random.default_rng(0).integers(256, size=(4, 12, 10, 3), dtype="u1")
IMAGES = [image_bytes(pixels, "jpeg" if n % 2 else "png") for n, pixels in enumerate(PIXELS)]


@pytest.fixture
def photos(folder):
    records = [
        example(
            {
                "image/encoded": [image],
                "image/filename": [b"n%d" % n],
                "image/class/label": [200 + n % 2],
                "image/object/xmin": [0.5] * n or float,
                "image/object/text": [b"cat"] * n or bytes,
            },
            {"frames": [[IMAGES[0]], [IMAGES[1]]]},
        )
        for n, image in enumerate(IMAGES)
    ]
    write_records(folder / "train-00000-of-00001", records)
    return folder


def numbered(numbers, size=10):
    return [example({"n": [n], "data": [np.random.default_rng(n).bytes(size)]}) for n in numbers]


def numbers_in(source):
    return [sample["n"] for sample in samples_in(source, fields=["n"])]


def test_names_with_slashes(photos):
    batch = IndexedShardDataset(photos, fields=["image/encoded", "image/class/label"])[:]
    assert (batch["image/encoded"], batch["image/class/label"].tolist()) == (IMAGES, [200, 201] * 2)
    nested = IndexedShardDataset(photos, nested=True, fields=["image/class"])[1]
    assert nested["image", "class", "label"] == 201
    assert build_index(photos).read([2], fields=["image/encoded"]) == [{"image/encoded": IMAGES[2]}]
    assert samples_in(photos, decode=False) == samples_in(photos)


def test_images_are_decoded_when_asked_for(photos):
    decode = {"image/encoded": ImageDecoder(), "frames": "stored", "image/filename": bytes.decode}
    sample = IndexedShardDataset(photos, decode=decode, as_dict=True)[2]
    assert np.array_equal(sample["image/encoded"].permute(1, 2, 0), PIXELS[2])
    assert np.array_equal(sample["frames"][0].permute(1, 2, 0), PIXELS[0])
    assert sample["image/filename"] == "n2"
    sample = IndexedShardDataset(photos, decode="pil", as_dict=True)[2]
    assert (sample["image/encoded"].format, sample["frames"][1].format) == ("PNG", "JPEG")
    assert (sample["image/filename"], sample["image/object/text"]) == (b"n2", [b"cat"] * 2)


def test_features_as_files(photos):
    files = in_tree(photos, "0", view="samples")
    assert (files["0/image/encoded.png"], files["1/image/encoded.jpg"]) == tuple(IMAGES[:2])
    assert files["1/image/class/label.txt"] == b"201\n"
    assert np.load(io.BytesIO(files["2/image/object/xmin.npy"])).tolist() == [0.5, 0.5]
    assert json.loads(files["2/image/object/text.json"]) == ["cat", "cat"]
    assert (files["3/frames.0.png"], files["3/frames.1.jpg"]) == tuple(IMAGES[:2])


def test_columns_and_keys(photos):
    columns = {
        "y": "image/class/label",
        "first": "image/class/label.0",
        "width": "image/encoded.width",
        "boxes": "image/object/xmin.length",
        "animal": "image/object/text.0",
    }
    index = build_index(photos, columns=columns, key_field="image/filename")
    dataset = IndexedShardDataset(index, fields=["image/encoded"])
    chosen = dataset.where("y = 201 AND first = y AND width = 10 AND boxes > 1 AND animal = 'cat'")
    assert chosen[:]["__key__"] == ["n3"]


@pytest.mark.slow
def test_pack_nests_names_with_slashes(photos, tmp_path):
    tdfs("pack", photos, tmp_path / "out.tar")
    with tarfile.open(tmp_path / "out.tar") as archive:
        assert [archive.extractfile(m).read() for m in archive if "encoded" in m.name] == IMAGES
    labels = samples_in(tmp_path / "out.tar", nested=True, fields=["image/class/label"])
    assert labels[1]["image"] == {"class": {"label": 201}}
    tdfs("pack", photos, tmp_path / "nested.tdz", "--nested", "--field", "image/class/label")
    assert samples_in(tmp_path / "nested.tdz")[1] == {"image": {"class": {"label": 201}}}


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "name",
    ["train-{:05}-of-00003", "x.tfrecord-{:05}-of-00003", "x.tfrecord-{:05}", "{}.tfrecords",
     "{}.tfrec.gz", "part_{:02}"],
)  # fmt: skip
def test_files_are_known_by_their_content(folder, name, compressed):
    for n in range(3):
        write_records(folder / name.format(n), numbered([2 * n, 2 * n + 1]), compressed)
    assert numbers_in(folder) == numbers_in(f"{folder}/*") == list(range(6))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compressed", [False, True])
def test_an_empty_file_has_no_records(folder, compressed):
    for name in ("a.tfrecord", "b.tfrecord-00000-of-00001", "c-00000-of-00002"):
        write_records(folder / name, [], compressed)
    write_records(folder / "c-00001-of-00002", numbered([5]), compressed)
    assert numbers_in(folder) == numbers_in(f"{folder}/c-0000{{0,1}}-of-00002") == [5]
    tdfs("verify", folder, "--deep")


def test_a_length_that_looks_like_gzip(folder):
    write_records(folder / "records", [record := bytes(0x088B1F)])
    assert samples_in(folder) == [{"record": record}]


def test_what_is_passed_over(folder):
    write_records(folder / "events.out.tfevents.1.host", [b"event"])
    write_records(folder / "train-00000-of-00002", numbered([0]))
    overwrite(write_records(folder / "train-00001-of-00002", numbered([1])), 0, b"\1")
    with pytest.raises(ShardError, match=r"train-00001-of-00002.*not a TFRecord"):
        build_index(folder)
    with pytest.warns(UserWarning, match="only 1 of the 2 parts"):
        assert len(build_index(folder, exclude="train-00001-*")) == 1
    numbered_tar(folder / "a.tar", range(3))
    assert len(build_index(folder / "*")) == 3


def test_a_sample_costs_its_own_bytes(folder):
    write_records(folder / "a.tfrecord", numbered(range(8), 300_000))
    index = build_index(folder)
    index.read([0])
    before = bytes_read()
    index.read([5], fields=["n"])
    assert bytes_read() - before < 10_000


@pytest.mark.slow
def test_by_url_in_few_requests(folder):
    write_records(folder / "a.tfrecord", numbered(range(400), 20_000))
    write_records(folder / "b.tfrecord.gz", numbered(range(400, 500), 20_000), compressed=True)
    with FileServer(folder) as server:
        index = build_index([f"{server.url}/a.tfrecord", f"{server.url}/b.tfrecord.gz"])
        assert len(server.take_gets()) < 30
        found = IndexedShardDataset(index)[:]["data"]
    assert found == [np.random.default_rng(n).bytes(20_000) for n in range(500)]


def test_checksums(folder):
    shard = write_records(folder / "a.tfrecord", numbered(range(1, 4), 300_000))
    data, second = shard.read_bytes(), shard.stat().st_size // 3
    index = build_index(folder, output=folder.parent / "index").path
    overwrite(shard, second + 70, bytes([data[second + 70] ^ 1]))
    assert "record 1 fails its checksum" in tdfs("verify", index, "--deep", status=1).out
    for offset, part in ((second + 1, "length"), (data.index(b"data", second), "data")):
        shard.write_bytes(data)
        overwrite(shard, offset, b"x")
        with pytest.raises(ShardError, match=rf"a\.tfrecord.*the {part} of record 1 fails"):
            build_index(folder)


@pytest.mark.parametrize(
    "record",
    [
        lambda size: b"x" * (size - 1) + b"y",
        lambda size: example({"a": [bytes(size)]}),
        lambda size: example({"a": [bytes(size), b""]}),
    ],
    ids=["bytes", "value", "list"],
)
def test_a_file_of_the_same_size_whose_values_have_moved_is_stale(folder, record):
    write_records(folder / "a.tfrecord", map(record, [400_000, 5000, 6000, 900_000]))
    index = build_index(folder).path
    write_records(folder / "a.tfrecord", map(record, [400_000, 6000, 5000, 900_000]))
    with pytest.raises(StaleShardError, match="no longer where it was indexed"):
        Index(index).read([1])


@pytest.mark.parametrize("fields", [["n"], ["n", "data"], None], ids=["number", "span", "parsed"])
def test_a_batch_from_many_shards(folder, fields):
    def write(shard, first):
        data = np.random.default_rng(shard).bytes(20_000)
        records = [example({"n": [n], "data": [data], "more": [1, 2]}) for n in (first, first + 1)]
        write_records(folder / f"{shard}.tfrecord", records)
        return [{"n": n, "data": data, "more": [1, 2]} for n in (first, first + 1)]

    samples = [sample for shard in range(5) for sample in write(shard, 2 * shard)]
    dataset, order = IndexedShardDataset(folder, fields=fields, as_dict=True), [9, 2, 4, 2, 7, 0]
    expected = [{name: samples[n][name] for name in fields or samples[n]} for n in order]
    assert as_python(list(dataset.__getitems__(order))) == expected
    write(3, 50)
    with pytest.raises(StaleShardError, match=r"3\.tfrecord"):
        dataset.__getitems__(order)


def test_sparse_examples_take_as_little_index_as_dense_ones(tmp_path):
    def index_bytes(names):
        rng = np.random.default_rng(0)
        rows = ({f"f{n}": [1] for n in rng.choice(names, 10, replace=False)} for _ in range(2000))
        shard = write_records(tmp_path / f"{names}.tfrecord", map(example, rows))
        return build_index(shard).path.stat().st_size

    assert index_bytes(50) - index_bytes(10) < 2000 * 10


def test_without_the_library_the_error_names_the_extra(folder, monkeypatch):
    write_records(folder / "records", numbered([0]))
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(TdfsError, match=r"tdfs\[tfrecord\]"):
        build_index(folder, jobs=1)


def test_a_function_gets_each_string_or_the_numbers(photos):
    decode = {
        "image/object/text": bytes.decode,
        "image/class/label": lambda label: label - 200,
        "image/object/xmin": len,
        "frames": ImageDecoder(),
    }
    dataset = IndexedShardDataset(photos, decode=decode, as_dict=True)
    assert [sample["image/object/text"] for sample in dataset] == [["cat"] * n for n in range(4)]
    assert (dataset[3]["image/class/label"], dataset[3]["image/object/xmin"]) == (1, 3)
    assert np.array_equal(dataset[3]["frames"][0].permute(1, 2, 0), PIXELS[0])


def test_a_list_of_sounds(folder):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(b"\0\x40")
    rows = [bytes, [file.getvalue()] * 2]
    write_records(folder / "a.tfrecord", [example({"s": row}) for row in rows])
    assert samples_in(folder, decode={"s": "audio"}) == [
        {"s": [], "s_rate": []},
        {"s": [[0.5], [0.5]], "s_rate": [8000, 8000]},
    ]


def test_an_empty_feature_list_takes_its_type_from_its_shard(folder):
    empty, full = (example({"n": [0]}, {"s": steps}) for steps in ([], [[1]]))
    write_records(folder / "a.tfrecord", [empty, full])
    write_records(folder / "b.tfrecord", [empty])
    assert [sample.get("s") for sample in samples_in(folder)] == [[], [1], None]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_zlib(folder):
    for name, numbers in {"a.tfrecord": [0, 1], "b.tfrecord": [], "c-000-of-001": [2]}.items():
        shard = write_records(folder / name, numbered(numbers, 5000))
        shard.write_bytes(zlib.compress(shard.read_bytes()))
    assert numbers_in(folder) == [0, 1, 2]
    tdfs("verify", folder, "--deep")
