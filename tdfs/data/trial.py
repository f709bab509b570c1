"""Decoding every sample once, to find those that would fail in training."""

import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import BrokenExecutor, Future
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from indexer import (
    EXTENSIONS_BY_DECODER,
    Column,
    Field,
    FieldName,
    Integers,
    Kind,
    MissingExtraError,
    OpenShards,
    Parse,
    PickleNeededError,
    ProcessPool,
    ShardError,
    TdfsError,
    extension_of,
    fetch,
    locate,
    location_of,
    real_failure,
    reason,
)
from tdfs.decoding.fields import Decoder

_MOST_IN_A_TASK, _FEWEST_IN_A_TASK = 2048, 32
_TASKS_FOR_A_CORE = 8
_BYTES_PER_READ = 16 << 20
_PICKLES = "it holds pickles, which can run any code"


class BadField(NamedTuple):
    """A field of one sample that gives no value."""

    shard: str
    kind: str  # undecodable, or unreadable if its bytes cannot be had
    detail: str
    number: int
    key: str
    field: str | None


class _Findings(NamedTuple):
    bad: list[BadField]
    untried: Counter[tuple[str, str]]


class Trial:
    """Decodes as a dataset does by default, and also sounds, JSON Lines and safetensors.

    Attributes:
        untried: How many samples have a field that was not decoded, by its name and the cause.
    """

    def __init__(self, shards: OpenShards, left_out: Collection[str] = ()) -> None:
        self._shards, self._left_out = shards, left_out
        self.untried: Counter[tuple[str, str]] = Counter()

    def run(self, progress: Callable[[int, int], None]) -> Iterator[BadField]:
        """In the order of the samples."""
        catalog = self._shards.catalog
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        step = min(len(catalog) // (_TASKS_FOR_A_CORE * cores), _MOST_IN_A_TASK)
        runs, selection = self._runs(max(step, _FEWEST_IN_A_TASK)), self._selection()
        pending: deque[tuple[range, Future[_Findings]]] = deque()
        # Processes even on one core, so that a decoder that crashes is reported.
        with ProcessPool(max(1, min(cores, len(catalog) // _FEWEST_IN_A_TASK))) as pool:
            while selection:
                for run in islice(runs, 2 * cores - len(pending)):
                    pending.append((run, pool.submit(_try_run, self._shards, selection, run)))
                if not pending:
                    break
                run, future = pending.popleft()
                try:
                    findings = future.result()
                except BrokenExecutor:
                    numbers = f"{run.start} to {run.stop - 1}"
                    raise TdfsError(f"a process died decoding the samples {numbers}") from None
                self.untried += findings.untried
                yield from findings.bad
                progress(run.stop, len(catalog))

    def _runs(self, step: int) -> Iterator[range]:
        catalog = self._shards.catalog
        for row, (start, stop) in zip(catalog.shards(), pairwise(catalog.starts), strict=True):
            if row.name not in self._left_out:
                yield from (range(at, min(at + step, stop)) for at in range(start, stop, step))

    def _selection(self) -> frozenset[FieldName]:
        """The fields that can fail. Plain tensors and bytes cannot, and are not read."""
        names = set()
        for field, samples in self._shards.catalog.fields.items():
            try:
                if _parser(field) or field.kind == Kind.LOST:
                    names.add(field.name)
            except MissingExtraError as error:
                self.untried["/".join(field.name), str(error)] += samples
        return frozenset(names)


def _parser(field: Field) -> Parse | None:
    extension = extension_of(field)
    names = [name for name, known in EXTENSIONS_BY_DECODER.items() if extension in known]
    decoder = Decoder({extension: names[0]} if names else True, allow_pickle=False)
    return None if field.is_branch else decoder.for_field(field, field.name).parse


def _try_run(shards: OpenShards, selection: frozenset[FieldName], run: range) -> _Findings:
    """Runs in a process of the pool."""
    warnings.simplefilter("ignore")  # of what a value leaves out, which is no failure
    findings, numbers = _Findings([], Counter()), np.arange(run.start, run.stop)
    sizes = locate(shards.catalog, numbers, selection, with_keys=False).sizes()
    for part in np.split(numbers, np.flatnonzero(np.diff(sizes.cumsum() // _BYTES_PER_READ)) + 1):
        _try_samples(shards, selection, part, findings)
    shards.close()
    findings.bad.sort(key=lambda bad: bad.number)
    return findings


def _try_samples(
    shards: OpenShards, selection: frozenset[FieldName], numbers: Integers, findings: _Findings
) -> None:
    def report(position: int, kind: str, detail: str, field: str | None) -> None:
        number, shard, _, key = location_of(shards, numbers[position])
        findings.bad.append(BadField(shard, kind, detail, number, key, field))

    try:
        groups = fetch(shards, locate(shards.catalog, numbers, selection, with_keys=False)).groups
    except ShardError as error:
        if len(numbers) == 1:
            report(0, "unreadable", error.cause, error.field)
        for half in np.array_split(numbers, 2) if len(numbers) > 1 else ():
            _try_samples(shards, selection, half, findings)
        return
    for fields, positions, columns in groups:
        for field, column in zip(fields, columns, strict=True):
            name = "/".join(field.name)
            for row, failure in _failures(field, column):
                if isinstance(failure, PickleNeededError):
                    findings.untried[name, _PICKLES] += 1
                else:
                    report(positions[row], "undecodable", reason(failure), name)


def _failures(field: Field, column: Column) -> Iterator[tuple[int, Exception]]:
    if parse := _parser(field):
        for row, raw in enumerate(map(bytes, column)):
            try:
                parse(raw)
            except Exception as error:  # noqa: BLE001  (each parser has errors of its own)
                yield row, real_failure(error, raw)
