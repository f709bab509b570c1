"""Shuffled batches of 64 rows: of images and of text in Parquet, and of sparse numbers."""

import io
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import tdfs
from benchmarks.harness import Measure, Peer, Row, Rows, require_equal
from benchmarks.reading import epoch
from benchmarks.results import Cost
from benchmarks.workloads import Workloads, shuffled_batches

BATCH = 64
_SHARDS = 4
_GROUP_ROWS = 100  # as on the Hub, and kinder to pyarrow than its own default
_PYARROW_BATCHES = 2
_FEATURES = 20


def jpegs(workloads: Workloads) -> list[bytes]:
    """Crops of real photographs, of about 80 KB each."""

    def write(folder: Path) -> None:
        pq.write_table(pa.table({"jpg": list(_crops(count))}), folder / "shard")

    count = workloads.sized(3200)
    return pq.read_table(workloads.made(f"jpegs-{count}", write)[0])["jpg"].to_pylist()


def _crops(count: int) -> Iterator[bytes]:
    from sklearn.datasets import load_sample_images

    photos, generator = list(map(Image.fromarray, load_sample_images().images)), random.Random(0)
    for _ in range(count):
        left, top, file = generator.randrange(100), generator.randrange(50), io.BytesIO()
        crop = generator.choice(photos).crop((left, top, left + 540, top + 375))
        crop.save(file, "jpeg", quality=generator.randrange(92, 98))
        yield file.getvalue()


def _write_snappy(folder: Path, images: list[bytes]) -> None:
    for shard, rows in enumerate(np.array_split(np.arange(len(images)), _SHARDS)):
        table = pa.table({"image": [images[row] for row in rows], "label": rows % 1000})
        pq.write_table(table, folder / f"shard-{shard}.parquet", _GROUP_ROWS)


def _write_as_datasets(folder: Path, images: list[bytes]) -> None:
    import datasets

    datasets.disable_progress_bars()
    columns = {"image": [{"bytes": data} for data in images], "label": range(len(images))}
    whole = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    for shard in range(_SHARDS):
        whole.shard(_SHARDS, shard).to_parquet(folder / f"shard-{shard}.parquet")


def parquet(workloads: Workloads) -> Rows:
    for name, write in (("snappy", _write_snappy), ("`datasets`'", _write_as_datasets)):
        made = write.__name__.replace("_write_", "parquet-")
        shards = workloads.made(made, lambda to, write=write: write(to, jpegs(workloads)))
        index = tdfs.build_index(shards)
        batches = shuffled_batches(len(index), BATCH)
        peers = [
            Peer("pyarrow", partial(_pyarrow, shards, index, batches), pairs=3, warm_up=False),
            Peer("Lance", partial(_lance, workloads, shards, index, batches)),
        ]
        work = f"80 KB JPEGs in {name} Parquet, samples"
        yield Row(work, epoch(index.read, batches), peers, len(index))


def _images(column: pa.ChunkedArray) -> list[bytes]:
    return (column.flatten()[0] if pa.types.is_struct(column.type) else column).to_pylist()


def _require_same_images(index: tdfs.Index, batch: list[int], theirs: list[bytes]) -> None:
    require_equal([sample["image"] for sample in index.read(batch)], theirs, "the images")


def _pyarrow(shards: list[Path], index: tdfs.Index, batches: list[list[int]]) -> Measure:
    """It reads a few batches, and is charged for the rest at that rate."""
    groups = [(f, n) for f in map(pq.ParquetFile, shards) for n in range(f.num_row_groups)]
    starts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for file, n in groups)])

    def read(batch: list[int]) -> list[bytes]:
        numbers, found = np.array(batch), {}
        places = starts.searchsorted(numbers, "right") - 1
        for place in np.unique(places):
            file, group = groups[place]
            own = numbers[places == place]
            rows = file.read_row_group(group, use_threads=False).take(own - starts[place])
            found.update(zip(own.tolist(), _images(rows["image"]), strict=True))
        return [found[number] for number in batch]

    _require_same_images(index, batches[0], read(batches[0]))
    epoch(index.read, batches)()
    few = epoch(read, batches[:_PYARROW_BATCHES])
    return lambda: few() * len(batches) / _PYARROW_BATCHES


def _lance(
    workloads: Workloads, shards: list[Path], index: tdfs.Index, batches: list[list[int]]
) -> Measure:
    import lance

    table = pa.concat_tables(map(pq.read_table, shards))
    copy = lance.write_dataset(table, workloads.scratch("lance") / "copy")

    def read(batch: list[int]) -> list[bytes]:
        return _images(copy.take(batch)["image"])

    _require_same_images(index, batches[0], read(batches[0]))
    return epoch(read, batches)


def text(workloads: Workloads) -> Rows:
    count = workloads.sized(400_000)
    shards = workloads.made(f"sentences-{count}", partial(_write_sentences, count=count))
    dataset = tdfs.IndexedShardDataset(shards, as_dict=True)
    batches = shuffled_batches(count, BATCH)[: workloads.sized(400)]

    def arrow_copy() -> Measure:
        import datasets

        datasets.disable_progress_bars()
        cache = str(workloads.scratch("datasets"))
        copy = datasets.Dataset.from_parquet(list(map(str, shards)), cache_dir=cache)
        require_equal(dataset[batches[0]]["text"], copy[batches[0]]["text"], "the text")
        return epoch(copy.__getitem__, batches)

    work = "Short text rows in zstd Parquet, second epoch, samples"
    peers = [Peer("`datasets`", arrow_copy)]
    yield Row(work, epoch(dataset.__getitem__, batches), peers, BATCH * len(batches))
    yield _index_size(shards)
    yield _first_remote_row(workloads, count)


def _index_size(shards: list[Path]) -> Row:
    def kilobytes(*files: Path) -> Cost:
        return {"Size, KB": sum(file.stat().st_size for file in files) / 1000}

    peer = Peer("the Parquet files", lambda: partial(kilobytes, *shards), "floors")
    index = partial(kilobytes, tdfs.build_index(shards).path)
    return Row("The index of those text rows", index, [peer], pairs=1)


def _first_remote_row(workloads: Workloads, count: int) -> Row:
    from tests.support.servers import FileServer

    write = partial(_write_sentences, count=count, shards=1)
    (shard,) = workloads.made(f"sentences-{count}-1", write)

    def fetched() -> Cost:
        with FileServer(shard.parent) as server:  # on a new port, of which the cache knows nothing
            tdfs.build_index(f"{server.url}/{shard.name}").read([count // 2])
            return {"Fetched, KB": sum(get.size for get in server.take_gets()) / 1000}

    def whole() -> Cost:
        return {"Fetched, KB": shard.stat().st_size / 1000}

    peer = Peer("the whole file", lambda: whole, "floors")
    return Row("Indexing those rows over HTTP, and reading one", fetched, [peer], pairs=1)


def _write_sentences(folder: Path, count: int, shards: int = _SHARDS) -> None:
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=2 + n % 7)) for n in range(5000)]
    for shard in range(shards):
        rows = range(count // shards)
        text = [" ".join(generator.choices(words, k=generator.randrange(5, 60))) for _ in rows]
        table = pa.table({"text": text, "label": [row % 5 for row in rows]})
        pq.write_table(table, folder / f"shard-{shard}.parquet", 1000, compression="zstd")


def sparse(workloads: Workloads) -> Rows:
    """Rows that each have `_FEATURES` integers: all the same ones, or some of many."""
    count = workloads.sized(6400)

    def costs(write: Callable[[Path, int, int], None], names: int) -> Measure:
        made = f"{write.__name__.removeprefix('_write_')}-{count}-{names}"
        index = tdfs.build_index(workloads.made(made, lambda to: write(to, count, names)))
        dataset = tdfs.IndexedShardDataset(index, as_dict=True)
        require_equal(list(map(int, dataset[count - 1].values())), [count - 1] * _FEATURES, "a row")
        read = epoch(
            lambda batch: list(dataset.__getitems__(batch)), shuffled_batches(count, BATCH)
        )
        return lambda: {
            "An epoch, ms": 1000 * read(),
            "Index, KB": index.path.stat().st_size / 1000,
        }

    for work, write, names in (
        ("Parquet with scattered nulls, 20 of 30 columns", _write_nulls, 30),
        ("Sparse Examples, 20 of 200 features", _write_examples, 200),
    ):
        peer = Peer("tdfs on dense rows", partial(costs, write, _FEATURES), "floors")
        yield Row(work, costs(write, names), [peer])


def _chosen(count: int, names: int) -> np.ndarray:
    """For each row, whether it has each name."""
    return np.random.default_rng(0).random((count, names)).argsort() < _FEATURES


def _write_nulls(folder: Path, count: int, names: int) -> None:
    columns = enumerate(_chosen(count, names).T)
    table = {f"f{name}": pa.array(np.arange(count), mask=~has) for name, has in columns}
    pq.write_table(pa.table(table), folder / "shard.parquet")


def _write_examples(folder: Path, count: int, names: int) -> None:
    from tests.support.tfrecords import example, write_records

    rows = enumerate(_chosen(count, names))
    features = ({f"f{name}": [row] for name in np.flatnonzero(has)} for row, has in rows)
    write_records(folder / "shard.tfrecord", map(example, features))
