"""Failures of a store that pass cost no shard, and the others end in the store's own words."""

import base64
import json
from urllib.parse import parse_qsl

import pytest
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError
from s3fs import S3FileSystem

from tdfs import RemoteError, SourceError, build_index
from tests.support.servers import FileServer
from tests.support.shards import write_tar


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("TDFS_RETRIES", "2")
    with FileServer(tmp_path) as server:
        yield server


@pytest.fixture
def shard(tmp_path):
    return write_tar(tmp_path / "a.tar", {"a.txt": b"a"}).read_bytes()


@pytest.fixture
def build(tmp_path):
    def build(source, **options):
        output = tmp_path / "i.sqlite"
        return build_index(source, output=output, jobs=1, on_error="skip", storage_options=options)

    return build


def ranged(data, wanted, headers):
    if not wanted:
        return 200, headers, data
    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
    body = data[first : last + 1]
    span = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
    return 206, headers | {"Content-Range": span}, body


@pytest.mark.parametrize("failure", [RefreshError("later"), TransportError("later")])
def test_a_google_token_is_asked_for_again(server, shard, build, failure):
    class Flaky(Credentials):
        def refresh(self, request):
            if failures:
                raise failures.pop()
            self.token = "dummy"

    def alter(request, *_):
        if "alt=media" in request.path:
            return ranged(shard, request.headers["Range"], {"X-Goog-Generation": 1})
        return 200, {}, json.dumps({"size": len(shard), "generation": 1}).encode()

    server.alter, failures = alter, [failure] * 99
    options = {"token": Flaky(), "endpoint_url": server.url, "project": "dummy"}
    with pytest.raises(RemoteError, match="later"):
        build("gs://bucket/s-{0..1}.tar", **options)
    del failures[2:]
    assert len(build("gs://bucket/s-{0..1}.tar", **options)) == 2


@pytest.mark.parametrize("fault", [503, 500, 429, "reset", "short", b""])
def test_azure_is_asked_again(server, shard, build, monkeypatch, fault):
    monkeypatch.setattr("azure.storage.blob.aio.ExponentialRetry.increment", lambda *_, **__: False)
    headers = {"ETag": '"1"', "x-ms-blob-type": "BlockBlob"}
    server.alter = lambda request, *_: ranged(shard, request.headers["x-ms-range"], headers)
    server.faults.extend([fault] * 2)
    key = base64.b64encode(b"dummy").decode()
    account = f"AccountName=dummy;AccountKey={key};BlobEndpoint={server.url}/dummy"
    assert len(build("az://box/s-{0..1}.tar", connection_string=account)) == 2
    assert not server.faults


@pytest.mark.parametrize(("status", "code"), [(403, ""), (401, ""), (403, "GatedRepo")])
def test_the_hub_s_reason_is_repeated_without_the_token(server, build, monkeypatch, status, code):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    headers = {"X-Error-Message": "hf_dummy has expired", "X-Error-Code": code}
    server.alter = lambda *_: (status, headers, b"")
    with pytest.raises(SourceError, match=r"\.\.\. has expired"):
        build("hf://datasets/org/name", endpoint=server.url, token="hf_dummy")


@pytest.mark.parametrize(("status", "code"), [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_s3_s_reason_is_repeated(server, tmp_path, status, code):
    server.alter = lambda *_: (status, {}, f"<Error><Code>{code}</Code></Error>".encode())
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": server.url}
    with pytest.raises(SourceError, match=code):
        build_index("s3://bucket/a.tar", output=tmp_path / "i.sqlite", storage_options=options)


@pytest.mark.parametrize("ending", ["", "/", "/set", "/set/", "/set/*.tar", "/set/a.tar"])
def test_an_s3_access_point_is_the_bucket(server, shard, build, monkeypatch, ending):
    arn = "arn:aws:s3:us-east-1:123456789012:accesspoint/mine"

    def call_s3(self, method, Bucket, **arguments):  # noqa: N803
        """botocore would make a host name of the ARN."""
        assert Bucket == arn
        return real(self, method, Bucket="bucket", **arguments)

    def alter(request, *_):
        if request.path == "/bucket/set/a.tar":
            return ranged(shard, request.headers["Range"], {"ETag": '"1"'})
        if "list-type" not in request.path:
            return 404, {}, b""
        query = dict(parse_qsl(request.path.partition("?")[2]))
        item = "<Contents><Key>set/a.tar</Key></Contents>"
        if "delimiter" in query and "prefix" not in query:
            item = "<CommonPrefixes><Prefix>set/</Prefix></CommonPrefixes>"
        item *= "set/".startswith(query.get("prefix", ""))
        return 200, {}, f"<ListBucketResult><Name>b</Name>{item}</ListBucketResult>".encode()

    server.alter, real = alter, S3FileSystem.call_s3
    monkeypatch.setattr(S3FileSystem, "call_s3", call_s3)
    index = build(f"s3://{arn}{ending}", key="dummy", secret="dummy", endpoint_url=server.url)
    assert len(index) == 1
