"""The documents that `packed` lays in rows: their tokens, and how many each has."""

import multiprocessing
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from indexer import Cache
from indexer.batch import Batch, Column
from indexer.cached import cached_property
from indexer.errors import DecodeError, QueryError
from indexer.schema import Integers, Kind
from indexer.units import core_count
from tdfs.batches.columns import SampleError, top_branches, under, values_of, with_fields
from tdfs.progress import progress_bar
from tdfs.views.base import Request, View
from tdfs.views.table import digest
from tdfs.views.tokenized import INPUT_IDS, Tokenized

LABELS = INPUT_IDS._replace(path=("labels",))

_ROWS_PER_PART = 4096  # which is the most work that a kill loses for each core
_PROBES = 8
_LONGEST_UNCACHED = 1 << 15  # a longer document would be tokenized again for each of its rows


class _Part(NamedTuple):
    """Documents of one shard that are counted together."""

    positions: range
    key: str


class Documents:
    """The samples of a view, known by their positions. A document is `[ids]` or `[ids, labels]`."""

    def __init__(self, view: View) -> None:
        self._view, self._table = view, view.table_for("packed")
        self._table.check_has_keys("packed")
        if view.is_batchwise:
            raise TypeError("packed comes before padded and map_batches, and needs no padding")
        if view.schema is not None and INPUT_IDS.name not in view.schema:
            raise QueryError("packed: there is no field 'input_ids'; call tokenized before it")

    def read(
        self, positions: Integers, lengths: Integers, skips: Integers, counts: Integers
    ) -> tuple[Integers, Integers | None]:
        """The ids of a piece of each, end to end, and their labels if they have their own."""
        if name := self._stored_name:
            numbers = self._table.numbers(positions)
            return self._table.snapshot.read_tokens(numbers, name, skips, counts), None
        short = np.unique(positions[lengths <= _LONGEST_UNCACHED])
        found = dict(zip(short.tolist(), self._whole(short), strict=True))
        pieces = []
        for position, length, skip, count in np.stack(
            [positions, lengths, skips, counts]
        ).T.tolist():
            document = found[position] if position in found else self._long(position, length)
            if document.shape[1] != length:
                cause = (
                    f"it has {document.shape[1]} tokens, but had {length} when they were counted. "
                    "If a function has changed, run `tdfs cache clear`; none may be random"
                )
                raise QueryError(f"{self._view.describe(position)}: packed: {cause}")
            pieces.append(document[:, skip : skip + count])
        ids, labels = (np.concatenate([piece[at] for piece in pieces]) for at in (0, -1))
        return ids, labels

    @cached_property
    def containers(self) -> list[Column]:
        """Which say whether samples are dicts or TensorDicts."""
        first = np.arange(0 if self._stored_name else min(1, len(self._view)))
        batch = Batch(0, []) if (found := self._attempt(first)) is None else found
        return [
            c._replace(positions=None) for c in top_branches(with_fields(batch)) if c.field.dtype
        ]

    # Counting

    @cached_property
    def key(self) -> str:
        """Equal for documents that have the same lengths."""
        return digest(*(part.key for shard in self._parts for part in shard))

    def lengths(self) -> Iterator[Integers]:
        """Of the documents in each shard in turn."""
        parts = [part for shard in self._parts for part in shard]
        missing = [part for part in parts if not Cache.for_results().path(part.key).exists()]
        if len(missing) > 1 and not self._stored_name:
            self._count_on_all_cores(missing)
        for shard in self._parts:
            yield np.concatenate([np.empty(0, np.int64), *map(self._counted, shard)])

    @cached_property
    def _parts(self) -> list[list[_Part]]:
        """Of each shard."""
        table, snapshot, shards = self._table, self._table.snapshot, []
        for shard, (first, end) in enumerate(pairwise(snapshot.starts.tolist())):
            cuts = table.positions(np.array([*range(first, end, _ROWS_PER_PART), end])).tolist()
            version, parts = snapshot.version_of(shard), []
            for positions in (range(*ends) for ends in pairwise(cuts) if ends[0] < ends[1]):
                rows = table.numbers(np.arange(positions.start, positions.stop)) - first
                parts.append(_Part(positions, digest(self._recipe, version, rows.tobytes())))
            shards.append(parts)
        return shards

    def _count_on_all_cores(self, parts: list[_Part]) -> None:
        """Into the cache. A part that fails is left for this process, which gives the error."""

        def count(part: _Part) -> int:
            with suppress(Exception):
                return len(self._counted(part))
            return 0

        may_fork = not multiprocessing.current_process().daemon
        workers = min(core_count(), len(parts)) * may_fork
        context, done = "fork" if workers else None, 0
        counts = DataLoader[int](
            parts,  # type: ignore[arg-type]
            batch_size=None,
            num_workers=workers,
            collate_fn=count,  # type: ignore[arg-type]
            multiprocessing_context=context,
            generator=torch.Generator(),  # so that the user's is left alone
        )
        total = sum(len(part.positions) for part in parts)
        with progress_bar("Counting the tokens of documents") as report:
            for counted in counts:
                if not counted:
                    return
                report(done := done + counted, total)

    def _counted(self, part: _Part) -> Integers:
        numbers = self._table.numbers(np.arange(part.positions.start, part.positions.stop))
        snapshot = self._table.snapshot
        if name := self._stored_name:
            return snapshot.token_counts(numbers, name)

        def count() -> bytes:
            pieces = map(self._table.positions, snapshot.in_pieces(numbers))
            lengths = [d.shape[1] for positions in pieces for d in self._whole_or_empty(positions)]
            return np.array(lengths, "<u4").tobytes()

        return np.frombuffer(Cache.for_results().get_or_make(part.key, count), "<u4").astype(
            np.int64
        )

    @cached_property
    def _recipe(self) -> str:
        """What a shard's lengths follow from. The first documents tell what code cannot."""
        if self._stored_name:
            return ""
        view, words = self._view, list(self._table.joined)
        words += [_described(function) for _, function in view.functions()]
        words.append(str(view.on_error is None))
        while view.parents:
            words += [view.settings] if isinstance(view, Tokenized) else []
            view = view.parent
        probes = self._whole_or_empty(np.arange(min(_PROBES, len(self._view))))
        return digest(*words, *(document.tobytes() for document in probes))

    # Whole documents

    @cached_property
    def _stored_name(self) -> tuple[str, ...]:
        """If the ids are just those of token files, which can be read in part."""
        view, schema = self._view, self._view.schema
        if schema is None or LABELS.name in schema or view.functions() or self._table.joined:
            return ()
        name, stored = schema[INPUT_IDS.name].stored_as, self._table.snapshot.schema.fields
        counts = [
            n for field, n in stored.items() if (field.name, field.kind) == (name, Kind.TOKENS)
        ]
        return name if counts and sum(counts) == self._table.total else ()

    def _whole_or_empty(self, positions: Integers) -> list[Integers]:
        """Under `on_error`, one that will not decode has no tokens."""
        try:
            return self._whole(positions)
        except DecodeError as error:
            if self._view.on_error is None:
                error.add_note("to leave out such documents, call on_error before packed")
                raise
        batches = (self._attempt(positions[at : at + 1]) for at in range(len(positions)))
        pairs = zip(batches, positions[:, None], strict=True)
        return [self._of(b, own)[0] if b else np.empty((1, 0), np.int64) for b, own in pairs]

    def _attempt(self, positions: Integers) -> Batch | None:
        view = self._view
        if view.on_error is None or len(positions) != 1:
            return view.take(Request(positions))
        batch: Batch | None = view.on_error.attempt(view, positions.item(), None)
        return batch

    def _long(self, position: int, length: int) -> Integers:
        def make() -> bytes:
            return self._whole(np.array([position]))[0][[0, -1]].tobytes()

        kept = Cache().mapped(f"document {self.key} {position} {length}", make)
        return np.frombuffer(kept, np.int64).reshape(2, -1)

    def _whole(self, positions: Integers) -> list[Integers]:
        if not len(positions):
            return []
        fields = None if self._view.schema is None else frozenset([INPUT_IDS.name, LABELS.name])
        batch = self._view.take(Request(positions, None, fields))
        if self._view.on_error is not None:
            self._view.on_error.samples_read += len(positions)
        return self._of(batch, positions)

    def _of(self, batch: Batch, positions: Integers) -> list[Integers]:
        try:
            batch = with_fields(batch)
            names = [INPUT_IDS.name, *[LABELS.name] * bool(under(batch, LABELS.name))]
            columns = zip(*(values_of(batch, name) for name in names), strict=True)
            return [_as_document(lists, at) for at, lists in enumerate(columns)]
        except SampleError as error:
            place = self._view.describe(positions.item(error.position))
            raise QueryError(f"{place}: packed: {error}") from None


def _as_document(lists: tuple[Any, ...], position: int) -> Integers:
    arrays = [np.asarray(values) for values in lists]
    if any(a.ndim != 1 or (a.size and a.dtype.kind not in "iu") for a in arrays):
        raise SampleError("input_ids and labels must each be one list of integers", None, position)
    if len(arrays[0]) != len(arrays[-1]):
        cause = f"it has {len(arrays[0])} input_ids, but {len(arrays[-1])} labels"
        raise SampleError(cause, None, position)
    return np.array(arrays, np.int64)


def _described(value: Any, depth: int = 6) -> str:
    """A function's code, with the functions and the plain values that it refers to."""
    parts: list[Any] = []
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, tuple):
        parts = list(value)
    elif isinstance(value, CodeType):
        parts = [value.co_code, *value.co_names, *value.co_consts]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.items()]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        parts += map(value.__globals__.get, value.__code__.co_names)
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
    return digest(type(value).__name__, *(_described(part, depth - 1) for part in parts if depth))
