"""The tests that every format passes, built in or not. They need pytest and `tdfs[http,viewer]`.

A test module subclasses `FormatTests`, and says how to write a shard with the format's library.
"""

import html
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_equal
from torch.utils.data import DataLoader

import tdfs
from indexer.decoders.stored_value import StoredValue
from indexer.schema import Field, Kind
from tdfs.cli import app

Sample: TypeAlias = dict[str, Any]

_SHARDS = {"part-0": range(7), "part-1": range(7, 12)}
_SHUFFLED = [9, 0, 3, 3, 11, 6, 7, 9, 1]
_KEY = "__key__"


class FormatTests:
    """Name a subclass `Test...`, and give it `format` and `write`.

    Attributes:
        format: The name of the format, which must be installed.
        format_options: For `build_index`.
        needs_local_file: Whether its shards cannot be read by URL.
    """

    format: str
    format_options: Mapping[str, Any] | None = None
    needs_local_file = False

    def write(self, folder: Path, numbers: range) -> list[Sample]:
        """Write one shard into an empty folder, with a different sample for each number.

        Return its samples as the format's own library reads them, each a dict of what the Dataset
        should give: bytes, text, numbers, NumPy arrays, and `__key__` if the format has keys.
        """
        raise NotImplementedError

    @pytest.fixture(autouse=True)
    def _shards(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("TDFS_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        self._scratch, self._folder = tmp_path, tmp_path / "shards"
        self._samples = [sample for part in _SHARDS for sample in self._write(part, _SHARDS[part])]
        self._written = _files_in(self._folder)
        self._index = self._build(self._folder, "index")

    # Indexing

    def test_its_files_are_recognised(self) -> None:
        index = tdfs.build_index(self._folder, jobs=2, format_options=self.format_options)
        _assert_samples(_dicts(index), self._samples)
        shards = self._index.sql("SELECT format, samples FROM shards")
        expected = [{"format": self.format, "samples": len(own)} for own in _SHARDS.values()]
        assert_equal(list(shards), expected)

    def test_nothing_is_written_beside_the_shards(self) -> None:
        _assert_samples(_dicts(self._index), self._samples)
        assert_equal(_files_in(self._folder), self._written)

    # The Dataset

    def test_single_samples(self) -> None:
        for as_dict in (False, True):
            dataset = tdfs.IndexedShardDataset(self._index, as_dict=as_dict)
            _assert_samples([dataset[number] for number in range(len(dataset))], self._samples)
            for name, value in self._samples[-1].items():
                if isinstance(value, np.ndarray):
                    assert_equal(np.asarray(dataset[-1][name]).dtype, value.dtype, name)

    def test_batches_in_any_order_and_with_repeats(self) -> None:
        dataset = tdfs.IndexedShardDataset(self._index)
        _assert_samples(_rows_of(dataset[:]), self._samples)
        _assert_samples(_rows_of(dataset[_SHUFFLED]), self._picked(_SHUFFLED))
        _assert_samples(_dicts(self._index).__getitems__(_SHUFFLED), self._picked(_SHUFFLED))

    def test_each_field_alone(self) -> None:
        names = {name for sample in self._samples for name in sample} - {_KEY}
        assert_equal(sorted(_dicts(self._index).fields), sorted(names))
        for name in names:
            expected = [_only(sample, name, _KEY) for sample in self._picked(_SHUFFLED)]
            _assert_samples(_dicts(self._index, fields=[name]).__getitems__(_SHUFFLED), expected)

    def test_workers_that_fork_after_a_read(self) -> None:
        dataset = tdfs.IndexedShardDataset(self._index)
        _assert_samples(_rows_of(dataset[:]), self._samples)
        loader = DataLoader(
            dataset, 5, num_workers=2, collate_fn=tdfs.collate, multiprocessing_context="fork"
        )
        _assert_samples([row for batch in loader for row in _rows_of(batch)], self._samples)

    def test_threads(self) -> None:
        dataset, numbers = _dicts(self._index), _SHUFFLED * 20
        with ThreadPoolExecutor(8) as pool:
            _assert_samples(list(pool.map(dataset.__getitem__, numbers)), self._picked(numbers))

    def test_pickling_after_a_read(self) -> None:
        dataset = _dicts(self._index)
        _assert_samples(dataset, self._samples)
        _assert_samples(pickle.loads(pickle.dumps(dataset)), self._samples)

    def test_keys(self) -> None:
        dataset = _dicts(self._index)
        for number, sample in enumerate(self._samples):
            place = dataset.locate(number)
            key = sample.get(_KEY, f"{place.shard}/{place.row}")
            _assert_samples([dataset.get(key)], [sample])
        with pytest.raises(tdfs.SampleKeyError):
            dataset.get("no sample's key")

    def test_columns_and_where(self) -> None:
        name, values = self._field_of(int, str)
        scanned = self._build(self._folder, "columns", columns={"kept": name})
        for index in (scanned, self._index.attach(columns={"kept": name})):
            dataset = _dicts(index)
            assert_equal(dataset.column("kept").tolist(), values)
            expected = [sample for sample in self._samples if sample[name] == values[8]]
            _assert_samples(dataset.where("kept = ?", values[8]), expected)

    def test_by_url(self) -> None:
        with _served(self._folder) as url:
            if self.needs_local_file:
                with pytest.raises(tdfs.TdfsError, match=re.escape(url)):
                    self._build(url, "remote")
                return
            remote = tdfs.IndexedShardDataset(self._build(url, "remote"))
            _assert_samples(_rows_of(remote[_SHUFFLED]), self._picked(_SHUFFLED))
            _assert_samples(_dicts(tdfs.Index(self._index.path, root=url)), self._samples)

    # Files

    def test_fsspec(self) -> None:
        files = fsspec.filesystem("tdfs", source=self._index, view="samples")
        for number, sample in enumerate(self._samples):
            paths = files.find(f"0/{number}")
            _assert_files({path.split("/", 2)[2]: files.cat(path) for path in paths}, sample)
        shards = fsspec.filesystem("tdfs", source=self._index)
        sizes = {path: found["size"] for path, found in shards.find("", detail=True).items()}
        assert_equal({path: len(shards.cat(path)) for path in sizes}, sizes)

    def test_the_mount(self) -> None:
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            pytest.skip("FUSE is not available")
        with tdfs.mount(self._index, self._scratch / "mount", view="samples"):
            for number, sample in enumerate(self._samples):
                _assert_files(_files_in(self._scratch / "mount" / "0" / str(number)), sample)

    # Commands

    def test_show(self) -> None:
        _assert_shown(_run("show", self._index.path, 8), self._samples[8])

    def test_the_viewer(self) -> None:
        with _viewer(self._index.path) as (connection, token):
            for path in ("/", "/samples", "/samples/8"):
                connection.request("GET", f"{path}?{token}")
                reply = connection.getresponse()
                page = reply.read().decode()
                assert_equal(reply.status, 200, page)
        _assert_shown(html.unescape(page), self._samples[8])

    def test_stats(self) -> None:
        name, values = self._field_of(int, float, np.ndarray)
        numbers = np.concatenate([np.ravel(value) for value in values])
        found = _dicts(self._index).stats(name)[name]
        assert_equal(_plain([found.min.min(), found.max.max()]), [numbers.min(), numbers.max()])
        _assert_shown(_run("stats", self._index.path, "--field", name), {name: None})

    def test_verify(self) -> None:
        _run("verify", self._index.path, "--deep", "--decode")

    def test_pack(self) -> None:
        _run("pack", self._index.path, packed := self._scratch / "packed" / "all.tar")
        samples: dict[str, dict[str, bytes]] = {}
        with tarfile.open(packed) as archive:
            for member in archive:
                key, _, name = member.name.partition(".")
                if file := archive.extractfile(member):
                    samples.setdefault(key, {})[name] = file.read()
        for files, sample in zip(samples.values(), self._samples, strict=True):
            _assert_files(files, sample)

    # Shards that are not what was indexed

    def test_a_copy_is_read(self) -> None:
        copy = shutil.copytree(self._folder, self._scratch / "copy")
        shutil.rmtree(self._folder)
        _assert_samples(_dicts(tdfs.Index(self._index.path, root=copy)), self._samples)

    def test_a_changed_shard_is_an_error_until_it_is_indexed_again(self) -> None:
        shutil.rmtree(self._folder / "part-1")
        samples = self._samples[:7] + self._write("part-1", range(17, 22))
        with pytest.raises(tdfs.StaleShardError, match="part-1"):
            _dicts(self._index.path)[11]
        _assert_shown(_run("verify", self._index.path, status=1), {"part-1": None})
        _assert_samples(_dicts(self._build(self._folder, "index")), samples)

    def test_a_shard_that_is_cut_short_while_it_is_open(self) -> None:
        dataset = _dicts(self._index)
        _assert_samples(dataset, self._samples)
        self._cut_short()
        with pytest.raises(tdfs.StaleShardError, match="part-1"):
            dataset.__getitems__(list(range(12)))

    def test_a_shard_that_was_cut_short_gives_no_wrong_sample(self) -> None:
        self._cut_short()
        try:
            samples = list(_dicts(self._build(self._folder, "damaged")))
        except tdfs.TdfsError as error:
            _assert_shown(str(error), {"part-1": None})
        else:  # a format with no mark at its end cannot always tell
            _assert_samples(samples, self._samples[: len(samples)])

    def _write(self, part: str, numbers: range) -> list[Sample]:
        (self._folder / part).mkdir(parents=True)
        return self.write(self._folder / part, numbers)

    def _build(self, source: Path | str, name: str, **options: Any) -> tdfs.Index:
        options |= {"format": self.format, "format_options": self.format_options}
        return tdfs.build_index(source, output=self._scratch / f"{name}.sqlite", jobs=1, **options)

    def _picked(self, numbers: list[int]) -> list[Sample]:
        return [self._samples[number] for number in numbers]

    def _field_of(self, *types: type) -> tuple[str, list[Any]]:
        """The first field that every sample has as one of these types, and its values."""
        for name in self._samples[0]:
            values = [sample.get(name) for sample in self._samples]
            if name != _KEY and all(isinstance(value, types) for value in values):
                return name, values
        pytest.skip(f"no field is always {' or '.join(kind.__name__ for kind in types)}")

    def _cut_short(self) -> None:
        files = _files_in(self._folder / "part-1")
        largest = max(files, key=lambda name: len(files[name]))
        os.truncate(self._folder / "part-1" / largest, len(files[largest]) // 2 + 1)


def _dicts(source: tdfs.Index | Path, **options: Any) -> tdfs.IndexedShardDataset:
    return tdfs.IndexedShardDataset(source, as_dict=True, **options)


def _only(sample: Sample, *names: str) -> Sample:
    return {name: value for name, value in sample.items() if name in names}


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


# Comparing. pytest explains a failed `assert` only in a test module, so these use NumPy's.


def _plain(value: Any) -> Any:
    """As Python's own types, whatever holds it."""
    if hasattr(value, "keys"):
        return {str(name): _plain(value[name]) for name in value.keys()}  # noqa: SIM118
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _rows_of(batch: Any) -> list[Sample]:
    """A batch may have None for a sample that lacks a field."""
    rows = map(_plain, batch.unbind(0))
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _assert_samples(found: Any, expected: list[Sample]) -> None:
    samples, wanted = [_plain(sample) for sample in found], _plain(expected)
    assert_equal([sorted(sample) for sample in samples], [sorted(sample) for sample in wanted])
    if samples != wanted:
        assert_equal(samples, wanted)
        pytest.fail(f"{samples} are not {wanted}")


def _assert_files(files: dict[str, bytes], sample: Sample) -> None:
    """Each field is a file of its own name, with or without an extension."""
    for field in sample.keys() - {_KEY}:
        start = f"{field}.".replace("/", ".")
        own = [file for file in files.items() if f"{file[0]}.".replace("/", ".").startswith(start)]
        if _plain(sample[field]) not in [_parsed(*file, like=sample[field]) for file in own]:
            pytest.fail(f"none of {sorted(files)} holds {field} = {sample[field]!r}")


def _parsed(name: str, file: bytes, like: Any) -> Any:
    if isinstance(like, bytes):
        return file
    with suppress(ValueError, OSError):
        if isinstance(like, str):
            return file.decode()
        value = StoredValue(Field((name,), Kind.FILE), file).decode()
        return json.loads(value) if isinstance(value, bytes | str) else _plain(value)
    return None


def _assert_shown(text: str, sample: Sample) -> None:
    """The names of its fields are in the text, and so are the values that are short text."""
    short = [value for value in sample.values() if isinstance(value, str) and len(value) < 40]
    for word in [*sample.keys() - {_KEY}, *short]:
        if word not in text:
            pytest.fail(f"{word!r} is not in:\n{text}")


# Running things


def _run(*arguments: object, status: int = 0) -> str:
    """A command, in this process, since another would spend seconds importing torch."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert_equal(result.exit_code, status, result.output)
    return result.output


@contextmanager
def _viewer(index: Path) -> Iterator[tuple[HTTPConnection, str]]:
    command = [sys.executable, "-m", "tdfs", "serve", str(index), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline() if process.stdout else ""
            if not address:
                pytest.fail("`tdfs serve` did not start")
            yield HTTPConnection(address.split("/")[2], timeout=60), address.split("?")[1].strip()
        finally:
            process.kill()


@contextmanager
def _served(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Ranges, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


class _Ranges(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        path = Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d*)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not path.is_file():
            return super().do_GET()
        data = path.read_bytes()
        first = int(wanted[1]) if wanted[1] else max(0, len(data) - int(wanted[2]))
        body = data[first : int(wanted[2]) + 1 if wanted[1] else None]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", self.date_time_string(path.stat().st_mtime))
        self.end_headers()
        self.wfile.write(body)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """Says nothing."""
