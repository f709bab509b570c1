"""Which failures of a store are tried again, after how long, and in what words the rest end."""

import math
import os
import random
import re
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from time import monotonic, sleep, time
from typing import TypeVar

from indexer.errors import (
    MissingShardError,
    RemoteError,
    SourceError,
    TdfsError,
    TdfsWarning,
    stale,
)

_T = TypeVar("_T")

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 30.0
_LONGEST_ASKED_WAIT_SECONDS = 3600
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CREDENTIALS_ADVICE = "Credentials come from storage_options, the environment or a signed URL"
_jitter = random.SystemRandom()  # leaves the caller's seeded generator alone


class StatusError(Exception):
    """A refusal by any store, as an HTTP status."""

    def __init__(self, status: int, detail: str = "", retry_after: float = 0) -> None:
        self.status, self.detail, self.retry_after = status, detail, retry_after

    def __str__(self) -> str:
        phrase = next((known.phrase for known in HTTPStatus if known == self.status), "")
        return f"{self.status} {phrase}".strip() + (f" ({self.detail})" if self.detail else "")

    @property
    def is_transient(self) -> bool:
        return self.status >= 500 or self.status in _TRANSIENT_STATUSES


class GarbledError(OSError):
    """A reply that is no answer to what was asked, such as a maintenance page."""


class UnconfirmedError(Exception):
    """A reply that means `error` only if it comes `tries` times, since a wrong one is costly."""

    def __init__(self, error: Exception, tries: int = 3) -> None:
        self.error, self.tries = error, tries


class Retries:
    """Runs the requests of one store. `explain` gives a library's error as a status or in words."""

    def __init__(
        self,
        most_at_once: int,
        transient: tuple[type[Exception], ...],
        explain: Callable[[Exception], StatusError | str],
    ) -> None:
        self._transient, self._explain = transient, explain
        self._most = math.floor(setting("TDFS_RETRIES", 7))
        self._slots = threading.Semaphore(most_at_once)
        self._announced_until = 0.0

    def run(self, location: str, request: Callable[[], _T]) -> _T:
        failures = repeats = 0
        while True:
            cause: UnconfirmedError | StatusError | str
            try:
                with self._slots:
                    return request()
            except TdfsError:
                raise
            except UnconfirmedError as unconfirmed:
                cause = unconfirmed
            except Exception as error:  # noqa: BLE001  (each store has errors of its own)
                cause, is_transient = self._explain(error), isinstance(error, self._transient)
            # Outside the handler, so that no traceback carries the library's own message.
            if isinstance(cause, UnconfirmedError):
                if (repeats := repeats + 1) >= cause.tries:
                    raise cause.error
                sleep(_FIRST_DELAY_SECONDS)
                continue
            if isinstance(cause, StatusError):
                _raise_unless_transient(location, cause)
            elif not is_transient:
                raise SourceError(cause, shard=location)
            if (failures := failures + 1) > self._most:
                raise RemoteError(f"gave up after {failures} tries: {cause}", shard=location)
            self._wait(location, cause, failures)

    def _wait(self, location: str, cause: StatusError | str, failures: int) -> None:
        asked = cause.retry_after if isinstance(cause, StatusError) else 0
        request = f"{cause}: the server asks for a wait of {math.ceil(asked)} s"
        if asked > _LONGEST_ASKED_WAIT_SECONDS:
            raise RemoteError(request, shard=location, remedy="Try again then.")
        if asked >= 1 and monotonic() >= self._announced_until:  # once for all who wait together
            self._announced_until = monotonic() + asked
            warnings.warn(f"{location}: {request}. Waiting.", TdfsWarning, stacklevel=1)
        delay = min(_FIRST_DELAY_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_DELAY_SECONDS)
        sleep(max(delay * _jitter.uniform(0.5, 1), asked))


def setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise TdfsError(f"{name} must be a number, not {text!r}")
    return float(text)


def asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """The seconds that a refusal asks for. Its dates are counted from the server's own clock."""
    said = {name.lower(): value.strip() for name, value in headers.items()}
    now = timestamp(said.get("date", "")) or time()
    if after := said.get("retry-after"):
        return float(after) if after.isdecimal() else max(0, timestamp(after) - now)
    if status != HTTPStatus.TOO_MANY_REQUESTS:
        return 0  # the quota's headers come with every reply
    limits = said.get("ratelimit", "")
    spent = [limit for limit in limits.split(",") if re.search(r";\s*r=0\b", limit)]
    if resets := re.findall(r"\b(?:t|reset)=(\d+)", ",".join(spent) or limits):
        return max(map(float, resets)) if spent else min(map(float, resets))
    reset = said.get("ratelimit-reset") or said.get("x-ratelimit-reset", "")
    seconds = float(reset) if reset.isdecimal() else 0
    return max(0, seconds - now) if seconds > 10**9 else seconds  # some give a Unix time


def timestamp(date: str) -> int:
    """Of an HTTP date, or 0."""
    with suppress(ValueError):
        return int(parsedate_to_datetime(date).timestamp())
    return 0


def _raise_unless_transient(location: str, error: StatusError) -> None:
    if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        raise stale(location, "the object is shorter than when it was opened")
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise MissingShardError(str(error), shard=location)
    if not error.is_transient:
        is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        raise SourceError(
            str(error), shard=location, remedy=_CREDENTIALS_ADVICE if is_denied else ""
        )
