"""Reading one sample without the machinery of a batch, which would cost ten times the read."""

from functools import partial
from typing import Any

import numpy as np

from indexer import KEY_FIELD, Field, SingleFetcher
from tdfs.data.assembly import assemble
from tdfs.data.compat import opaque_node
from tdfs.data.dicts import FieldKey
from tdfs.data.pipeline import Recipe, decode, read
from tdfs.data.places import pass_places
from tdfs.data.tensors import as_sample
from tdfs.decoding.fields import FieldDecoder


class SingleReader:
    """Gives what `read(recipe, [number])[0]` does, and calls that where it has no shorter way."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._as_dict = recipe, recipe.as_dict
        self._key_name = FieldKey(KEY_FIELD) if recipe.as_dict else KEY_FIELD
        self._fetcher = SingleFetcher(recipe.shards, recipe.selection, partial(_raw_names, recipe))

    def read(self, number: int) -> Any:
        stored = self._fetcher.fetch(number)
        if stored is None:
            return read(self._recipe, np.array([number]))[0]
        chosen, sample, key, _, _ = stored
        if not chosen.is_named:
            return assemble(decode(self._recipe, self._fetcher.as_batch(stored)), self._as_dict)[0]
        pass_places(1)  # as `decode` does, or the next sample would get this one's crop
        if key is not None:
            sample[self._key_name] = key
        return sample if self._as_dict else as_sample(opaque_node(sample))


def _raw_names(recipe: Recipe, fields: tuple[Field, ...]) -> list[str] | None:
    """The keys of a sample that is only its stored bytes, with nothing decoded, nested or added."""
    names = []
    for path, decoder in recipe.paths_and_decoders(fields):
        if decoder != FieldDecoder(None) or len(path) > 1 or path == (KEY_FIELD,):
            return None
        names.append(FieldKey(path[0]) if recipe.as_dict else str(path[0]))
    return None if recipe.labels else names
