"""The viewer's server, which listens on loopback and keeps the data from other users and sites."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from flask import Flask, Response, after_this_request, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server

from indexer import Index, as_it_stands
from indexer.errors import TdfsError
from tdfs.viewer.site import Site

HOST = "127.0.0.1"
USUAL_PORT = 8337

_LOOPBACK_NAMES = ["localhost", "127.0.0.1"]  # any other may be someone else's, pointed here
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "media-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_FILE_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox"
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",  # the next index on this port has the same addresses
}


def listen(index: Index, title: str, port: int | None = None) -> tuple[BaseWSGIServer, str]:
    """The server and its secret address. With no port, the usual one if it is free."""
    token = secrets.token_hex(24)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # and not a line for each request
    with _bind(port) as bound:  # since Werkzeug would answer a port that is taken by exiting
        app, taken = make_app(index, title, token), bound.getsockname()[1]
        server = make_server(HOST, taken, app, threaded=True, fd=bound.fileno())
    return server, f"http://{HOST}:{taken}/?token={token}"


def make_app(index: Index, title: str, token: str) -> Flask:
    app, latest = Flask(__package__), _Latest(index, title)
    app.config["TRUSTED_HOSTS"] = _LOOPBACK_NAMES
    app.before_request(_refuse_other_sites)
    app.before_request(partial(_require_token, token))
    app.after_request(_add_headers)
    views: dict[str, Callable[..., Any]] = {
        "/": Site.overview,
        "/samples": Site.samples,
        "/samples/<int:number>": Site.sample,
        "/samples/<int:number>/files/<int:part>": Site.file,
        "/samples/<int:number>/images/<int:part>/<int:item>": Site.image,
        "/samples/<int:number>/episode": Site.episode_of,
        "/episodes": Site.episodes,
        "/episodes/<int:number>": Site.episode,
        "/previews.css": Site.previews_css,
    }
    for rule, view in views.items():
        app.add_url_rule(rule, view.__name__, partial(latest.call, view))
    app.register_error_handler(HTTPException, partial(latest.call, Site.failure))
    app.register_error_handler(TdfsError, partial(latest.call, Site.failure))
    return app


class _Latest:
    """The site of the build that the index file has now, as after `tdfs attach`."""

    def __init__(self, index: Index, title: str) -> None:
        self._site, self._title, self._lock = Site(index, title), title, threading.Lock()
        self._seen = self._file()

    def call(self, page: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self._lock, suppress(OSError, TdfsError):  # then the build that is open goes on
            if self._seen != (now := self._file()):
                self._seen = now
                self._site = Site(as_it_stands(self._site.index), self._title)
        return page(self._site, *arguments, **named)

    def _file(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._site.index.path.stat()
            return status.st_ino, status.st_mtime_ns
        return None


def _bind(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, USUAL_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise TdfsError(
            f"cannot listen on port {port}: {cause}", remedy="Choose another with --port."
        ) from None


def _refuse_other_sites() -> Response | None:
    """They may link to a page, which is how a view is shared, and do nothing else."""
    is_foreign = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    if is_foreign and request.headers.get("Sec-Fetch-Dest") != "document":
        return Response("Other sites may not load this.\n", 403, mimetype="text/plain")
    return None


def _require_token(token: str) -> Response | None:
    """Any user of the machine can reach the port. The first address leaves a cookie."""
    name = f"tdfs-{request.host.rpartition(':')[2]}"  # all the ports of a host share cookies

    def remember(response: Any) -> Any:
        response.set_cookie(name, token, httponly=True, samesite="Lax")
        return response

    if secrets.compare_digest(request.args.get("token", "").encode(), token.encode()):
        after_this_request(remember)
    elif not secrets.compare_digest(request.cookies.get(name, "").encode(), token.encode()):
        advice = "Open the whole address that `tdfs serve` printed, with its token.\n"
        return Response(advice, 403, mimetype="text/plain")
    return None


def _add_headers(response: Response) -> Response:
    is_page = response.mimetype == "text/html"
    response.headers.update(_HEADERS)
    response.headers["Content-Security-Policy"] = _PAGE_POLICY if is_page else _FILE_POLICY
    return response
