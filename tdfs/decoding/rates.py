"""`FIELD_rate`, the second field that a decoded sound gives."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from indexer import Field, FieldName, Kind, QueryError, Sound
from tdfs.data.assembly import DecodedColumn
from tdfs.data.tensors import from_arrays
from tdfs.decoding.fields import Decoder

_ENDING = "_rate"


def rate_names(
    decoder: Decoder,
    known: Collection[Field],
    selection: Collection[FieldName] | None,
    renamed: Mapping[FieldName, FieldName],
) -> frozenset[FieldName]:
    """Raises if one would hide a field that is read."""
    chosen = (field for field in known if selection is None or field.name in selection)
    shown = {field: renamed.get(field.name, field.name) for field in chosen if field.name}
    names = frozenset((*name[:-1], name[-1] + _ENDING) for name in decoder.sounds(shown.items()))
    if taken := names.intersection(shown.values()):
        name = "/".join(min(taken))
        raise QueryError(f"a sound's rate would hide the field {name!r}; leave it out with fields=")
    return names


def with_rates(
    columns: list[DecodedColumn], names: Collection[FieldName]
) -> Iterator[DecodedColumn]:
    for field, path, values in columns:
        rate = (*path[:-1], f"{path[-1]}{_ENDING}") if path else ()
        if isinstance(values, list) and values and isinstance(values[0], Sound):
            frames, rates = zip(*values, strict=True)
            yield field, path, from_arrays(list(frames))
            yield field, rate, torch.tensor(rates)
        elif field.kind == Kind.CELL and rate in names and _are_sounds(values):
            yield field, path, _of_each(values, lambda sound: torch.from_numpy(sound.frames))
            yield field, rate, _of_each(values, lambda sound: torch.tensor(sound.rate))
        else:
            yield field, path, values


def _are_sounds(value: Any) -> bool:
    """Whether it is lists of them, which may be empty or have nulls."""
    if isinstance(value, list):
        return all(map(_are_sounds, value))
    return isinstance(value, Sound | None)


def _of_each(value: Any, take: Callable[[Sound], torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_of_each(item, take) for item in value]
    return None if value is None else take(value)
