"""SFTP and FTP servers, read from many threads and from forked workers."""

import os
import socket
import socketserver
import threading
from contextlib import suppress

import paramiko
import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer
from torch.utils.data import DataLoader

from indexer.errors import MissingShardError
from tdfs import Index, IndexedShardDataset, SourceError, StaleShardError, build_index
from tests.support.shards import numbered_tar

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("waits")]


def serve_ftp(folder, connections, unknown=()):
    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0
        proto_cmds = {k: v for k, v in FTPHandler.proto_cmds.items() if k not in unknown}  # noqa: RUF012

        def on_connect(self):
            connections.append(self.socket)

    Handler.authorizer.add_user("me", "s3cr", str(folder))
    server, stopped = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()

    def run():
        while not stopped.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    threading.Thread(target=run, daemon=True).start()
    return server.address[1], stopped.set


def serve_sftp(folder, connections):
    key = paramiko.ECDSAKey.generate()

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL if password == "s3cr" else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, chanid):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def stat(self, path):
            with suppress(FileNotFoundError):
                status = os.stat(f"{folder}{path}")
                return paramiko.SFTPAttributes.from_stat(status, os.path.basename(path))
            return paramiko.SFTP_NO_SUCH_FILE

        def list_folder(self, path):
            return [self.stat(f"{path}/{name}") for name in os.listdir(f"{folder}{path}")]

        def open(self, path, flags, attr):
            handle = paramiko.SFTPHandle()
            handle.readfile = open(f"{folder}{path}", "rb")  # noqa: SIM115
            return handle

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request)
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport = paramiko.Transport(self.request)
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
            transport.start_server(server=Login())
            transport.join()

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server.server_address[1], server.shutdown


class Site:
    def __init__(self, kind, folder):
        self.connections, scheme = [], kind.split()[0]
        if scheme == "sftp":
            port, self.stop = serve_sftp(folder, self.connections)
        else:
            port, self.stop = serve_ftp(folder, self.connections, kind.split()[2:])
        self.url = f"{scheme}://me:s3cr@127.0.0.1:{port}"
        self.options = {"sftp": {"allow_agent": False, "look_for_keys": False}}

    def hang_up(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["sftp", "ftp", "ftp without MLSD"])
def site(request, folder):
    running = Site(request.param, folder)
    yield running
    running.hang_up()
    running.stop()


def test_threads_and_workers_each_have_a_connection(site, folder):
    expected = numbered_tar(folder / "x" / "a.tar", range(100), size=20_000)
    expected += numbered_tar(folder / "y" / "b.tar", range(100, 110))
    index = build_index(f"{site.url}/*/*.tar", storage_options=site.options, jobs=1)
    assert index.read(range(0, 110, 5)) == expected[::5]
    assert len(site.connections) <= 4
    assert b"s3cr" not in index.path.read_bytes()
    dataset = IndexedShardDataset(f"{site.url}/x", storage_options=site.options, decode=False)
    batches = DataLoader(dataset, 25, num_workers=2)
    found = [row["bin"] for batch in batches for row in batch]
    assert found == [sample["bin"] for sample in expected[:100]]


def test_lost_connections_and_changed_files(site, folder):
    expected = numbered_tar(folder / "a.tar", range(50), size=20_000)
    index = build_index(f"{site.url}/a.tar", storage_options=site.options)
    index.read([0])
    site.hang_up()
    assert index.read([20]) == [expected[20]]
    numbered_tar(folder / "a.tar", range(50, 100), size=20_000)
    os.utime(folder / "a.tar", (1e9, 1e9))
    with pytest.raises(StaleShardError):
        index.read([40])


def test_refusals_are_named_at_once(site, waits):
    with pytest.raises(MissingShardError, match=r"a\.tar: 404"):
        Index(f"{site.url}/a.tar", storage_options=site.options)
    with pytest.raises(SourceError, match="401 Unauthorized"):
        Index(f"{site.url}/a.tar".replace("s3cr", "wrong"), storage_options=site.options)
    assert waits == []


def test_a_hash_is_part_of_a_name(site, folder):
    expected = numbered_tar(folder / "run#1" / "a#2.tar", range(3))
    numbered_tar(folder / "run" / "b.tar", range(3, 6))
    index = build_index(f"{site.url}/run#1", storage_options=site.options)
    assert index.read(slice(None)) == expected
