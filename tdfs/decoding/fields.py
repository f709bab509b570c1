"""`Decoding`: what a dataset's `fields=`, `decode=` and `nested=` make of a stored batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import PIL.Image  # noqa: F401  (so that forked workers do not each import it)
from tensordict import unravel_key

from indexer import Snapshot
from indexer.batch import Batch, Column
from indexer.decoders.base import PickleNeededError
from indexer.decoders.registry import decoder_for
from indexer.decoders.signatures import real_failure
from indexer.decoders.stored_value import StoredValue
from indexer.errors import DecodeError, QueryError, ShardError, TdfsError, reason
from indexer.schema import KEY_FIELD, PER_STEP, Field, FieldName, Fields, Integers, Kind, dicts_with
from tdfs.decoding.image_decoder import ImageBatch
from tdfs.decoding.nesting import check_distinct, nested_names
from tdfs.decoding.plans import (
    Choice,
    Plan,
    by_rate,
    check_choice,
    is_decoder,
    needs_seeds,
    only_a_path,
    plan_for,
    split_audio,
    with_steps_stacked,
)
from tdfs.decoding.tensors import TorchOptions, from_column

Decode: TypeAlias = bool | Literal["pil"] | Mapping[str | tuple[str, ...], Choice]
OnFailure: TypeAlias = Callable[[int, Field, Exception], None]  # is given the sample's number

_KEY_MEMBER = Field((KEY_FIELD,), Kind.FILE)
_RATE = "_rate"
_RUN_BYTES = 4 << 20  # as stored


class _Route(NamedTuple):
    """What becomes of one stored field."""

    shown: Field
    plan: Plan
    depends_on_content: bool  # whether `decode=` may name the extensions of its values
    files: list[Field]  # inside its lists and dicts, which have routes of their own


def check_decode(decode: Decode) -> None:
    """Raises for what no index could be decoded with, which is better before one is built."""
    if not isinstance(decode, bool | Mapping) and decode != "pil":
        raise ValueError(f"decode must be True, False, 'pil' or a mapping, not {decode!r}")
    for name, choice in decode.items() if isinstance(decode, Mapping) else ():
        check_choice(name, choice)


def _quietly(fetch: Callable[[Any], Any], value: Any) -> None:
    with suppress(ValueError):  # decoding will say what is wrong with it
        fetch(value)


class LazyValues:
    """A column that is decoded a run at a time, as its values are taken.

    Photos that a function makes small are then never all in memory at full size. Decoding each on
    its own would do that too, but is a twentieth slower.
    """

    def __init__(self, runs: Integers, decode: Callable[[slice], Any]) -> None:
        """`runs` has the ascending number of each value's run."""
        self._runs, self._decode = runs, decode
        self._start, self._decoded = 0, ()

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, position: int) -> Any:
        if not 0 <= position - self._start < len(self._decoded):
            run, self._decoded = self._runs[position], ()
            self._start, stop = self._runs.searchsorted([run, run + 1]).tolist()
            self._decoded = self._decode(slice(self._start, stop))
        return self._decoded[position - self._start]


class Decoding:
    """Raises if a field or a decoder is unknown, or if two fields would have the same key.

    Attributes:
        selection: The stored names of the fields to read; None for all.
        renamed: The keys that are not the stored names, by those.
        rates: The fields that decoded audio adds.
        is_random: Whether `apply` needs a seed for each sample.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        *,
        fields: Fields | None = None,
        decode: Decode = True,
        nested: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        check_decode(decode)
        self._choices = dict(decode) if isinstance(decode, Mapping) else {}
        if fields is not None and not isinstance(fields, str):
            keys = [unravel_key(key) or key if isinstance(key, tuple) else key for key in fields]
            fields = tuple(keys) if isinstance(fields, tuple) else keys
        self._snapshot = snapshot
        self._keeps_bytes = decode is False
        self._options = TorchOptions(allow_pickle, "pil" if decode == "pil" else "rgb")
        self._routes: dict[tuple[Field, str] | Field, _Route] = {}

        renamed = nested_names(snapshot.schema.fields) if nested else {}
        self.selection = snapshot.schema.select(fields, renamed)
        self.renamed = {name: key for name, key in renamed.items() if self._selects(name)}
        check_distinct(self.renamed)
        self._paths = self._join_files()
        self.is_random = any(map(needs_seeds, self._choices.values()))
        self.rates = self._rate_names()

    @cached_property
    def fields(self) -> dict[Field, FieldName]:
        """The stored fields that are read, each with the name that samples have it under."""
        known = (field for field in self._snapshot.schema.fields if field.name)
        return {field: self._shown(field).name for field in known if self._selects(field.name)}

    @cached_property
    def read_in_part(self) -> frozenset[FieldName]:
        """The stored names of the fields whose decoders read only what they need."""
        names = {field.name for field in self.fields if self._route(field).plan.reads}
        return frozenset(names - {f.name for f in self.fields if not self._route(f).plan.reads})

    def stored_names(self, names: frozenset[FieldName]) -> frozenset[FieldName]:
        """The selection that gives the fields that samples have under these names."""
        rated = {(*name[:-1], name[-1].removesuffix(_RATE)) for name in names & self.rates}
        return frozenset(
            f.name for f, name in self.fields.items() if name in names or name in rated
        )

    def functions(self) -> list[tuple[str, Any]]:
        """The user's own, each with where it was given."""
        return [(f"decode[{name!r}]", f) for name, f in self._choices.items() if callable(f)]

    def unused_names(self) -> list[str]:
        """The keys of `decode=`, if not one is for any field of the index."""
        fields = self._snapshot.schema.fields if self._choices else ()
        is_used = any(self._choose(f)[0] is not None for own in fields for f in (own, *own.inner))
        return [] if is_used else list(map(repr, self._choices))

    def gives(self, field: Field) -> str:
        """What a stored field's values become, in the words of `Decoder.gives`."""
        return self._route(field).plan.gives

    def is_raw(self, field: Field) -> bool:
        """Whether a stored field stays bytes, under its own name, which is not nested."""
        shown, plan, depends_on_content, _ = self._route(field)
        is_as_named = shown is field and len(field.path) == 1 and field != _KEY_MEMBER
        return is_as_named and plan.gives == "unchanged" and not depends_on_content

    def apply(
        self,
        batch: Batch,
        numbers: Integers,
        seeds: Sequence[str] | None = None,
        on_failure: OnFailure | None = None,
        *,
        is_lazy: bool = False,
    ) -> Batch:
        """Decodes what `Snapshot.read` gave for `numbers`. Each column is a tensor or a list.

        With `on_failure`, each value that fails goes there, and its column is left out.
        With `is_lazy`, a large column is `LazyValues`.
        """
        columns: list[Column] = []
        for column in batch.columns:
            field = column.field
            if field == _KEY_MEMBER:
                place = self._snapshot.error_place(numbers[batch.positions(column)[0]], field)
                cause = "this member would hide its sample's key; leave it out with fields="
                raise QueryError(cause, **place)
            if self._paths and field.name in self._paths:
                self._check_paths(batch, column, numbers, on_failure)
                continue
            route = self._routes.get(field) or self._route(field)
            if route.files:
                self._decode_inside(route.files, batch, column, numbers, seeds, on_failure)
            parts = self._by_content(batch, column) if route.depends_on_content else None
            for own_route, part in parts or [(route, column)]:
                lazy = self._lazily(own_route, part, numbers, seeds) if is_lazy else None
                columns += lazy or self._decode(own_route, part, numbers, seeds, on_failure)
        return Batch(batch.length, columns)

    def _decode_inside(
        self,
        files: list[Field],
        batch: Batch,
        column: Column,
        numbers: Integers,
        seeds: Sequence[str] | None,
        on_failure: OnFailure | None,
    ) -> None:
        """In place. The files at each key are decoded as a column, with their samples' seeds."""
        rows = list(zip(batch.positions(column).tolist(), column.values, strict=True))
        for file in files:
            keys = file.path[len(column.field.path) :]
            found = [(at, holder) for at, value in rows for holder in dicts_with(keys, value)]
            if found:
                owners = [at for at, _ in found]
                stored = Batch(len(found), [Column(file, [one[keys[-1]] for _, one in found])])
                own_seeds = seeds and [seeds[at] for at in owners]
                decoded = self.apply(stored, numbers[owners], own_seeds, on_failure)
                for (_, holder), values in zip(found, decoded.samples(), strict=True):
                    holder.update((field.path[-1], value) for field, value in values)

    def _join_files(self) -> frozenset[FieldName]:
        """A struct of `bytes` and `path` that `decode=` names is one file. Gives the paths."""
        fields = self._snapshot.schema.fields if self._choices else ()
        paths = set()
        for struct in {f.name[:-1] for f in fields if f.kind == Kind.BYTES and f.name[1:]}:
            parts = {f.name for f in fields if f.name[: len(struct)] == struct}
            content, path = (*struct, "bytes"), (*struct, "path")
            is_named = struct in self._choices or "/".join(struct) in self._choices
            if is_named and parts - {path} == {content} and self._selects(content):
                self.renamed |= dict.fromkeys(parts, struct)
                paths.add(path)
        return frozenset(paths)

    def _check_paths(
        self, batch: Batch, paths: Column, numbers: Integers, on_failure: OnFailure | None
    ) -> None:
        content = (*paths.field.name[:-1], "bytes")
        own = (batch.positions(c).tolist() for c in batch.columns if c.field.name == content)
        stored = set[int]().union(*own)
        for at, path in zip(batch.positions(paths).tolist(), paths.values, strict=True):
            if at not in stored:
                failure = only_a_path(path.decode(errors="replace"))
                if on_failure is None:
                    raise self._error(int(numbers[at]), paths.field, failure)
                on_failure(int(numbers[at]), paths.field, failure)

    def _lazily(
        self, route: _Route, column: Column, numbers: Integers, seeds: Sequence[str] | None
    ) -> list[Column] | None:
        field, values, positions = column
        if route.plan.decode is None or route.plan.gives == "audio" or type(values) is not list:
            return None
        runs = np.cumsum([len(value) if type(value) is bytes else 0 for value in values])
        runs //= _RUN_BYTES
        if runs[0] == runs[-1]:
            return None
        own = np.arange(len(values)) if positions is None else positions

        def decode(run: slice) -> Any:
            part = Column(field, values[run], own[run])
            return self._decode(route, part, numbers, seeds, None)[0].values

        return [Column(route.shown, LazyValues(runs, decode), positions)]

    def _decode(
        self,
        route: _Route,
        column: Column,
        numbers: Integers,
        seeds: Sequence[str] | None,
        on_failure: OnFailure | None,
    ) -> list[Column]:
        (field, values, positions), (shown, plan, *_) = column, route
        decode, finish = plan.decode, plan.finish
        if decode is None:
            return [Column(shown, values, positions)]
        if plan.decode_all and (whole := plan.decode_all(values, field)) is not None:
            is_array = type(whole) is np.ndarray
            return [
                Column(shown, from_column(whole, field.dtype) if is_array else whole, positions)
            ]
        if positions is not None:
            numbers = numbers[positions]
            seeds = seeds and [seeds[at] for at in positions.tolist()]
        values = self._as_wanted_by(plan, values, numbers, seeds)
        if plan.image_decoder:
            images = ImageBatch(plan.image_decoder, decode, len(values), seeds)
            decode, finish = images.add, images.finish

        results = []
        for at, value in enumerate(values):
            try:
                results.append(decode(value))
            except Exception as error:
                failure = real_failure(error, value)
                if on_failure is None:
                    raise self._error(int(numbers[at]), field, failure) from error
                on_failure(int(numbers[at]), field, failure)
        if len(results) < len(values):
            return []
        if plan.gives == "audio":
            frames, rates = split_audio(results)
            rate = Field((*shown.path[:-1], f"{shown.path[-1]}{_RATE}"), Kind.NUMBERS, "int64")
            return [
                *by_rate(Column(shown, frames, positions), rates),
                Column(rate, rates, positions),
            ]
        decoded = finish(results)
        if field.dim_names == PER_STEP:
            shown = shown._replace(dim_names=())
            decoded = with_steps_stacked(decoded) if plan.gives == "image" else decoded
        return [Column(shown, decoded, positions)]

    def _as_wanted_by(
        self, plan: Plan, values: Any, numbers: Integers, seeds: Sequence[str] | None
    ) -> Any:
        if plan.needs_row:
            values = list(zip(values, self._snapshot.place(numbers)[1].tolist(), strict=True))
        if plan.reads:
            values = list(zip_longest(values, seeds or ()))
        if plan.fetch and self._snapshot.is_remote:
            self._snapshot.each(partial(_quietly, plan.fetch), values)
        return values

    def _error(self, number: int, field: Field, error: Exception) -> TdfsError:
        if isinstance(error, TdfsError) and error.shard and not isinstance(error, DecodeError):
            return error  # from a decoder that reads, and no fault of the sample's
        place = self._snapshot.error_place(number, field)
        if isinstance(error, ShardError | DecodeError) and not error.shard:
            kind = ShardError if isinstance(error, ShardError) else DecodeError
            return kind(error.cause, remedy=error.remedy, **place)
        if isinstance(error, PickleNeededError):
            return DecodeError(
                f"{error}. Pass allow_pickle=True if you trust the shard, or leave the field out "
                "with fields=",
                **place,
            )
        name = field.name[0] if len(field.name) == 1 else field.name
        has_bytes = not (field.is_flat and decoder_for(field).is_required)
        advice = f". To get its bytes, pass decode={{{name!r}: bytes}}" if has_bytes else ""
        return DecodeError(f"cannot decode: {reason(error)}{advice}", **place)

    def _by_content(self, batch: Batch, column: Column) -> Iterator[tuple[_Route, Column]]:
        """A column of files with no names, in a part for each decoder that their bytes choose."""
        field, values, _ = column
        parts: dict[int, tuple[_Route, list[int]]] = {}
        for at, value in enumerate(values):
            extension = StoredValue(field, value).extension() or ""
            if isinstance(value, str):  # the path of a file that lies elsewhere
                extension = value.rpartition(".")[2].lower()
            route = self._route(field, extension)
            parts.setdefault(id(route.plan.choice), (route, []))[1].append(at)
        for route, places in parts.values():
            part = Column(field, [values[at] for at in places], batch.positions(column)[places])
            yield route, column if len(parts) == 1 else part

    def _route(self, field: Field, extension: str | None = None) -> _Route:
        key = field if extension is None else (field, extension)
        if key not in self._routes:
            choice, is_by_name = self._choose(field, extension)
            files = [inner for inner in field.inner if inner.kind == Kind.MEDIA]
            if files and is_decoder(choice):  # which is for those files
                choice = None
            elif choice is not None:  # a function gets them as they are stored
                files = []
            plan = plan_for(field, choice, is_by_name, self._options, self._keeps_bytes)
            is_open = field.kind == Kind.MEDIA and choice is not None and not is_by_name
            self._routes[key] = _Route(self._shown(field), plan, is_open, files)
        return self._routes[key]

    def _choose(self, field: Field, extension: str | None = None) -> tuple[Choice | None, bool]:
        """What `decode=` has for a field, and whether that is by its name rather than its type.

        For media with no `extension`, any that its values may have counts.
        """
        if not self._choices or field.is_branch or field.kind == Kind.KEY:
            return None, False
        shown = self._shown(field).name
        for name in (field.name, shown, "/".join(field.name), "/".join(shown)):
            if name in self._choices:
                return self._choices[name], True
        if field.kind == Kind.MEDIA and (outer := self._decoder_around(field)):
            return outer, True
        extensions: Sequence[str] = [field.extension] if field.kind == Kind.FILE else []
        if field.kind == Kind.MEDIA:
            extensions = decoder_for(field).extensions if extension is None else [extension]
        types = [dot + one for one in extensions for dot in ("", ".")]
        types += [field.dtype] if field.is_flat and field.dtype else []
        return next((self._choices[name] for name in types if name in self._choices), None), False

    def _decoder_around(self, file: Field) -> Choice | None:
        """That of the list of dicts that a file is in."""
        around = (self._choose(f)[0] for f in self._snapshot.schema.fields if file in f.inner)
        return next(filter(is_decoder, around), None)

    def _shown(self, field: Field) -> Field:
        key = self.renamed.get(field.name) if field.is_flat and field.kind != Kind.KEY else None
        return field._replace(path=key) if key and key != field.path else field

    def _selects(self, name: FieldName) -> bool:
        return self.selection is None or name in self.selection

    def _rate_names(self) -> frozenset[FieldName]:
        """Decoded audio is two fields. Raises if the second would hide one that is read."""
        named = any(map(is_decoder, self._choices.values()))
        audio = [n for f, n in self.fields.items() if self.gives(f) == "audio"] if named else []
        rates = frozenset((*name[:-1], name[-1] + _RATE) for name in audio)
        if rates and (taken := rates.intersection(self.fields.values())):
            name = "/".join(min(taken))
            raise QueryError(
                f"a sound's rate would hide the field {name!r}; leave it out with fields="
            )
        return rates
