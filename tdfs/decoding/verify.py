"""`tdfs verify --decode`: decoding every sample once, to find those that would fail in training."""

import warnings
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import BrokenExecutor, Future
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from indexer import ProcessPool, Snapshot
from indexer.decoders.base import PickleNeededError
from indexer.decoders.registry import decoder_for, named_decoders
from indexer.errors import DecodeError, ShardError, TdfsError, reason
from indexer.extras import MissingExtraError
from indexer.schema import Field, FieldName, Integers, Kind
from indexer.units import core_count
from tdfs.decoding.decode import Choice, Decode, Decoding

_MOST_IN_A_TASK, _FEWEST_IN_A_TASK = 2048, 32
_TASKS_FOR_A_CORE = 8
_PICKLES = "it holds pickles, which can run any code"
_UNREAD_MEDIA = {
    *("avi", "mpg", "mpeg", "ogv", "flv", "wmv", "3gp"),
    *("m4a", "aac", "wma", "video"),
}


class BadField(NamedTuple):
    """A field of one sample that gives no value."""

    shard: str
    kind: str  # undecodable, or unreadable if its bytes cannot be had
    detail: str
    number: int
    key: str
    field: str | None


class DecodeCheck:
    """Decodes as a dataset does by default, and also with the decoders that must be asked for.

    Attributes:
        untried: How many samples have a field that was not decoded, by its name and the cause.
    """

    def __init__(self, snapshot: Snapshot, left_out: Collection[str] = ()) -> None:
        """`left_out` has the names of shards."""
        self._snapshot, self._left_out = snapshot, left_out
        self.untried: Counter[tuple[str, str]] = Counter()

    def run(self, progress: Callable[[int, int], None]) -> Iterator[BadField]:
        """In the order of the samples."""
        snapshot, decode = self._snapshot, self._decoders_by_extension()
        decoding = Decoding(snapshot, decode=decode)
        # Plain tensors and bytes cannot fail, and are not read.
        tried = (field for field in decoding.fields if decoding.gives(field) != "unchanged")
        selection = frozenset(f.name for f in tried if f.kind != Kind.TENSOR and not f.is_branch)
        for field, samples in snapshot.schema.fields.items():
            kind = field.dtype if field.kind == Kind.MEDIA else field.extension
            if kind in _UNREAD_MEDIA and field.name not in selection:
                self.untried["/".join(field.name), f"tdfs has no decoder for {kind}"] += samples
        cores = core_count()
        step = min(len(snapshot) // (_TASKS_FOR_A_CORE * cores), _MOST_IN_A_TASK)
        runs = self._runs(max(step, _FEWEST_IN_A_TASK))
        pending: deque[tuple[range, Future[_Result]]] = deque()
        # Processes even on one core, so that a decoder that crashes is reported.
        with ProcessPool(max(1, min(cores, len(snapshot) // _FEWEST_IN_A_TASK))) as pool:
            while selection:
                for run in islice(runs, 2 * cores - len(pending)):
                    pending.append((run, pool.submit(_check_run, snapshot, decode, selection, run)))
                if not pending:
                    break
                run, future = pending.popleft()
                try:
                    result = future.result()
                except BrokenExecutor:
                    numbers = f"{run.start} to {run.stop - 1}"
                    raise TdfsError(f"a process died decoding the samples {numbers}") from None
                self.untried += result.untried
                yield from result.bad
                progress(run.stop, len(snapshot))

    def _runs(self, step: int) -> Iterator[range]:
        shards, starts = self._snapshot.shards(), self._snapshot.starts
        for shard, (start, stop) in zip(shards, pairwise(starts), strict=True):
            if shard.name not in self._left_out:
                yield from (range(at, min(at + step, stop)) for at in range(start, stop, step))

    def _decoders_by_extension(self) -> Decode:
        """Those that must be asked for, where some field needs them and they are installed."""
        decode: dict[str | tuple[str, ...], Choice] = {}
        optional = [decoder for decoder in named_decoders().values() if not decoder.is_default]
        for field, samples in self._snapshot.schema.fields.items():
            # A plug-in's other way to read a type of file does not replace the default one.
            if field.is_branch or decoder_for(field).gives != "unchanged":
                continue
            possible = decoder_for(field).extensions if field.kind == Kind.MEDIA else ()
            for decoder in optional:
                if extensions := {field.extension, *possible}.intersection(decoder.extensions):
                    try:
                        decoder.check_installed()
                        decode |= {f".{extension}": decoder.check for extension in extensions}
                    except MissingExtraError as error:
                        self.untried["/".join(field.name), str(error)] += samples
                    break
        return decode


class _Result(NamedTuple):
    bad: list[BadField]
    untried: Counter[tuple[str, str]]


def _check_run(
    snapshot: Snapshot, decode: Decode, selection: frozenset[FieldName], run: range
) -> _Result:
    """Runs in a process of the pool."""
    warnings.simplefilter("ignore")  # of what a value leaves out, which is no failure
    decoding, result = Decoding(snapshot, decode=decode), _Result([], Counter())

    def report(number: int, kind: str, detail: str, field: str | None) -> None:
        _, shard, _, key = snapshot.locate(number)
        result.bad.append(BadField(shard, kind, detail, number, key, field))

    def on_failure(number: int, field: Field, error: Exception) -> None:
        name = "/".join(field.name)
        if isinstance(error, PickleNeededError):
            result.untried[name, _PICKLES] += 1
        elif isinstance(error, ShardError):
            report(number, "unreadable", error.cause, name)
        else:
            report(number, "undecodable", reason(error), name)

    def check(numbers: Integers) -> None:
        """A read that fails is halved until it names one sample."""
        try:
            batch = snapshot.read(numbers, selection, keys=False)
        except (DecodeError, ShardError) as error:
            if len(numbers) == 1:
                kind = "unreadable" if isinstance(error, ShardError) else "undecodable"
                report(numbers.item(), kind, error.cause, error.field)
            for half in np.array_split(numbers, 2) if len(numbers) > 1 else ():
                check(half)
        else:
            decoding.apply(batch, numbers, on_failure=on_failure)

    for numbers in snapshot.in_pieces(np.arange(run.start, run.stop), selection):
        check(numbers)
    result.bad.sort(key=lambda bad: bad.number)
    return result
