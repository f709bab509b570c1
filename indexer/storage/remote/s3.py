"""S3, through s3fs. Its own reads hide the ETag that must be checked.

All that tdfs uses of s3fs beyond its documented interface is here: `call_s3`, `req_kw`, `retries`.
"""

from typing import Any

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from indexer.storage.remote.store import Identity, Response, StatusError, Store
from indexer.storage.stream import MOST_AT_ONCE


class S3Store(Store):
    """A store whose every response names the version that it is from."""

    transient_errors = (
        OSError,
        EOFError,
        aiohttp.ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        ResponseParserError,
    )

    def __init__(self, filesystem: type, options: dict[str, Any]) -> None:
        super().__init__(filesystem, options)
        self._fs.retries = 1  # three layers of retries would multiply

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = {
            "max_pool_connections": MOST_AT_ONCE,
            "connect_timeout": self._timeout,
            "read_timeout": self._timeout,
            "retries": {"total_max_attempts": 1},
        }
        return options | {"config_kwargs": defaults | options.get("config_kwargs", {})}

    def _identify(self, url: str) -> Identity:
        response = self._call("head_object", url)
        return _identity(response, response["ContentLength"])

    def _fetch(self, url: str, start: int, end: int) -> Response:
        response = self._call("get_object", url, Range=f"bytes={start}-{end - 1}")

        async def read() -> bytes:
            try:
                return bytes(await response["Body"].read())
            finally:
                response["Body"].close()

        size = response.get("ContentRange", "").rpartition("/")[2] or response["ContentLength"]
        return sync(self._fs.loop, read), _identity(response, int(size))

    def _status(self, error: Exception) -> StatusError | None:
        cause = error.__cause__ or error
        if not isinstance(cause, exceptions.ClientError):
            return super()._status(error)
        status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
        code = str(cause.response.get("Error", {}).get("Code", ""))
        # The message beside the code may quote the key and the signature.
        return StatusError(408 if code == "RequestTimeout" else status, code.strip("0123456789"))

    def _call(self, method: str, url: str, **arguments: str) -> Any:
        bucket, key, version = self._fs.split_path(url)
        arguments |= {"VersionId": version} if version else {}
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments, **self._fs.req_kw)


def _identity(response: dict[str, Any], size: int) -> Identity:
    modified = response.get("LastModified")
    return Identity(size, response.get("ETag", ""), int(modified.timestamp()) if modified else 0)
