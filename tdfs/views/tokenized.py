"""`tokenized`: each sample with the token ids of its text."""

from typing import Any

import numpy as np
import torch

from indexer.batch import Batch, Column
from indexer.cached import cached_property
from indexer.errors import QueryError
from indexer.schema import Field, Kind
from tdfs.arguments import integer
from tdfs.batches.columns import Name, SampleError, extended, spelled, values_of
from tdfs.views.base import FieldInfo, Request, View, ViewSchema
from tdfs.views.table import digest

INPUT_IDS = Field(("input_ids",), Kind.NUMBERS, "int64")
_REMEDY = "leave it out with fields=, or rename it"


class Tokenized(View):
    """It has its own copy of the tokenizer, so the user's keeps its truncation and padding."""

    name = "tokenized"

    def __init__(self, parent: View, tokenizer: Any, field: Name, eos: int | None) -> None:
        super().__init__(parent)
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "encode_batch_fast"):
            raise TypeError(
                "tokenized takes a fast tokenizer from transformers, or a tokenizers.Tokenizer, "
                f"not {tokenizer!r:.80}"
            )
        # The second is whether a special token's text is split, which `to_str` leaves out.
        self._saved = type(backend), backend.to_str(), backend.encode_special_tokens
        self._field, self._eos = field, None if eos is None else integer("eos", eos)
        self.check_new_fields([INPUT_IDS.name], _REMEDY)
        if parent.schema is not None and not parent.fields_for([field]):
            known = ", ".join(map(spelled, parent.schema))
            raise QueryError(f"tokenized: there is no field {field!r}. The fields are {known}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        return None if before is None else {**before, INPUT_IDS.name: FieldInfo()}

    @property
    def settings(self) -> str:
        """Equal for views that give the same ids for the same sample."""
        splits_special = self._tokenizer.encode_special_tokens
        return digest(self._tokenizer.to_str(), repr((splits_special, self._field, self._eos)))

    def take(self, request: Request) -> Batch:
        if not request.wants(INPUT_IDS.name):
            return self.parent.take(request)
        fields = request.fields and request.fields | self.parent.fields_for([self._field])
        batch = self.parent.take(Request(request.numbers, request.seeds, fields))
        if not len(batch):
            return batch
        with self.naming_samples(request.numbers):
            ids = self._ids(self._texts(batch))
            return extended(batch, [Column(INPUT_IDS, ids)], _REMEDY)

    @cached_property
    def _tokenizer(self) -> Any:
        kind, text, splits_special = self._saved
        tokenizer = kind.from_str(text)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = splits_special
        return tokenizer

    def _texts(self, batch: Batch) -> list[str]:
        name = spelled(self._field)
        try:
            texts = list(values_of(batch, self._field))
        except SampleError as error:
            cause = f"{error}. Leave such samples out with having({self._field!r})"
            raise SampleError(cause, name, error.position) from None
        for position, text in enumerate(texts):
            if not isinstance(text, str):
                raise SampleError(f"{name} is {text!r:.60}, and not text", name, position)
        return texts

    def _ids(self, texts: list[str]) -> list[torch.Tensor]:
        lists = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        for ids in lists if self._eos is not None else ():
            if ids[-1:] != [self._eos]:  # some tokenizers add it themselves
                ids.append(self._eos)
        return [torch.from_numpy(np.array(ids, np.int64)) for ids in lists]
