"""`Decoding`: what a dataset's `fields=`, `decode=` and `nested=` make of a stored batch.

Each field gets a plan once: its own decoder, one that the user names, or the user's function.
`Decoding.apply` then runs each column of a batch through its field's plan.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from operator import methodcaller
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import PIL.Image  # noqa: F401  (so that forked workers do not each import it)
import torch
from tensordict import unravel_key

from indexer import Snapshot
from indexer.batch import Batch, Column, positions_by_value
from indexer.cached import cached_property
from indexer.content import is_content
from indexer.decoders.base import Decoder, PickleNeededError
from indexer.decoders.media import AudioFile, Decoded
from indexer.decoders.registry import decoder_for, named_decoders
from indexer.decoders.signatures import real_failure
from indexer.decoders.stored_value import StoredValue, for_stored
from indexer.errors import DecodeError, QueryError, ShardError, TdfsError, reason
from indexer.schema import KEY_FIELD, PER_STEP, Field, FieldName, Fields, Integers, Kind, dicts_with
from tdfs.decoding.audio_decoder import AudioDecoder
from tdfs.decoding.image_decoder import ImageBatch, ImageDecoder, is_random
from tdfs.decoding.nesting import check_distinct, nested_names
from tdfs.decoding.tensors import TorchOptions, from_arrays, from_column, to_tensor, to_tensors
from tdfs.decoding.video_decoder import Clips, VideoDecoder

Function: TypeAlias = Callable[[Any], Any]
Choice: TypeAlias = str | Function  # what `decode=` gives for a field
Decode: TypeAlias = bool | Literal["pil"] | Mapping[str | tuple[str, ...], Choice]
OnFailure: TypeAlias = Callable[[int, Field, Exception], None]  # is given the sample's number

_KEY_MEMBER = Field((KEY_FIELD,), Kind.FILE)
_IMAGE_FORMS = ("pil", "stored")
_RATE = "_rate"
_RUN_BYTES = 4 << 20  # as stored


class _Plan(NamedTuple):
    """All that a batch needs to know to decode a field.

    Attributes:
        gives: What its values become, in the words of `Decoder.gives`.
        decode: Of one stored value, or of that and its row. None leaves the column as it is.
        finish: From the list of those results to the column.
        decode_all: A quicker way for the whole column, which may decline with None.
        reads: Whether `decode` takes a value that has not been read, with its sample's seed.
        fetch: Reads what `decode` will need of a value, so that remote ones can wait together.
        image_decoder: Crops and resizes the open images that `decode` gives.
        shown: The field as samples have it.
        depends_on_content: Whether `decode=` may name the extensions of its values.
        files: Those inside its lists and dicts, which have plans of their own.
    """

    gives: str
    decode: Function | None = None
    finish: Callable[[list[Any]], Any] = from_arrays
    decode_all: Callable[[Sequence[Any], Field], Any] | None = None
    needs_row: bool = False
    image_decoder: ImageDecoder | None = None
    choice: Choice | None = None
    reads: bool = False
    fetch: Function | None = None
    shown: Field = Field((), Kind.VALUE)
    depends_on_content: bool = False
    files: Sequence[Field] = ()


def check_decode(decode: Decode) -> None:
    """Raises for what no index could be decoded with, which is better before one is built."""
    if not isinstance(decode, bool | Mapping) and decode != "pil":
        raise ValueError(f"decode must be True, False, 'pil' or a mapping, not {decode!r}")
    for name, choice in decode.items() if isinstance(decode, Mapping) else ():
        if callable(choice) or choice in _IMAGE_FORMS:
            continue
        decoders = named_decoders()
        if not isinstance(choice, str) or choice not in decoders:
            names = [*_IMAGE_FORMS, *sorted(decoders, key=lambda one: decoders[one].is_default)]
            raise (ValueError if isinstance(choice, str) else TypeError)(
                f"decode[{name!r}] must be a function of bytes or one of "
                f"{', '.join(map(repr, names))}, not {choice!r}"
            )
        decoders[choice].check_installed()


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
        self._plans: dict[tuple[Field, str] | Field, _Plan] = {}

        renamed = nested_names(snapshot.schema.fields) if nested else {}
        self.selection = snapshot.schema.select(fields, renamed)
        self.renamed = {name: key for name, key in renamed.items() if self._selects(name)}
        check_distinct(self.renamed)
        self._paths = self._join_files()
        self.is_random = any(map(_needs_seeds, self._choices.values()))
        self.rates = self._rate_names()

    @cached_property
    def fields(self) -> dict[Field, FieldName]:
        """The stored fields that are read, each with the name that samples have it under."""
        known = (field for field in self._snapshot.schema.fields if field.name)
        return {field: self._shown(field).name for field in known if self._selects(field.name)}

    @cached_property
    def read_in_part(self) -> frozenset[FieldName]:
        """The stored names of the fields whose decoders read only what they need."""
        names = {field.name for field in self.fields if self._plan(field).reads}
        return frozenset(names - {f.name for f in self.fields if not self._plan(f).reads})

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
        return self._plan(field).gives

    def is_raw(self, field: Field) -> bool:
        """Whether a stored field stays bytes, under its own name, which is not nested."""
        plan = self._plan(field)
        is_as_named = plan.shown is field and len(field.path) == 1 and field != _KEY_MEMBER
        return is_as_named and plan.gives == "unchanged" and not plan.depends_on_content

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
            plan = self._plans.get(field) or self._plan(field)
            if plan.files:
                self._decode_inside(plan.files, batch, column, numbers, seeds, on_failure)
            parts = self._by_content(batch, column) if plan.depends_on_content else None
            for own_plan, part in parts or [(plan, column)]:
                lazy = self._lazily(own_plan, part, numbers, seeds) if is_lazy else None
                columns += lazy or self._decode(own_plan, part, numbers, seeds, on_failure)
        return Batch(batch.length, columns)

    def _decode_inside(
        self,
        files: Sequence[Field],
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
                failure = _only_a_path(path.decode(errors="replace"))
                if on_failure is None:
                    raise self._error(int(numbers[at]), paths.field, failure)
                on_failure(int(numbers[at]), paths.field, failure)

    def _lazily(
        self, plan: _Plan, column: Column, numbers: Integers, seeds: Sequence[str] | None
    ) -> list[Column] | None:
        field, values, positions = column
        if plan.decode is None or plan.gives == "audio" or type(values) is not list:
            return None
        runs = np.cumsum([len(value) if type(value) is bytes else 0 for value in values])
        runs //= _RUN_BYTES
        if runs[0] == runs[-1]:
            return None
        own = np.arange(len(values)) if positions is None else positions

        def decode(run: slice) -> Any:
            part = Column(field, values[run], own[run])
            return self._decode(plan, part, numbers, seeds, None)[0].values

        return [Column(plan.shown, LazyValues(runs, decode), positions)]

    def _decode(
        self,
        plan: _Plan,
        column: Column,
        numbers: Integers,
        seeds: Sequence[str] | None,
        on_failure: OnFailure | None,
    ) -> list[Column]:
        field, values, positions = column
        shown, decode, finish = plan.shown, plan.decode, plan.finish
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
            return _audio_columns(shown, results, positions)
        decoded = finish(results)
        if field.dim_names == PER_STEP:
            shown = shown._replace(dim_names=())
            decoded = _with_steps_stacked(decoded) if plan.gives == "image" else decoded
        return [Column(shown, decoded, positions)]

    def _as_wanted_by(
        self, plan: _Plan, values: Any, numbers: Integers, seeds: Sequence[str] | None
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

    def _by_content(self, batch: Batch, column: Column) -> Iterator[tuple[_Plan, Column]]:
        """A column of files with no names, in a part for each decoder that their bytes choose."""
        field, values, _ = column
        parts: dict[int, tuple[_Plan, list[int]]] = {}
        for at, value in enumerate(values):
            extension = StoredValue(field, value).extension() or ""
            if isinstance(value, str):  # the path of a file that lies elsewhere
                extension = value.rpartition(".")[2].lower()
            plan = self._plan(field, extension)
            parts.setdefault(id(plan.choice), (plan, []))[1].append(at)
        for plan, places in parts.values():
            part = Column(field, [values[at] for at in places], batch.positions(column)[places])
            yield plan, column if len(parts) == 1 else part

    def _plan(self, field: Field, extension: str | None = None) -> _Plan:
        key = field if extension is None else (field, extension)
        if key not in self._plans:
            choice, is_by_name = self._choose(field, extension)
            files = [inner for inner in field.inner if inner.kind == Kind.MEDIA]
            if files and _is_decoder(choice):  # which is for those files
                choice = None
            elif choice is not None:  # a function gets them as they are stored
                files = []
            plan = _plan_for(field, choice, is_by_name, self._options, self._keeps_bytes)
            is_open = field.kind == Kind.MEDIA and choice is not None and not is_by_name
            self._plans[key] = plan._replace(
                shown=self._shown(field), depends_on_content=is_open, files=files
            )
        return self._plans[key]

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
        return next(filter(_is_decoder, around), None)

    def _shown(self, field: Field) -> Field:
        key = self.renamed.get(field.name) if field.is_flat and field.kind != Kind.KEY else None
        return field._replace(path=key) if key and key != field.path else field

    def _selects(self, name: FieldName) -> bool:
        return self.selection is None or name in self.selection

    def _rate_names(self) -> frozenset[FieldName]:
        """Decoded audio is two fields. Raises if the second would hide one that is read."""
        named = any(map(_is_decoder, self._choices.values()))
        audio = [n for f, n in self.fields.items() if self.gives(f) == "audio"] if named else []
        rates = frozenset((*name[:-1], name[-1] + _RATE) for name in audio)
        if rates and (taken := rates.intersection(self.fields.values())):
            name = "/".join(min(taken))
            raise QueryError(
                f"the audio's rate would hide the field {name!r}; leave it out with fields="
            )
        return rates


# Making a field's plan


def _plan_for(
    field: Field, choice: Choice | None, is_by_name: bool, options: TorchOptions, keeps_bytes: bool
) -> _Plan:
    """`is_by_name` says that `choice` is for this field, rather than for all of its type."""
    if field.is_branch or field.kind == Kind.KEY:
        return _Plan("value")
    if keeps_bytes and field.kind == Kind.FILE:
        return _Plan("unchanged")
    own = decoder_for(field)
    if choice is None:
        if keeps_bytes and not own.is_required:
            return _Plan("unchanged")
        return _by_own_decoder(field, own, options)
    if isinstance(choice, VideoDecoder) and field.is_flat and not field.is_gzipped:
        clips = Clips(choice)
        clip, fetch = (partial(_for_each_video, f) for f in (clips.decode, clips.fetch))
        return _Plan("array", clip, _stacked_if_alike, choice=choice, reads=True, fetch=fetch)
    if isinstance(choice, ImageDecoder) and (field.dtype, field.shape[2:]) == ("uint8", (3,)):
        return _Plan("image", _as_image, image_decoder=choice, choice=choice)
    if isinstance(choice, ImageDecoder) or choice in _IMAGE_FORMS:
        images: Any = choice if isinstance(choice, str) else "open"
        decoder = own if own.gives == "image" else named_decoders()["image"]
        plan = _by_decoder(field, own, decoder, replace(options, images=images))
        plan = plan._replace(image_decoder=choice if isinstance(choice, ImageDecoder) else None)
    elif isinstance(choice, AudioDecoder):
        plan = _by_decoder(field, own, AudioFile(choice.rate, choice.mono), options)
    elif isinstance(choice, str):
        plan = _by_decoder(field, own, named_decoders()[choice], options)
    else:
        plan = _Plan("value", _by_function(field, own, choice, is_by_name, options))
    if field.kind == Kind.MEDIA and _is_decoder(choice) and plan.decode:
        plan = plan._replace(decode=partial(_for_each_file, plan.decode))
    return plan._replace(choice=choice)


def _is_decoder(choice: Choice | None) -> bool:
    """Rather than a user's function."""
    return isinstance(choice, str | ImageDecoder | AudioDecoder | VideoDecoder)


def _needs_seeds(choice: Choice) -> bool:
    if isinstance(choice, VideoDecoder):
        return Clips(choice).is_random
    return isinstance(choice, ImageDecoder) and is_random(choice)


def _only_a_path(path: str) -> DecodeError:
    cause = f"the shard has only the path {path!r}, and not that file"
    return DecodeError(cause, remedy="Leave the field out of decode=, and open the path in `map`.")


def _audio_columns(field: Field, values: list[Any], positions: Integers | None) -> list[Column]:
    """The frames and their rates. A value is such a pair, a list of them, or a null."""

    def part(value: Any, at: int) -> Any:
        if isinstance(value, list):
            return [part(item, at) for item in value]
        return torch.as_tensor(value[at]) if isinstance(value, tuple) else None

    rate = Field((*field.path[:-1], f"{field.path[-1]}{_RATE}"), Kind.NUMBERS, "int64")
    if not all(isinstance(value, tuple) for value in values):
        return [Column(field, part(values, 0), positions), Column(rate, part(values, 1), positions)]
    frames, rates = from_arrays([v[0] for v in values]), torch.tensor([v[1] for v in values])
    # Each rate has a column, whose dtype names it, so that `padded` knows it even after a rename.
    groups = [(field._replace(dtype=f"{r} Hz"), at) for r, at in positions_by_value(rates.numpy())]
    if len(groups) == 1:
        return [Column(groups[0][0], frames, positions), Column(rate, rates, positions)]
    columns = (
        Column(own, [frames[n] for n in at], at if positions is None else positions[at])
        for own, at in groups
    )
    return [*columns, Column(rate, rates, positions)]


def _by_own_decoder(field: Field, own: Decoder, options: TorchOptions) -> _Plan:
    if own.gives == "unchanged" and options.images != "pil" and not field.is_gzipped:
        return _Plan("unchanged")
    plan = _by_decoder(field, own, own, options)
    if own.needs_row:

        def decode(pair: tuple[Any, int]) -> Any:
            return own.decode(pair[0], field, replace(options, row=pair[1]))

        return plan._replace(decode=decode, needs_row=True)
    return plan._replace(
        gives="value" if own.gives == "unchanged" else own.gives,
        decode_all=None if field.is_gzipped else own.decode_all,
    )


def _by_decoder(field: Field, own: Decoder, decoder: Decoder, options: TorchOptions) -> _Plan:
    decode_value = decoder.decode

    def decode(value: Any) -> Any:
        return decode_value(value, field, options)

    finish = _FINISHES.get(decoder.gives, from_arrays)
    if field.kind == Kind.CAMERA and decoder is own:
        return _Plan(decoder.gives, decode, finish, fetch=methodcaller("fetch"))
    if decoder is own or not own.is_required:
        return _Plan(decoder.gives, for_stored(field, decode), finish)
    if field.is_flat:
        return _Plan(decoder.gives, partial(_for_each_file, decode), finish)
    return _Plan(decoder.gives, lambda value: decode(own.to_bytes(value, field)), finish)


def _by_function(
    field: Field, own: Decoder, function: Function, is_by_name: bool, options: TorchOptions
) -> Function:
    """A function that is given for a file by its name gets it as stored, even if it is gzipped."""
    if not field.is_flat:
        return lambda value: function(own.to_bytes(value, field))
    if own.is_required:  # numbers and Python values, which have no bytes
        return lambda value: function(to_tensors(own.decode(value, field, options)))
    if field.kind == Kind.FILE:
        return function if is_by_name else for_stored(field, function)
    for_one, for_list = (
        for_stored(field, function),
        for_stored(field, lambda v: to_tensor(function(v))),
    )
    return lambda value: (for_list if isinstance(value, list) else for_one)(value)


def _for_each_file(decode: Function, value: Any) -> Any:
    """For a decoder that was asked for, which can read only bytes, and lists of them."""
    if isinstance(value, list):
        return [_for_each_file(decode, item) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as `datasets` has a file
        value = value["path"] if value["bytes"] is None else value["bytes"]
    if isinstance(value, str):
        raise _only_a_path(value)
    if not isinstance(value, bytes | None):
        raise TypeError("it holds other values than bytes")
    return None if value is None else decode(value)


def _for_each_video(function: Callable[[Any, str | None], Any], pair: tuple[Any, Any]) -> Any:
    value, seed = pair
    if is_content(value):
        return function(value, seed)
    return _for_each_file(lambda raw: function(raw, seed), value)


def _as_image(pixels: Any) -> Decoded:
    return Decoded(np.asarray(pixels))


def _stacked_if_alike(values: list[Any]) -> Any:
    shapes = {(v.shape, v.dtype) if torch.is_tensor(v) else None for v in values}
    return torch.stack(values) if len(shapes) == 1 and None not in shapes else values


def _with_steps_stacked(episodes: Any) -> Any:
    """The images of an episode's steps are one tensor, as its numbers are."""
    stacked = (_stacked_if_alike(steps) if type(steps) is list else steps for steps in episodes)
    return list(stacked) if type(episodes) is list else episodes


def _arrays_in_lists(values: list[Any]) -> Any:
    has_lists = list in set(map(type, values))
    return to_tensors(values) if has_lists else from_arrays(values)


_FINISHES: dict[str, Callable[[list[Any]], Any]] = {
    "array": _arrays_in_lists,
    "image": _arrays_in_lists,
    "object": list,
    "text": list,
}
