"""A listing gives every shard or an error, and the buckets' own ideas of a version."""

import errno
import glob
import json
import os
import uuid
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from indexer.storage.listing import matches
from indexer.storage.locations import Access
from tdfs import Index, RemoteError, SourceError, StaleShardError, build_index
from tests.support.shards import numbered_tar

pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture
def nested(folder):
    return [s for n, name in enumerate("xyz") for s in numbered_tar(folder / name / "a.tar", [n])]


class Bucket:
    """Makes a `FileServer` speak S3 or the JSON API of GCS, with one name on each page."""

    def __init__(self, server):
        self.folder, self.listings, self.failures = server.folder, [], {}
        self.generation, self.etag = "7", "CAcQAQ=="
        server.alter = self.answer
        self.options = {
            "s3": {"key": "dummy", "secret": "dummy", "endpoint_url": server.url},
            "gs": {"token": "anon", "project": "none", "endpoint_url": server.url},
        }

    def answer(self, request, *_):
        url = urlsplit(request.path)
        query, is_gcs = dict(parse_qsl(url.query)), "/storage/v1/" in url.path
        key = unquote(url.path.partition("/o/" if is_gcs else "/bucket/")[2])
        if not key:
            self.listings.append(query)
            return self.failures.pop(len(self.listings), None) or self.page(query, is_gcs)
        request.path = f"/{key}"
        status, headers, body = request._answer()
        if is_gcs and status == 200 and "alt" not in query:
            about = {"size": str(len(body)), "generation": self.generation, "etag": self.etag}
            return 200, {}, json.dumps(about).encode()
        return status, headers | {"X-Goog-Generation": self.generation}, body

    def page(self, query, is_gcs):
        prefix = query.get("prefix", "")
        keys = {str(file.relative_to(self.folder)) for file in self.folder.rglob("*.tar")}
        names = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        if "delimiter" in query:
            names = {"".join(name.partition("/")[:2]) for name in names}
        at = int(query.get("pageToken") or query.get("continuation-token") or 0)
        name, token = prefix + sorted(names)[at], str(at + 1) if at + 1 < len(names) else ""
        if is_gcs:
            page = {"prefixes": [name]} if name.endswith("/") else {"items": [{"name": name}]}
            page |= {"kind": "storage#objects"} | ({"nextPageToken": token} if token else {})
            return 200, {}, json.dumps(page).encode()
        outer, inner = ("CommonPrefixes", "Prefix") if name.endswith("/") else ("Contents", "Key")
        page = f"<{outer}><{inner}>{name}</{inner}></{outer}>"
        page += f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>"
        page += f"<NextContinuationToken>{token}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode()


@pytest.fixture
def bucket(server, nested):
    return Bucket(server)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(("source", "pages"), [("", 3), ("**/a.tar", 3), ("*/a*.tar", 6)])
@pytest.mark.parametrize("failure", [(503, {}, b""), (200, {}, b"<html><p>Soon</p></html>")])
def test_a_failed_page_alone_is_asked_again(scheme, source, pages, failure, bucket, nested):
    bucket.failures = {2: failure, pages + 1: failure}
    index = build_index(f"{scheme}://bucket/{source}", storage_options=bucket.options, jobs=1)
    assert (index.read(slice(None)), bucket.failures) == (nested, {})
    assert len(bucket.listings) == pages + 2


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_forbidden_folder_is_an_error(scheme, bucket):
    bucket.failures = {5: (403, {}, b"")}
    with pytest.raises(SourceError, match="403"):
        Index(f"{scheme}://bucket/*/a*.tar", storage_options=bucket.options)


def test_a_range_of_gcs_is_one_request_and_the_generation_is_checked(bucket, server, large):
    index = build_index("gs://bucket/s-0.tar", storage_options=bucket.options)
    index.read([0])
    server.take_gets()
    bucket.etag = "CAcQAg=="  # new metadata
    assert index.read([100]) == [large[100]]
    assert (len(server.take_gets()), bucket.listings) == (1, [])
    assert Index(index.path, storage_options=bucket.options).read([50]) == [large[50]]
    bucket.generation = "8"
    for reader in (index, Index(index.path, storage_options=bucket.options)):
        with pytest.raises(StaleShardError):
            reader.read([150])


def test_web_folders_are_retried_one_by_one_and_only_where_they_can_match(nested, server):
    failures = [(200, {"Content-Type": "text/html"}, b"<p>Soon"), (503, {}, b"")]

    def alter(request, *reply):
        if request.path == "/y/" and failures:
            return failures.pop()
        return (403, {}, b"") if request.path == "/z/" else reply

    server.alter = alter
    assert build_index(f"{server.url}/[xy]/*.tar").read(slice(None)) == nested[:2]
    assert [get.path for get in server.take_gets()].count("/x/") == 1
    with pytest.raises(SourceError, match="/z/: 403"):
        Index(f"{server.url}/*/*.tar")


@pytest.mark.parametrize("source", ["/", "/*/a.tar"])
def test_any_other_store_drops_no_folder(source, nested, folder, monkeypatch):
    top, failures, ls = f"memory://{uuid.uuid4().hex}", [OSError("reset")], MemoryFileSystem.ls
    fsspec.filesystem("memory").put(f"{folder}/", top, recursive=True)

    def flaky(self, path, **options):
        if path.rstrip("/").endswith("/y") and failures:
            raise failures.pop()
        return ls(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", flaky)
    assert (build_index(top + source, jobs=1).read(slice(None)), failures) == (nested, [])
    failures += [OSError("reset")] * 8
    with pytest.raises(RemoteError, match="/y/: gave up"):
        build_index(top + source, jobs=1)


@pytest.mark.parametrize("pattern", ["*/*.tar", "**/*.tar", "*/a.tar"])
def test_a_local_folder_that_cannot_be_read_is_an_error(pattern, nested, folder, monkeypatch):
    def denying(function):  # permissions do not stop root
        def call(path, **options):
            if f"{path}/".startswith(f"{folder}/y/"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, **options)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", denying(os.listdir))
        patch.setattr(os, "lstat", denying(os.lstat))
        with pytest.raises(SourceError, match="/y: cannot list the folder: Permission denied"):
            matches(f"{folder}/{pattern}", Access())


@pytest.mark.parametrize(
    "pattern", ["*", "*/", "**", "**/", "x/**", "**/*.tar", ".*/*", "[xy]/?.tar", "./*/../x/*"]
)
def test_local_patterns_mean_what_they_do_in_python(pattern, nested, folder, monkeypatch):
    numbered_tar(folder / ".hidden" / "a.tar", [1])
    numbered_tar(folder / "x" / "deep" / "b.tar", [1])
    (folder / "link").symlink_to("y")
    (folder / "broken.tar").symlink_to("nothing")
    monkeypatch.chdir(folder)
    expected = sorted(map(os.path.abspath, glob.glob(pattern, recursive=True)))
    assert sorted(path.location for path in matches(pattern, Access())[0]) == expected
