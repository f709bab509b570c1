"""`FIELD_rate`, the second field that a decoded sound gives."""

from collections.abc import Collection, Iterator, Mapping

import torch

from indexer import Field, FieldName, QueryError, Sound
from tdfs.data.assembly import DecodedColumn
from tdfs.data.decoding import Decoder
from tdfs.data.tensors import from_arrays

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


def with_rates(columns: list[DecodedColumn]) -> Iterator[DecodedColumn]:
    for field, path, values in columns:
        if isinstance(values, list) and values and isinstance(values[0], Sound):
            frames, rates = zip(*values, strict=True)
            yield field, path, from_arrays(list(frames))
            yield field, (*path[:-1], f"{path[-1]}{_ENDING}"), torch.tensor(rates)
        else:
            yield field, path, values
