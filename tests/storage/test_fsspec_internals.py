"""What tdfs relies on in fsspec and s3fs that they do not promise. No request is sent."""

import multiprocessing
import sys

import fsspec
import pytest
import s3fs
from fsspec.asyn import get_loop
from fsspec.implementations.ftp import FTPFileSystem

from indexer.storage.remote.store import store_for


def test_options_in_a_url_reach_the_file_system(monkeypatch):
    given = []

    class Unconnected(FTPFileSystem):
        def __init__(self, **options):
            given.append(options)

        def __del__(self):
            pass

    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: Unconnected)
    store_for("other://user:word@127.0.0.1:2121/a.tar", {})
    assert given == [{"host": "127.0.0.1", "port": 2121, "username": "user", "password": "word"}]


def test_a_forked_child_gets_an_event_loop_of_its_own():
    inherited = get_loop()  # its thread is not forked, so a request on it would never end
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: sys.exit(get_loop() is inherited))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_http_keeps_the_options_of_a_request_apart():
    filesystem = fsspec.filesystem("http", headers={"a": "b"}, client_kwargs={"trust_env": False})
    assert filesystem.kwargs == {"headers": {"a": "b"}}


def test_s3fs_keeps_what_every_request_must_say():
    assert s3fs.S3FileSystem(anon=True, requester_pays=True).req_kw == {"RequestPayer": "requester"}


def test_s3fs_tries_as_often_as_its_retries_say(monkeypatch):
    tries = []

    async def time_out(*_, **__):
        tries.append(None)
        raise TimeoutError

    monkeypatch.setattr("aiobotocore.client.AioBaseClient._make_api_call", time_out)
    filesystem = s3fs.S3FileSystem(
        key="a", secret="b", endpoint_url="http://127.0.0.1:9", skip_instance_cache=True
    )
    filesystem.retries = 1
    with pytest.raises(TimeoutError):
        filesystem.call_s3("head_object", Bucket="bucket", Key="key")
    assert len(tries) == 1
