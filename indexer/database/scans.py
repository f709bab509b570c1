"""A shard's `Scan` as named blobs. Each is made so that shards which are alike have the same."""

import io
import json
from collections.abc import Mapping

import numpy as np

from indexer.formats.base import Scan
from indexer.formats.offset_tables import OffsetScan
from indexer.records import seal
from indexer.schema import Field, FieldName

FIELDS = "fields"  # JSON: a list of them
MISSING = "missing"  # JSON: for each field, how many samples lack it; null if that is unknown
CLASSES = "classes"  # JSON: each label's name, with the names of its numbers
ARRAY = "array "  # and then its name; as `np.save` writes it
HASHES = "hashes"  # no part of a scan, since `--hash` may accept new ones


def to_blobs(scan: Scan) -> dict[str, bytes]:
    described: dict[str, object] = {CLASSES: list(scan.classes.items())} if scan.classes else {}
    if not isinstance(scan, OffsetScan):
        counts = scan.fields.values()
        described[FIELDS] = list(scan.fields)
        described[MISSING] = [None if n is None else int(scan.samples - n) for n in counts]
    blobs = {name: json.dumps(value).encode() for name, value in described.items()}
    for name, array in scan.arrays.items():
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        blobs[ARRAY + name] = file.getvalue()
    return blobs


def from_blobs(samples: int, fields: list[Field], blobs: Mapping[str, bytes]) -> Scan:
    """Without its keys, classes and oddities. `fields` are those of the blob `FIELDS`."""
    counts = (None if n is None else samples - n for n in json.loads(blobs[MISSING]))
    arrays = {
        name.removeprefix(ARRAY): np.load(io.BytesIO(blob))
        for name, blob in blobs.items()
        if name.startswith(ARRAY)
    }
    return Scan(samples, dict(zip(fields, counts, strict=True)), arrays=arrays)


def seal_of(blob_ids: Mapping[str, int]) -> int | None:
    """What a shard's entry holds, so that its own seal covers all of its scan."""
    of_scan = sorted(pair for pair in blob_ids.items() if pair[0] != HASHES)
    return seal(of_scan) if of_scan else None


def fields_in_use(scan: Scan) -> list[Field]:
    return [field for field, count in scan.fields.items() if scan.samples and count != 0]


def parse_fields(blob: bytes) -> list[Field]:
    return [Field.from_json(json.dumps(field)) for field in json.loads(blob)]


def parse_classes(blob: bytes) -> dict[FieldName, tuple[str, ...]]:
    return {tuple(name): tuple(classes) for name, classes in json.loads(blob)}
