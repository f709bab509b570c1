"""One `Store` for each protocol and set of options in each process."""

import os
import threading
from typing import Any

import fsspec
from fsspec.config import apply_config

from indexer.errors import SourceError, TdfsError
from indexer.storage.locations import StorageOptions, Url, is_http
from indexer.storage.remote.store import Store, redact

_S3 = ("s3", "s3a")
_ENVIRONMENT_PREFIXES = ("AWS_", "TDFS_")

_stores: list[tuple[Any, Store]] = []
_inherited: list[tuple[Any, Store]] = []
_lock = threading.Lock()


def store_for(url: str, options: StorageOptions) -> Store:
    parsed = Url.parse(url)
    try:
        filesystem = fsspec.get_filesystem_class(parsed.scheme)
        chosen = filesystem._get_kwargs_from_urls(url) | _for_protocol(options, parsed.scheme)
        settings = [
            item for item in os.environ.items() if item[0].startswith(_ENVIRONMENT_PREFIXES)
        ]
        key = filesystem, chosen, settings
        with _lock:
            store = next((store for known, store in _stores if known == key), None)
            if store is None:
                store = _store_class(parsed)(filesystem, apply_config(filesystem, chosen))
                _stores.append((key, store))
        return store
    except TdfsError:
        raise
    except ImportError as error:
        cause = _missing_extra(parsed) or str(error)
    except Exception as error:  # noqa: BLE001  (each file system has errors of its own)
        cause = redact(str(error), options)
    raise SourceError(f"{parsed.public}: {cause}")


def _for_protocol(options: StorageOptions, scheme: str) -> dict[str, Any]:
    """Options are for every protocol, unless they stand under the name of one."""
    protocols = fsspec.available_protocols()
    common = {name: value for name, value in options.items() if name not in protocols}
    return common | dict(options.get(scheme, {}))


def _store_class(url: Url) -> type[Store]:
    if url.scheme in _S3:
        from indexer.storage.remote.s3 import S3Store

        return S3Store
    if is_http(url.public):
        from indexer.storage.remote.http import HttpStore

        return HttpStore
    return Store


def _missing_extra(url: Url) -> str | None:
    if url.scheme in _S3:
        return "reading S3 needs the `s3` extra of tdfs: pip install s3fs"
    if is_http(url.public):
        return "reading HTTP needs the `http` extra of tdfs: pip install aiohttp"
    return None


def _disown_stores() -> None:
    """A child shares its parent's sockets and epoll set, so it may not even close them."""
    global _lock
    _inherited.extend(_stores)
    _stores.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_disown_stores)
