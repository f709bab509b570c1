"""`IndexView`: the view that every chain starts from, which reads samples and decodes them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from indexer import Index, Snapshot, Subset, open_snapshot
from indexer.batch import Batch, Column
from indexer.cached import cached_property
from indexer.schema import KEY_FIELD, Field, FieldName, Fields, Integers, Kind, Selection
from tdfs.arguments import NamedFunction
from tdfs.batches.columns import Name
from tdfs.batches.samples import DICT, ROW, container, raw_sample_maker
from tdfs.decoding.decode import Decode, Decoding
from tdfs.decoding.seeds import Seeds, next_seeds
from tdfs.views.base import FieldInfo, Origin, Request, View, ViewSchema
from tdfs.views.labels import LABEL_FIELD, labels_by, stored_classes
from tdfs.views.table import Table

_LABEL = Field((LABEL_FIELD,), Kind.NUMBERS, "int64")
_NEVER_NUMERIC = ("unchanged", "text")


class IndexView(View):
    """All the samples of an index. The arguments are those of `IndexedShardDataset`.

    `split` only says which samples must have a label.
    """

    table: Table

    def __init__(
        self,
        index: Index,
        *,
        fields: Fields | None = None,
        decode: Decode = True,
        nested: bool = False,
        as_dict: bool = False,
        allow_pickle: bool = False,
        labels: str | None = None,
        split: str | None = None,
    ) -> None:
        if fields is not None:
            listed = [fields] if isinstance(fields, str) else fields
            stored = [name for name in listed if not labels or name != LABEL_FIELD]
            fields = tuple(stored) if isinstance(fields, tuple) else stored
        self._options: dict[str, Any] = {
            "fields": fields,
            "decode": dict(decode) if isinstance(decode, dict) else decode,
            "nested": nested,
            "allow_pickle": allow_pickle,
        }
        self._as_dict, self._labelled_by, self._split = as_dict, labels, split
        self._labels = (
            labels_by(open_snapshot(index), labels, split) if labels is not None else None
        )
        self.table = Table(index, nested, {LABEL_FIELD: self._labels} if self._labels else {})

    def __getstate__(self) -> dict[str, Any]:
        """Without what can be worked out again."""
        is_cached = {
            n for n, value in vars(IndexView).items() if isinstance(value, cached_property)
        }
        return {name: value for name, value in vars(self).items() if name not in is_cached}

    def __repr__(self) -> str:
        return f"IndexedShardDataset({str(self.table.index.path)!r}, samples={len(self)})"

    def __len__(self) -> int:
        return self._length

    @cached_property
    def decoding(self) -> Decoding:
        decoding = Decoding(self._snapshot, **self._options)
        self._snapshot.schema.check_classes(decoding.selection)
        return decoding

    @cached_property
    def schema(self) -> ViewSchema:
        decoding = self.decoding
        known = {name: FieldInfo() for name in decoding.rates}
        for field, name in decoding.fields.items():
            if not field.is_branch and name != (KEY_FIELD,):
                gives, other = decoding.gives(field), known.get(name, FieldInfo((), False, False))
                is_numeric = other.may_be_numeric or gives not in _NEVER_NUMERIC
                known[name] = FieldInfo(field.name, other.is_image or gives == "image", is_numeric)
        return known | {_LABEL.name: FieldInfo()} if self._labels else known

    def take(self, request: Request) -> Batch:
        numbers = request.numbers
        stored = self._read(numbers, self._selection(request.fields))
        seeds = self._seeds(request)
        is_lazy = request.one_by_one and len(numbers) > 1
        batch = self.decoding.apply(stored, numbers, seeds, is_lazy=is_lazy)
        return self._completed(batch, numbers)

    def take_one(self, number: int, seeds: Seeds | None) -> Any:
        read = self._read_raw
        sample = read and read(number)
        if sample is None:
            return super().take_one(number, seeds)
        if seeds is not None:
            seeds.taken += 1  # or the next sample would get this one's crop
        return sample

    def take_steps(self, request: Request, places: Integers) -> Batch | None:
        if self.decoding.functions() and self._has_tensordicts:  # they expect a whole row's bytes
            return None
        numbers = request.numbers
        stored = self._snapshot.read_steps(numbers, places, self._selection(request.fields))
        if stored is None:
            return None
        seeds, columns = self._seeds(request), []
        for column in stored.columns:
            field = column.field
            is_list = (
                field.shape and not field.is_flat and field.kind not in (Kind.TENSOR, Kind.NODE)
            )
            # A list with a value for each step of a row is decoded as one value, and then indexed.
            whole = column._replace(field=field._replace(shape=())) if is_list else column
            for part in self.decoding.apply(Batch(len(stored), [whole]), numbers, seeds).columns:
                own = places[stored.positions(part)] if is_list else None
                columns.append(part if own is None else _at_places(part, field.shape, own))
        return self._completed(Batch(len(stored), columns), numbers)

    def refreshed(self, latest: Callable[[Index], Index]) -> "IndexView":
        index = latest(self.table.index)
        return IndexView(
            index,
            as_dict=self._as_dict,
            labels=self._labelled_by,
            split=self._split,
            **self._options,
        )

    def origins(self, number: int) -> list[Origin]:
        return [Origin(self._snapshot, number, self.decoding.selection)]

    def having(self, names: Sequence[Name]) -> Subset | None:
        if KEY_FIELD in names or (self._labels and LABEL_FIELD in names):
            return None
        known = list(filter(self.table.is_stored, names)) or names  # which then raises
        return self._snapshot.having([frozenset().union(*map(self.table.stored_names, known))])

    def functions(self) -> list[NamedFunction]:
        return self.decoding.functions()

    @property
    def classes(self) -> list[Any] | None:
        if self._labels:
            return list(self._labels.classes)
        return stored_classes(self._snapshot, self.decoding.selection)

    @cached_property
    def _snapshot(self) -> Snapshot:
        return self.table.snapshot

    @cached_property
    def _length(self) -> int:
        return len(self._snapshot)

    @cached_property
    def _containers(self) -> list[Column]:
        """What the last step needs to know of the samples as wholes."""
        if self._as_dict:
            return [container((), DICT)]
        fields = self._snapshot.schema.fields
        is_table = fields and all(field.slashes_nest for field in fields)
        return [container((), ROW)] if is_table else []

    @cached_property
    def _read_raw(self) -> Callable[[int], Any] | None:
        """If samples are only their stored bytes, with nothing decoded, nested or added."""
        decoding = self.decoding
        if self._labels or not all(map(decoding.is_raw, decoding.fields)):
            return None
        names, make_sample = raw_sample_maker(self._containers)
        fetch = self._snapshot.single_reader(decoding.selection, names).fetch
        return lambda number: (stored := fetch(number)) and make_sample(stored[1], stored[2])

    @cached_property
    def _has_tensordicts(self) -> bool:
        return not all(field.is_flat for field in self._snapshot.schema.fields)

    def _read(self, numbers: Integers, selection: Selection) -> Batch:
        unread, snapshot = self.decoding.read_in_part, self._snapshot
        if not unread:
            return snapshot.read(numbers, selection)
        if selection is None:
            selection = frozenset(field.name for field in snapshot.schema.fields)
        videos = snapshot.read_lazily(numbers, selection & unread).columns
        return Batch(len(numbers), videos + snapshot.read(numbers, selection - unread).columns)

    def _selection(self, wanted: frozenset[FieldName] | None) -> Selection:
        return self.decoding.selection if wanted is None else self._stored_names(wanted)

    @cached_property
    def _stored_names(self) -> Callable[[frozenset[FieldName]], Selection]:
        return lru_cache(64)(self.decoding.stored_names)

    def _seeds(self, request: Request) -> list[str] | None:
        """All of a sample's fields share one, and so a mask its image's crop."""
        if self.decoding.is_random:
            return next_seeds(request.seeds, len(request.numbers))
        if request.seeds is not None:
            request.seeds.taken += len(request.numbers)
        return None

    def _completed(self, batch: Batch, numbers: Integers) -> Batch:
        if self._labels:
            batch.columns.append(Column(_LABEL, torch.from_numpy(self._labels.of(batch, numbers))))
        batch.columns += self._containers
        return batch


def _at_places(column: Column, shape: tuple[int, ...], places: Integers) -> Column:
    values = column.values
    for indices in np.unravel_index(places, shape):
        values = [row[at] for row, at in zip(values, indices.tolist(), strict=True)]
    return column._replace(values=values)
