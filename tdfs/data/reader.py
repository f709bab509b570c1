"""An index read with one choice of fields, names and decoders."""

from functools import lru_cache

from indexer.errors import QueryError
from indexer.layout import KEY_FIELD, Encoding, Field, Integers
from indexer.reading.fetch import Fetched, fetch
from indexer.reading.labels import LABEL_FIELD, FolderLabels
from indexer.reading.locate import Fields, locate, select_fields
from indexer.reading.shards import OpenShards
from tdfs.data.assembly import DecodedBatch, Step
from tdfs.data.decoding import Decoder
from tdfs.data.naming import check_distinct, nested_names
from tdfs.data.runs import decoded_in_runs
from tdfs.data.samples import LazyBatch


class SampleReader:
    def __init__(
        self,
        shards: OpenShards,
        fields: Fields | None,
        decoder: Decoder,
        *,
        nested: bool,
        labels: FolderLabels | None,
    ) -> None:
        self._shards, catalog = shards, shards.catalog
        self._catalog, self._decoder, self._labels = catalog, decoder, labels
        if labels and fields is not None:
            listed = [fields] if isinstance(fields, str) else fields
            fields = [name for name in listed if name != LABEL_FIELD]
        renamed = nested_names(catalog.fields) if nested else {}
        self._selection = None if fields is None else select_fields(catalog.fields, fields, renamed)
        self._renamed = {
            name: key
            for name, key in renamed.items()
            if self._selection is None or name in self._selection
        }
        check_distinct(self._renamed)
        self._steps = lru_cache(1024)(self._plan)

    def unused_decoders(self) -> list[str]:
        fields = self._catalog.fields
        return self._decoder.unused_names((f, self._renamed.get(f.name, f.name)) for f in fields)

    def read(self, numbers: Integers, one_by_one: bool) -> LazyBatch:
        batch = fetch(self._shards, locate(self._catalog, numbers, self._selection))
        if one_by_one and len(numbers) > 1:
            return decoded_in_runs(batch, self._decode)
        return self._decode(batch)

    def _decode(self, batch: Fetched) -> DecodedBatch:
        return DecodedBatch(batch, self._steps, self._labels)

    def _plan(self, fields: tuple[Field, ...]) -> list[Step]:
        steps = []
        for field in fields:
            if field.encoding is Encoding.FILE and field.name == (KEY_FIELD,):
                raise QueryError(
                    f"{self._catalog.path}: a member named KEY.{KEY_FIELD} would hide its "
                    "sample's key; leave it out with fields="
                )
            key = self._renamed.get(field.name) if field.is_flat else None
            steps.append(
                Step(field, key or field.path, self._decoder.for_field(field, key or field.name))
            )
        return steps
