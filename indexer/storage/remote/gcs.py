"""Google Cloud Storage, by its JSON API. gcsfs supplies the credentials and the address.

Its own reads hide the generation that must be checked, and its `info` costs a listing.
"""

import gzip
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import RefreshError, TransportError
from yarl import URL

from indexer.storage.locations import Url
from indexer.storage.remote.http import HttpStore
from indexer.storage.remote.retries import GarbledError
from indexer.storage.remote.store import (
    BucketStore,
    Identity,
    Page,
    Range,
    Response,
)


class GcsStore(BucketStore, HttpStore):
    """An object's version is its generation. Its etag changes with its metadata too."""

    transient_errors = (*HttpStore.transient_errors, RefreshError, TransportError)

    def _connect(self) -> Any:
        self._gcs = self._filesystem(**self._options, skip_instance_cache=True)
        options = self._tuned({"client_kwargs": self._gcs.session_kwargs})
        return HTTPFileSystem(**options, skip_instance_cache=True)

    def tags_served(self, url: str) -> set[str]:
        return {self.identify(url).tag}

    def _identify(self, url: str) -> Identity:
        found = self._json(self._object(url), "size")
        return Identity(int(found["size"]), str(found.get("generation", found.get("etag", ""))))

    def _fetch(self, url: str, start: int, end: int, size: int) -> Response:
        data, found = super()._fetch(url, start, end, size)
        return data, found if found.tag else self._identify(url)

    def _try_together(
        self, url: str, ranges: Sequence[Range], size: int
    ) -> list[Response | BaseException]:
        tries = super()._try_together(url, ranges, size)
        if any(isinstance(tried, tuple) and not tried[1].tag for tried in tries):
            found = self.identify(url)  # a proxy has dropped the header
            return [(tried[0], found) if isinstance(tried, tuple) else tried for tried in tries]
        return tries

    def _page(self, bucket: str, prefix: str, delimiter: str, token: str) -> Page:
        query = self._query(prefix=prefix, delimiter=delimiter, pageToken=token)
        page = self._json(f"{self._gcs.base}b/{bucket}/o?{query}", "kind")
        keys = [item["name"] for item in page.get("items", [])] + page.get("prefixes", [])
        return Page(keys, page.get("nextPageToken", ""))

    def _address(self, url: str) -> URL:
        if Url.parse(url).scheme in ("gs", "gcs"):
            url = self._object(url, alt="media").replace("/storage/v1/", "/download/storage/v1/", 1)
        return URL(url, encoded=True)

    def _request_options(self, headers: dict[str, str]) -> dict[str, Any]:
        # Otherwise an object stored with Content-Encoding: gzip is inflated on its way.
        headers = headers | {"Accept-Encoding": "gzip"}
        try:
            self._gcs.credentials.apply(headers)
        except HttpError as error:  # gcsfs calls any failure to renew a token "Invalid Credentials"
            raise error.__cause__ or error from None
        return {"headers": headers}

    def _identity(self, response: aiohttp.ClientResponse, size: int) -> Identity:
        return Identity(size, response.headers.get("X-Goog-Generation", ""))

    def _object(self, url: str, **arguments: str) -> str:
        bucket, key = self._bucket_and_key(url)
        query = self._query(generation=Url.parse(url).version, **arguments)
        return f"{self._gcs.base}b/{bucket}/o/{quote(key, safe='')}?{query}"

    def _query(self, **arguments: str) -> str:
        if payer := self._gcs.requester_pays:
            arguments["userProject"] = payer if isinstance(payer, str) else self._gcs.project
        return urlencode({name: value for name, value in arguments.items() if value})

    def _json(self, address: str, required: str) -> dict[str, Any]:
        async def read() -> bytes:
            async with await self._send(address) as response:
                body = await response.read()
                is_packed = response.headers.get("Content-Encoding") == "gzip"
                return gzip.decompress(body) if is_packed else body

        body = self._run(read)
        with suppress(ValueError):
            if isinstance(found := json.loads(body), dict) and required in found:
                return found
        raise GarbledError("the server's reply is not the JSON that was asked for")
