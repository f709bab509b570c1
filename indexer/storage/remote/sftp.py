"""SFTP, through fsspec and paramiko."""

from http import HTTPStatus
from typing import Any

import paramiko

from indexer.storage.remote.retries import StatusError
from indexer.storage.remote.store import ConnectionStore, Response


class SftpStore(ConnectionStore):
    """A server whose files have a size and a time."""

    transient_errors = (OSError, EOFError, paramiko.SSHException, paramiko.SFTPError)

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(("timeout", "banner_timeout", "auth_timeout"), self._timeout) | options

    def _open(self) -> Any:
        client = super()._open()
        client.ftp.get_channel().settimeout(self._timeout)
        return client

    def _close(self, client: Any) -> None:
        client.client.close()

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        with self._client() as client, client.ftp.open(self._path(url)) as file:
            data = b"".join(file.readv([(start, end - start)]))  # `read` waits for each 32 KB
        return data, self._identify(url)

    def _status(self, error: Exception) -> StatusError | None:
        if isinstance(error, paramiko.AuthenticationException):
            return StatusError(HTTPStatus.UNAUTHORIZED)
        if isinstance(error, paramiko.BadHostKeyException):
            return StatusError(
                HTTPStatus.MISDIRECTED_REQUEST, "the host's key is not the known one"
            )
        return super()._status(error)
