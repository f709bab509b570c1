"""Shards on moto's S3 server, and on a store that tdfs knows only through fsspec."""

import uuid

import fsspec
import pytest
from torch.utils.data import DataLoader

from tdfs import Index, IndexedShardDataset, StaleShardError, TdfsError, build_index, mount
from tests.support.compare import plain
from tests.support.s3 import SECRET, Bucket
from tests.support.servers import FileServer
from tests.support.shards import numbered_tar, rollout
from tests.support.tools import tdfs

pytestmark = pytest.mark.usefixtures("s3")


@pytest.fixture
def bucket(samples, folder):
    made = Bucket()
    made.upload(folder)
    return made


@pytest.mark.slow
@pytest.mark.parametrize("source", ["set/s-{0..2}.tar", "set", "set/", "set/s-?.tar", "*/*.tar"])
def test_lists_prefixes_and_globs(source, bucket, samples):
    assert Index(f"{bucket.url}/{source}").read(slice(None)) == samples


@pytest.mark.slow
def test_the_main_job_from_an_index_file(bucket, folder, samples, mountpoint, tmp_path):
    rollout(6).save(folder / "t.tdz")
    bucket.upload(folder)
    index = tmp_path / "train.sqlite"
    tdfs("index", f"{bucket.url}/set", "-o", index)
    assert SECRET.encode() not in index.read_bytes()
    dataset = IndexedShardDataset(index)
    assert plain(dataset[30:]) == plain(rollout(6))
    batches = list(DataLoader(dataset, 10, num_workers=2))
    assert [n for batch in batches[:3] for n in batch["cls"].tolist()] == list(range(30))
    with mount(index, mountpoint):
        assert (mountpoint / "s-2.tar" / "000021.bin").read_bytes() == samples[21]["bin"]


def test_storage_options_replace_the_environment(bucket, folder, samples, endpoint, monkeypatch):
    build_index(folder)
    bucket.upload(folder)
    with FileServer(folder) as elsewhere:
        monkeypatch.setenv("AWS_ENDPOINT_URL", elsewhere.url)
        options = {"key": "other", "secret": "other-secret", "endpoint_url": endpoint}
        index = Index(f"{bucket.url}/set/tdfs.sqlite", storage_options=options)
        assert (index.read([11]), elsewhere.requests) == ([samples[11]], [])


@pytest.mark.slow
def test_replaced_and_missing_objects(bucket, folder, tmp_path):
    path = build_index(f"{bucket.url}/set", output=tmp_path / "i.sqlite").path
    numbered_tar(folder / "s-0.tar", range(70, 80))
    bucket.upload(folder)
    bucket.client.delete_object(Bucket=bucket.name, Key="set/s-1.tar")
    with pytest.raises(StaleShardError, match=r"s-0\.tar: the object was replaced.*ETag"):
        Index(path).read([0])
    with pytest.raises(TdfsError, match=r"s-1\.tar: 404 Not Found"):
        Index(path).read([10])
    assert Index(f"{bucket.url}/set").read([0], fields="cls") == [{"cls": b"70"}]


@pytest.mark.slow
def test_faults_are_retried_and_refusals_are_not(folder):
    expected = numbered_tar(folder / "bucket" / "a.tar", range(10))
    with FileServer(folder) as server:
        options = {"endpoint_url": server.url}
        server.faults.extend([503, "short", "reset"])
        assert Index("s3://bucket/a.tar", storage_options=options).read([9]) == expected[9:]
        server.required_header = "another signature"
        server.requests.clear()
        with pytest.raises(TdfsError, match="403 Forbidden") as caught:
            Index("s3://bucket/b.tar", storage_options=options)
        assert [request.method for request in server.requests] == ["HEAD", "GET"]  # for the reason
        assert SECRET not in str(caught.value)


def test_any_other_store(samples, folder):
    top, store = f"memory://{uuid.uuid4().hex}", fsspec.filesystem("memory")
    for file in folder.iterdir():
        store.pipe_file(f"{top}/{file.name}", file.read_bytes())
    index = build_index(top, jobs=1)
    assert index.read([29, 0]) == [samples[29], samples[0]]
    store.pipe_file(f"{top}/s-1.tar", (folder / "s-2.tar").read_bytes())
    with pytest.raises(StaleShardError):
        index.read([15])


def test_an_unknown_protocol():
    with pytest.raises(TdfsError, match=r"nope://a/b\.tar: Protocol not known"):
        Index("nope://a/b.tar")


@pytest.mark.slow
def test_a_version_is_read_from_the_index_file_alone(folder, tmp_path):
    bucket, versions = Bucket(), []
    status = {"Status": "Enabled"}
    bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration=status)
    for number in range(3):
        expected = numbered_tar(folder / "a.tar", [number])
        body = (folder / "a.tar").read_bytes()
        put = bucket.client.put_object(Bucket=bucket.name, Key="a.tar", Body=body)
        versions.append((f"{bucket.url}/a.tar?versionId={put['VersionId']}", expected))
    (first, oldest), (second, older), _ = versions
    index = Index(build_index(first, output=tmp_path / "i.sqlite").path)
    assert (index.read([0]), index.locate(0).shard) == (oldest, "a.tar")
    assert Index([first, second]).read([0, 1]) == oldest + older
