"""An HTTP server on loopback that records its requests and fails as it is told to."""

import hashlib
import re
import socket
import struct
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote


class Request(NamedTuple):
    method: str
    path: str
    size: int  # of the body that was due


class FileServer(ThreadingHTTPServer):
    """Each GET takes the next of `faults`: a status, "reset", "short", "stall", raw bytes or None.

    `alter` is given each request and the status, headers and body that are due, and returns others.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], deque()
        self.honours_range = self.sends_tags = True
        self.sends_times = False
        self.required_query = self.required_header = None
        self.before_get = lambda: None
        self.alter = lambda request, *reply: reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on bodies that they do not want."""

    def take_gets(self):
        gets, self.requests = [r for r in self.requests if r.method == "GET"], []
        return gets


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._send(*self.server.alter(self, *self._answer()), with_body=False)

    def do_GET(self):
        self.server.before_get()
        status, headers, body = self.server.alter(self, *self._answer())
        try:
            fault = self.server.faults.popleft()
        except IndexError:
            fault = None
        if isinstance(fault, int):
            self._send(fault, {}, b"")
        elif isinstance(fault, bytes):
            self.wfile.write(fault)
            self.close_connection = True
        elif fault is None:
            self._send(status, headers, body)
        else:
            self._send(status, headers, body, with_body=False)
            self.wfile.write(body[: len(body) // 2])
            time.sleep(1 if fault == "stall" else 0)
            if fault == "reset":
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                self.connection.close()
            self.close_connection = True

    def _answer(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        header = self.headers.get("Authorization")
        if server.required_query not in (None, query) or server.required_header not in (
            None,
            header,
        ):
            return 403, {}, b""
        file = server.folder / unquote(path[1:])
        if file.is_dir():
            names = ["../", "?C=M", *(quote(p.name) + "/" * p.is_dir() for p in file.iterdir())]
            page = "".join(f'<a href="{name}">x</a>' for name in names)
            return 200, {"Content-Type": "text/html"}, page.encode()
        if not file.exists():
            return 404, {}, b""
        status = file.stat()
        tag = hashlib.sha1(repr((status.st_ino, status.st_mtime_ns)).encode()).hexdigest()
        headers = {"ETag": f'"{tag}"'} if server.sends_tags else {}
        if server.sends_times:
            headers["Last-Modified"] = self.date_time_string(status.st_mtime)
        wanted = re.fullmatch(r"bytes=(\d*)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not server.honours_range:
            return 200, headers, file.read_bytes()
        first = int(wanted[1] or status.st_size - int(wanted[2]))
        last = min(int(wanted[2]) if wanted[1] else status.st_size, status.st_size - 1)
        if first > last:
            return 416, {}, b""
        with file.open("rb") as opened:
            opened.seek(first)
            body = opened.read(last + 1 - first)
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{status.st_size}"}, body

    def _send(self, status, headers, body, with_body=True):
        self.server.requests.append(Request(self.command, self.path, len(body)))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if with_body:
            self.wfile.write(body)
