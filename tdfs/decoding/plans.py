"""How one field is decoded: by its own decoder, by one that a user names, or by a function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from indexer.batch import Column, positions_by_value
from indexer.content import is_content
from indexer.decoders.base import Decoder
from indexer.decoders.media import AudioFile, Decoded
from indexer.decoders.registry import decoder_for, named_decoders
from indexer.decoders.stored_value import for_stored
from indexer.errors import DecodeError
from indexer.schema import Field, Kind
from tdfs.decoding.audio_decoder import AudioDecoder
from tdfs.decoding.image_decoder import ImageDecoder, is_random
from tdfs.decoding.tensors import TorchOptions, from_arrays, to_tensor, to_tensors
from tdfs.decoding.video_decoder import Clips, VideoDecoder

Function: TypeAlias = Callable[[Any], Any]
Choice: TypeAlias = str | Function  # what `decode=` gives for a field

_IMAGE_FORMS = ("pil", "stored")


class _UnknownDecoderError(ValueError, TypeError):
    """Also a TypeError, as for anything else that is no function."""


class Plan(NamedTuple):
    """All that a batch needs to know to decode a field.

    Attributes:
        gives: What its values become, in the words of `Decoder.gives`.
        decode: Of one stored value, or of that and its row. None leaves the column as it is.
        finish: From the list of those results to the column.
        decode_all: A quicker way for the whole column, which may decline with None.
        reads: Whether `decode` takes a value that has not been read, with its sample's seed.
        fetch: Reads what `decode` will need of a value, so that remote ones can wait together.
        image_decoder: Crops and resizes the open images that `decode` gives.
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


def check_choice(name: object, choice: object) -> None:
    """Raises for an unknown decoder or a missing extra, which is better now than in a worker."""
    if callable(choice) or choice in _IMAGE_FORMS:
        return None
    decoders = named_decoders()
    if isinstance(choice, str) and choice in decoders:
        return decoders[choice].check_installed()
    names = [*_IMAGE_FORMS, *sorted(decoders, key=lambda name: decoders[name].is_default)]
    raise (_UnknownDecoderError if isinstance(choice, str) else TypeError)(
        f"decode[{name!r}] must be a function of bytes or one of "
        f"{', '.join(map(repr, names))}, not {choice!r}"
    )


def plan_for(
    field: Field, choice: Choice | None, is_by_name: bool, options: TorchOptions, keeps_bytes: bool
) -> Plan:
    """`is_by_name` says that `choice` is for this field, rather than for all of its type."""
    if field.is_branch or field.kind == Kind.KEY:
        return Plan("value")
    if keeps_bytes and field.kind == Kind.FILE:
        return Plan("unchanged")
    own = decoder_for(field)
    if choice is None:
        if keeps_bytes and not own.is_required:
            return Plan("unchanged")
        return _by_own_decoder(field, own, options)
    if isinstance(choice, VideoDecoder) and field.is_flat and not field.is_gzipped:
        clips = Clips(choice)
        clip, fetch = (partial(_for_each_video, f) for f in (clips.decode, clips.fetch))
        return Plan("array", clip, _stacked_if_alike, choice=choice, reads=True, fetch=fetch)
    if isinstance(choice, ImageDecoder) and (field.dtype, field.shape[2:]) == ("uint8", (3,)):
        return Plan("image", _as_image, image_decoder=choice, choice=choice)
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
        plan = Plan("value", _by_function(field, own, choice, is_by_name, options))
    if field.kind == Kind.MEDIA and is_decoder(choice) and plan.decode:
        plan = plan._replace(decode=partial(_for_each_file, plan.decode))
    return plan._replace(choice=choice)


def is_decoder(choice: Choice | None) -> bool:
    """Rather than a user's function."""
    return isinstance(choice, str | ImageDecoder | AudioDecoder | VideoDecoder)


def needs_seeds(choice: Choice) -> bool:
    if isinstance(choice, VideoDecoder):
        return Clips(choice).is_random
    return isinstance(choice, ImageDecoder) and is_random(choice)


def only_a_path(path: str) -> DecodeError:
    cause = f"the shard has only the path {path!r}, and not that file"
    return DecodeError(cause, remedy="Leave the field out of decode=, and open the path in `map`.")


def split_audio(values: list[Any]) -> tuple[Any, Any]:
    """A column of frames and one of rates. A value may be a list of recordings."""
    if all(isinstance(value, tuple) for value in values):
        frames, rates = zip(*values, strict=True)
        return from_arrays(list(frames)), torch.tensor(rates)

    def part(value: Any, at: int) -> Any:
        if isinstance(value, list):
            return [part(item, at) for item in value]
        if isinstance(value, tuple):
            return torch.as_tensor(value[at])
        return None  # a null

    return part(values, 0), part(values, 1)


def by_rate(column: Column, rates: Any) -> list[Column]:
    """A column for each rate, which its field's dtype names, so that it outlasts a rename."""
    if not isinstance(rates, torch.Tensor):
        return [column]
    field, frames, positions = column
    groups = [(field._replace(dtype=f"{r} Hz"), at) for r, at in positions_by_value(rates.numpy())]
    if len(groups) == 1:
        return [Column(groups[0][0], frames, positions)]
    return [
        Column(own, [frames[n] for n in at], at if positions is None else positions[at])
        for own, at in groups
    ]


def _by_own_decoder(field: Field, own: Decoder, options: TorchOptions) -> Plan:
    if own.gives == "unchanged" and options.images != "pil" and not field.is_gzipped:
        return Plan("unchanged")
    plan = _by_decoder(field, own, own, options)
    if own.needs_row:

        def decode(pair: tuple[Any, int]) -> Any:
            return own.decode(pair[0], field, replace(options, row=pair[1]))

        return plan._replace(decode=decode, needs_row=True)
    return plan._replace(
        gives="value" if own.gives == "unchanged" else own.gives,
        decode_all=None if field.is_gzipped else own.decode_all,
    )


def _by_decoder(field: Field, own: Decoder, decoder: Decoder, options: TorchOptions) -> Plan:
    decode_value = decoder.decode

    def decode(value: Any) -> Any:
        return decode_value(value, field, options)

    finish = _FINISHES.get(decoder.gives, from_arrays)
    if field.kind == Kind.CAMERA and decoder is own:
        return Plan(decoder.gives, decode, finish, fetch=methodcaller("fetch"))
    if decoder is own or not own.is_required:
        return Plan(decoder.gives, for_stored(field, decode), finish)
    if field.is_flat:
        return Plan(decoder.gives, partial(_for_each_file, decode), finish)
    return Plan(decoder.gives, lambda value: decode(own.to_bytes(value, field)), finish)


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
        raise only_a_path(value)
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


def with_steps_stacked(episodes: Any) -> Any:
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
