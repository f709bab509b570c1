"""FTP, on fsspec's connection. Its own reads cost a listing each, and its listings hide errors."""

import ftplib
import posixpath
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from indexer.storage.remote.retries import StatusError
from indexer.storage.remote.store import ConnectionStore, Identity, Response

_STATUSES = {"530": HTTPStatus.UNAUTHORIZED, "550": HTTPStatus.NOT_FOUND}
_UNKNOWN_COMMAND = ("500", "502")


class FtpStore(ConnectionStore):
    """A server whose files have a size, and mostly a time."""

    transient_errors = (
        OSError,
        EOFError,
        ftplib.error_temp,
        ftplib.error_reply,
        ftplib.error_proto,
    )

    def is_folder(self, url: str) -> bool:
        def ask() -> bool:
            with self._client() as client:
                return _is_folder(client.ftp, self._path(url))

        return self._attempt(url, ask)

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"timeout": self._timeout} | options

    def _identify(self, url: str) -> Identity:
        path, mtime = self._path(url), 0
        with self._client() as client:
            client.ftp.voidcmd("TYPE I")
            size = client.ftp.size(path)
            with suppress(ftplib.error_perm, ValueError):
                time = datetime.strptime(client.ftp.voidcmd(f"MDTM {path}")[4:18], "%Y%m%d%H%M%S")
                mtime = int(time.replace(tzinfo=UTC).timestamp())
        return Identity(size, str(mtime or ""), mtime, tag_is_time=True)

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        with self._client() as client:
            client.ftp.voidcmd("TYPE I")
            transfer = client.ftp.transfercmd(f"RETR {self._path(url)}", start or None)
            with transfer, transfer.makefile("rb") as body:
                data = body.read(end - start)
            with suppress(ftplib.error_temp):  # FTP has no end of a range, except to hang up
                client.ftp.voidresp()
        return data, self._identify(url)

    def _list(self, url: str, folder: str) -> list[str]:
        path = posixpath.join(self._path(url), folder)
        with self._client() as client:
            try:
                kinds = {name: facts["type"].lower() for name, facts in client.ftp.mlsd(path)}
            except ftplib.error_perm as error:
                if _reply_code(error) not in _UNKNOWN_COMMAND:
                    raise
                client.ftp.cwd(path)
                names = map(posixpath.basename, client.ftp.nlst())
                return [name + "/" * _is_folder(client.ftp, path + name) for name in names]
        return [
            n + "/" * (kind == "dir") for n, kind in kinds.items() if kind not in ("cdir", "pdir")
        ]

    def _status(self, error: Exception) -> StatusError | None:
        if isinstance(error, ftplib.error_perm) and (code := _reply_code(error)) in _STATUSES:
            return StatusError(_STATUSES[code], f"FTP {code}")
        return super()._status(error)


def _is_folder(connection: ftplib.FTP, path: str) -> bool:
    with suppress(ftplib.error_perm):
        return bool(connection.cwd(path))
    return False


def _reply_code(error: ftplib.Error) -> str:
    """The protocol's three digits, which ftplib keeps nowhere else."""
    return str(error)[:3]
