"""What real web servers say besides a plain 206: redirects, limits, strays and mirrors."""

import hashlib
import itertools
import json
import re
import shutil

import pytest

from indexer.storage.cache import Cache
from tdfs import Index, RemoteError, StaleShardError, TdfsError, TdfsWarning, build_index
from tests.support.servers import FileServer
from tests.support.shards import overwrite
from tests.support.tools import FIXTURES, tdfs

pytestmark = pytest.mark.usefixtures("waits")

SIGNED = "name=filename*%3DUTF-8%27%27a.tar&type=a%2Fb&Sig=s3cr%7E|"
PAGE = b"<!DOCTYPE html><html><body>Back soon</body></html>"
DATE = "Mon, 05 Jan 2026 10:00:00 GMT"


@pytest.fixture
def path(large, server, tmp_path):
    """The index of one shard, with nothing left in the cache or the server's log."""
    built = build_index(f"{server.url}/s-0.tar", output=tmp_path / "i.sqlite").path
    Cache().clear()
    server.take_gets()
    return built


@pytest.fixture
def cdn(folder, server):
    """Where `server` sends everyone."""
    with FileServer(folder) as target:
        target.required_query = SIGNED

        def redirect(request, *_):
            name = request.path.partition("?")[0]
            return 302, {"Location": f"{target.url}{name}?{target.required_query}"}, b""

        server.alter = redirect
        yield target


def on_request(number, reply):
    """Alters one request alone, counting HEAD too."""
    count = itertools.count()
    return lambda request, *due: reply(*due) if next(count) == number else due


def test_a_redirect_is_followed_as_written_and_once_until_it_expires(large, server, cdn):
    index = Index(f"{server.url}/s-0.tar")
    assert index.read([0]) == large[:1]
    server.requests.clear()
    assert index.read(range(10, 200, 10)) == large[10:200:10]
    assert server.requests == []
    cdn.required_query = "Sig=renewed"
    assert index.read(range(5, 200, 10)) == large[5:200:10]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("login", "options"),
    [
        ("me:s3cr@", {}),
        ("", {"headers": {"Authorization": "Bearer s3cr", "X-Api-Key": "s3cr"}}),
        ("", {"client_kwargs": {"headers": {"Authorization": "s3cr"}, "cookies": {"a": "s3cr"}}}),
        ("", {"cookies": {"a": "s3cr"}, "params": {"token": "s3cr"}}),
    ],
)
def test_credentials_stay_with_their_origin(login, options, samples, server, cdn):
    seen, redirect = {server: set(), cdn: set()}, server.alter
    cdn.required_query = "Sig=1"

    def record(request, *reply):
        seen[request.server] |= {name.lower() for name in request.headers}
        return redirect(request) if request.server is server else reply

    server.alter = cdn.alter = record
    url = f"{server.url}/s-0.tar".replace("//", f"//{login}")
    assert Index(url, storage_options=options).read([3]) == [samples[3]]
    assert seen[server] & {"authorization", "cookie"}
    assert seen[cdn] <= {"host", "accept", "accept-encoding", "range", "user-agent"}


def test_credentials_follow_a_redirect_within_their_origin(samples, server):
    server.required_header = "Basic bWU6czNjcg=="
    moved = 307, {"Location": f"{server.url}/s-0.tar"}, b""
    server.alter = lambda request, *reply: moved if request.path == "/old.tar" else reply
    assert Index(f"{server.url}/old.tar".replace("//", "//me:s3cr@")).read([3]) == [samples[3]]


def test_a_targets_signature_is_in_no_file_or_error(large, server, cdn, cache, tmp_path):
    index = build_index(f"{server.url}/s-0.tar", output=tmp_path / "i.sqlite")
    index.read([0])
    cdn.faults.extend([b"nonsense\r\n\r\n"] * 40)
    with pytest.raises(RemoteError) as caught:
        index.read([100])
    kept = [file.read_bytes() for file in (index.path, *cache.rglob("*")) if file.is_file()]
    assert not any(b"s3cr" in text for text in [*kept, str(caught.value).encode()])


@pytest.mark.parametrize("target", ["/a.tar", "file:///a.tar"])
def test_redirects_that_lead_nowhere(target, server):
    server.alter = lambda *_: (302, {"Location": target}, b"")
    with pytest.raises(TdfsError, match=r"a\.tar: 302 Found \("):
        Index(f"{server.url}/a.tar")


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "200"},
        {"RateLimit": '"daily";r=50;t=9000, "resolvers";r=0;t=200'},
        {"RateLimit": "limit=10, remaining=0, reset=200"},
        {"RateLimit-Reset": "200"},
        {"Retry-After": "Mon, 05 Jan 2026 10:03:20 GMT"},
        {"X-RateLimit-Reset": "1767607400"},
    ],
)
@pytest.mark.slow
def test_a_rate_limit_is_waited_out_aloud(headers, path, large, server, waits):
    lines = [f"{name}: {value}\r\n" for name, value in {"Date": DATE, **headers}.items()]
    server.faults.append(f"HTTP/1.1 429 Slow\r\n{''.join(lines)}\r\n".encode())
    with pytest.warns(TdfsWarning, match=r"s-0\.tar: 429 .* wait of 200 s"):
        assert Index(path).read([5]) == [large[5]]
    assert waits == [200]


def test_a_wait_of_a_day_is_an_error(path, server, waits):
    server.alter = lambda *_: (429, {"Retry-After": "86400"}, b"")
    with pytest.raises(RemoteError, match="wait of 86400 s"):
        Index(path).read([5])
    assert waits == []


def short(request, status, headers, body):
    if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", "")):
        body = body[:100_000]
        headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(body) - 1}/{span[2]}"
    return status, headers, body


def sizeless(request, status, headers, body):
    if "Content-Range" in headers:
        headers["Content-Range"] = re.sub(r"/\d+", "/*", headers["Content-Range"])
    return status, headers, body


@pytest.mark.parametrize("head", [200, 400, 403, 404, 405, 500])
@pytest.mark.parametrize("habit", [short, sizeless])
@pytest.mark.slow
def test_servers_with_habits(habit, head, large, server, waits):
    def alter(request, *reply):
        is_refused = request.command == "HEAD" and head != 200
        return (head, {}, b"") if is_refused else habit(request, *reply)

    server.alter = alter
    assert Index(f"{server.url}/s-0.tar").read(range(20, 40)) == large[20:40]
    assert waits == []
    assert max(get.size for get in server.take_gets()) <= (100_000 if habit is short else 5e6)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("stray", ["whole", "page", "text", "no range", "other range", "other tag"])
@pytest.mark.slow
def test_one_stray_reply_is_asked_again(stray, number, path, large, folder, server):
    def reply(status, headers, body):
        return {
            "whole": (200, {"ETag": headers["ETag"]}, (folder / "s-0.tar").read_bytes()),
            "page": (200, {"Content-Type": "text/html", "ETag": '"page"'}, PAGE),
            "text": (200, {"ETag": '"text"'}, b"down for maintenance"),
            "no range": (206, {}, body),
            "other range": (206, {"Content-Range": "bytes 1-5/9"}, b"12345"),
            "other tag": (status, headers | {"ETag": '"other"'}, bytes(len(body))),
        }[stray]

    server.alter = on_request(number, reply)
    assert Index(path).read([100]) == [large[100]]
    assert sum(entry.size for entry in Cache().entries()) < 100_000


def test_a_reply_that_is_not_http_is_asked_again(path, large, server):
    server.faults.append(b"\x00\x01 nonsense\r\n\r\n")
    assert Index(path).read([100]) == [large[100]]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_lasting_maintenance_page_is_no_replaced_object(is_open, path, server):
    index = Index(path)
    if is_open:
        index.read([0])
    server.alter = lambda *_: (200, {"Content-Type": "text/html"}, PAGE)
    with pytest.raises(RemoteError, match="a web page in place of the file"):
        index.read([100])


@pytest.mark.slow
def test_mirrors_behind_one_address(large, server, tmp_path):
    turns, is_damaged = itertools.cycle("abc"), False

    def mirror(request, status, headers, body):
        tag = next(turns)
        return status, headers | {"ETag": tag}, body[::-1] if is_damaged and tag == "c" else body

    server.alter = mirror
    path = build_index(f"{server.url}/s-0.tar", output=tmp_path / "i.sqlite").path
    for _ in range(3):
        Cache().clear()
        assert Index(path).read(range(0, 200, 10)) == large[:200:10]
    is_damaged = True
    Cache().clear()
    with pytest.raises(StaleShardError):
        Index(path).read(range(0, 200, 10))


def test_mirrors_behind_a_redirect(large, folder, server, cdn, tmp_path):
    path = build_index(f"{server.url}/s-0.tar", output=tmp_path / "i.sqlite").path
    opened = Index(path)
    opened.read([0])
    with FileServer(shutil.copytree(folder, tmp_path / "copy")) as other:
        cdn.url = other.url
        cdn.required_query = "expired"
        assert opened.read([100]) == Index(path).read([100]) == [large[100]]
        overwrite(other.folder / "s-0.tar", 600, b"other")
        with pytest.raises(StaleShardError):
            Index(path).read([150])


def test_a_replacement_behind_a_redirect_is_no_mirror(large, folder, server, cdn, tmp_path):
    path = build_index(f"{server.url}/s-0.tar", output=tmp_path / "i.sqlite").path
    overwrite(folder / "s-0.tar", 500_000, b"x")
    with pytest.raises(StaleShardError, match="new ETag"):
        Index(path).read([0])


def test_a_version_is_kept_and_a_signature_is_not(samples, server, tmp_path):
    url = f"{server.url}/s-0.tar?Sig=s3cr&versionId=v.1"
    path = build_index(url, output=tmp_path / "i.sqlite").path
    Cache().clear()
    server.required_query = "versionId=v.1"
    assert (Index(path).read([3]), Index(path).locate(3).shard) == ([samples[3]], "s-0.tar")
    assert b"s3cr" not in path.read_bytes()


@pytest.mark.slow
def test_a_deep_check_reads_mds_hashes_behind_a_url(folder, server, tmp_path):
    manifests = sorted((FIXTURES / "mds").glob("*/index.json"))
    source = next(m for m in manifests if not json.loads(m.read_text())["shards"][0]["compression"])
    manifest = json.loads(source.read_text())
    del manifest["shards"][1:]
    stored = manifest["shards"][0]["raw_data"]
    raw = (source.parent / stored["basename"]).read_bytes()
    stored["hashes"] = {"sha1": hashlib.sha1(raw).hexdigest()}
    (folder / "index.json").write_text(json.dumps(manifest))
    for status in (0, 1):
        (folder / stored["basename"]).write_bytes(raw[:-1] + bytes([raw[-1] ^ status]))
        index = build_index(f"{server.url}/index.json", output=tmp_path / f"{status}.sqlite")
        tdfs("verify", "--deep", index.path, status=status)
