"""S3, through s3fs. Its own reads hide the ETag that must be checked.

All that tdfs uses of s3fs beyond its documented interface is here: `call_s3`, `req_kw`, `retries`.
"""

from typing import Any

import aiohttp
from botocore import exceptions
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync

from indexer.storage.locations import Url
from indexer.storage.remote.retries import GarbledError, StatusError, asked_wait
from indexer.storage.remote.store import BucketStore, Identity, Page, Response, content_range
from indexer.storage.stream import MOST_AT_ONCE


class S3Store(BucketStore):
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
        try:
            response = self._call("head_object", url)
        except OSError as error:
            if (refusal := self._status(error)) and refusal.status in (400, 401, 403):
                self._fetch(url, 0, 1, 1)  # whose refusal has a body, with the reason
            raise
        if "ETag" not in response:  # perhaps a proxy's page
            response = self._call("head_object", url)
        return _identity(response, response["ContentLength"])

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        response = self._call("get_object", url, Range=f"bytes={start}-{end - 1}")

        async def read() -> bytes:
            try:
                return bytes(await response["Body"].read())
            finally:
                response["Body"].close()

        part = content_range(response.get("ContentRange", ""), start)
        if not part and (start, end, response.get("ContentLength")) != (0, size, size):
            response["Body"].close()
            raise GarbledError("the server did not send the range that was asked for")
        return sync(self._fs.loop, read), _identity(response, (part and part.size) or size)

    def _page(self, bucket: str, prefix: str, delimiter: str, token: str) -> Page:
        given = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        arguments = {name: value for name, value in given.items() if value} | self._fs.req_kw
        page = self._fs.call_s3("list_objects_v2", Bucket=bucket, **arguments)
        keys = [item["Key"] for item in page.get("Contents", [])]
        keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        token = page.get("NextContinuationToken", "")
        # botocore takes any well-formed page for an empty listing.
        if not (keys or page.keys() & {"IsTruncated", "Name"}) or (
            page.get("IsTruncated") and not token
        ):
            raise GarbledError("the server's reply is not a whole page of a listing")
        return Page(keys, token)

    def _status(self, error: Exception) -> StatusError | None:
        cause = error.__cause__ or error
        if not isinstance(cause, exceptions.ClientError):
            return super()._status(error)
        status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
        code = str(cause.response.get("Error", {}).get("Code", ""))
        # The message beside the code may quote the key and the signature.
        wait = asked_wait(status, cause.response["ResponseMetadata"].get("HTTPHeaders", {}))
        return StatusError(
            408 if code == "RequestTimeout" else status, code.strip("0123456789"), wait
        )

    def _bucket_and_key(self, url: str) -> tuple[str, str]:
        """The name of an access point has slashes of its own."""
        bucket, key, _ = self._fs.split_path(Url.parse(url).rest.rstrip("/"))
        return bucket, key

    def _call(self, method: str, url: str, **arguments: str) -> Any:
        parsed = Url.parse(url)
        bucket, key, _ = self._fs.split_path(parsed.public if parsed.version else url)
        arguments |= {"VersionId": parsed.version} if parsed.version else {}
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments, **self._fs.req_kw)


def _identity(response: dict[str, Any], size: int) -> Identity:
    modified = response.get("LastModified")
    return Identity(size, response.get("ETag", ""), int(modified.timestamp()) if modified else 0)
