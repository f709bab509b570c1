"""`ShardWriter`: samples in, indexed shards out."""

import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from indexer import Index
from indexer.errors import TdfsWarning
from indexer.units import parse_size
from tdfs.writing.base import RefusedSampleError, Sample, WriteError, refusing
from tdfs.writing.flatten import flatten, is_torch, key_of
from tdfs.writing.folder import Pattern
from tdfs.writing.series import ShardLimits, ShardSeries, holds_only, index_alone, index_folder


class ShardWriter:
    """Writes samples to numbered shards, and indexes them when it is closed. One thread at a time.

    Args:
        pattern: As in `out/train-%05d.tar`. The suffix is `.tar`, `.tar.zst`, `.tdz`, `.mds`
            or `.mds.zst`.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard's file, as a number or as in "500MB".
            With neither limit, shards are of 1 GB.
        overwrite: Replace all the shards that have the pattern's names, on closing.
        append: Keep those shards, and go on from the highest number. While others append too,
            a full shard ends only where an episode does.
        allow_pickle: Let a `.tdz` or `.mds` pickle the values that it has no other form for.
    """

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_samples: int | None = None,
        max_bytes: int | str | None = None,
        overwrite: bool = False,
        append: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        names = Pattern(pattern)
        size = parse_size(max_bytes) if isinstance(max_bytes, str) else max_bytes
        self._series = ShardSeries(
            names,
            ShardLimits.of(names, max_samples, size),
            warn=lambda message: _warn(f"{names.text}: {message}"),
            overwrite=overwrite,
            append=append,
            allow_pickle=allow_pickle,
        )
        self._is_closed = False
        self._index: Index | None = None
        self._index_has_others = False
        weakref.finalize(self, _stop_if_open, self._series, os.getpid())

    def __repr__(self) -> str:
        return f"ShardWriter({self._series.pattern.text!r}, samples={self._series.samples})"

    @property
    def paths(self) -> list[Path]:
        """The shards of this writer that have appeared so far."""
        return self._series.paths

    @property
    def index(self) -> Index:
        """The samples that this writer wrote, whatever else its folder holds."""
        if self._index is None:
            cause = "samples have been written and the writer has closed without an error"
            raise WriteError(f"{self._series.pattern.text}: there is no index until {cause}")
        if self._index_has_others:
            self._index, self._index_has_others = index_alone(self._series), False
        return self._index

    def write(self, sample: Any) -> None:
        """Add a dict or a TensorDict. If it is refused, the writer is as it was before."""
        self._require_open()
        if not isinstance(sample, Mapping) and not hasattr(sample, "batch_size"):
            raise TypeError(f"a sample is a dict or a TensorDict, not {type(sample).__name__}")
        with self._as_sample(sample) as prepared:
            self._series.add(prepared, sample)

    def extend(self, batch: Any) -> None:
        """Write `batch[0]`, `batch[1]` and so on. If any row is refused, none is written."""
        self._require_open()
        if not is_torch(batch) or not hasattr(batch, "batch_size"):
            raise TypeError(f"a batch is a TensorDict or a tensorclass, not {type(batch).__name__}")
        if not batch.batch_size:
            raise ValueError("its batch size is [], so it has no rows; set one, or use write")
        if not len(batch):
            return

        def encoded(row: int) -> Any:
            with self._as_sample(batch[row], row) as prepared:
                return self._series.encode(prepared)

        first = encoded(0)
        dense = self._series.encode_batch(batch, first)
        rows = dense or [first, *map(encoded, range(1, len(batch)))]
        try:
            self._series.extend(rows, batch)
        except RefusedSampleError as error:
            with self._as_sample(batch[error.row], error.row):
                raise

    def close(self) -> None:
        """Finish the last shard, and bring the folder's index up to date."""
        if not self._is_closed:
            self._series.finish()
            self._is_closed = True
            if self.paths:
                self._index = index_folder(self._series)
                self._index_has_others = not holds_only(self._index, self._series)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        elif not self._is_closed:
            self._series.stop()

    def _require_open(self) -> None:
        if self._is_closed:
            raise WriteError(f"{self._series.pattern.text}: the writer is closed")

    @contextmanager
    def _as_sample(self, value: Any, row: int | None = None) -> Iterator[Sample]:
        """A refusal inside the block is given the sample's name, and its row in a batch."""
        number, key = self._series.samples + (row or 0), None
        try:
            with refusing(()):
                key = key_of(value)
            yield Sample(flatten(value, (), self._series.as_file), key, number)
        except RefusedSampleError as error:
            where = f"{self._series.pattern.text}: sample {number if key is None else key!r}"
            where += "" if row is None else f" (row {row} of the batch)"
            raise error.about(where, shard=None, key=key) from error.__cause__


def _warn(message: str) -> None:
    warnings.warn(message, TdfsWarning, stacklevel=2)


def _stop_if_open(series: ShardSeries, owner: int) -> None:
    if os.getpid() != owner:
        return
    was_waiting = series.unpublished_samples
    series.stop()
    if was_waiting:
        kept = "its samples were kept" if series.paths else "the older shards were kept"
        _warn(f"{series.pattern.text}: the writer was never closed; {kept}")
