"""Layouts that datasets are published in, and the option of `tdfs index` that reads each.

They are told from a few samples, so that the cost does not grow with the dataset.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from indexer.database.catalog import Catalog
from indexer.errors import TdfsError
from indexer.formats import FORMATS
from indexer.layout import Encoding, Field, Integers
from indexer.reading.fetch import fetch
from indexer.reading.labels import SPLIT_NAMES
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards

_PROBES = 64
_COMPARED_IDS = 256
_IMAGES = ("images", "image", "imgs", "img", "JPEGImages")
_TARGETS = (
    "labels", "label", "masks", "mask", "annotations",
    "Annotations", "SegmentationClass", "SegmentationObject",
)  # fmt: skip
_ID_NAMES = ("id", "key", "uid", "uuid", "sample_id")
_ID_DTYPES = re.compile(r"str|(?:torch\.)?u?int(?:32|64)?")


class _Probe(NamedTuple):
    """A sample's key, cut at its folder of images."""

    shard: int
    above: tuple[str, ...]
    folder: str
    below: str


def layout_hints(catalog: Catalog) -> Iterator[str]:
    options = catalog.options
    if options.key and not len(catalog):
        yield f"--key {shlex.quote(options.key)} matches no member's path, so there are no samples"
    if options.key_field and all(field.encoding is Encoding.FILE for field in catalog.fields):
        yield "--key-field is for MDS and TensorDict shards; for tars and zips there is --key"
    files = {f.name[0]: n for f, n in catalog.fields.items() if f.encoding is Encoding.FILE}
    # Each of these layouts gives samples of one file.
    if options.key or not files or 2 * sum(files.values()) > 3 * len(catalog):
        return
    archives = sum(n for name, n in files.items() if name.rpartition(".")[2] in ("tar", "zip"))
    if not options.recursive and 2 * archives >= sum(files.values()):
        yield "the samples are archives. To read what is in them, index with --recursive"
    elif probes := list(_probes(catalog)):
        yield from _parallel_folders(catalog, probes) or _class_folders(probes)


def _spread(catalog: Catalog) -> Integers:
    """By the golden ratio, since even steps can fall in with the rhythm of an archive."""
    if len(catalog) <= _PROBES:
        return np.arange(len(catalog))
    steps = np.arange(_PROBES - 1) * (5**0.5 - 1) / 2 % 1
    return np.append((steps * len(catalog)).astype(np.int64), len(catalog) - 1)


def _probes(catalog: Catalog) -> Iterator[_Probe]:
    located = locate(catalog, _spread(catalog))
    for shard, key in zip(located.shards.tolist(), located.keys, strict=True):
        names = (key or "").split("/")
        for at in reversed(range(len(names) - 1)):
            if names[at] in _IMAGES:
                yield _Probe(shard, tuple(names[:at]), names[at], "/".join(names[at + 1 :]))
                break


def _parallel_folders(catalog: Catalog, probes: list[_Probe]) -> list[str]:
    """As `images/7.png` and `masks/7.png`, in one shard."""

    def partners(probe: _Probe) -> Iterator[str]:
        for target in _TARGETS:
            places = catalog.with_key("/".join([*probe.above, target, probe.below]))
            if any(shard == probe.shard for shard, _ in places):
                yield target

    paired = {probe: found for probe in probes if (found := list(partners(probe)))}
    if 4 * len(paired) < len(probes):
        return []
    folders = dict.fromkeys(name for p, found in paired.items() for name in [p.folder, *found])
    is_in_subsets = len({probe.above for probe in probes}) > 1 or any(
        SPLIT_NAMES.fullmatch(name.lower()) for probe in probes for name in probe.above[-1:]
    )
    start = "(?P<subset>[^/]+)/" if is_in_subsets and all(p.above for p in probes) else ""
    pattern = rf"{start}(?P<field>{'|'.join(folders)})/(?P<key>.+)\."
    names = " and ".join(f"{name}/" for name in folders)
    return [
        f"files in {names} share their names, but are separate samples. To pair them, index with "
        f"--key {shlex.quote(pattern)}"
    ]


def _class_folders(probes: list[_Probe]) -> list[str]:
    """As Tiny ImageNet's `train/CLASS/images/`."""
    classed = [
        probe
        for probe in probes
        if probe.above
        and "/" not in probe.below
        and not SPLIT_NAMES.fullmatch(probe.above[-1].lower())
    ]
    if len({probe.above[-1] for probe in classed}) < 2 or 2 * len(classed) < len(probes):
        return []
    # Without the folder above the classes, `val/images/` would be a class too.
    parents = Counter(probe.above[-2:-1] for probe in classed)
    start = "".join(f"{re.escape(name)}/" for name in min(parents)) if len(parents) == 1 else ""
    folder = classed[0].folder
    pattern = rf"{start}(?P<class>[^/]+)/{folder}/(?P<key>[^/]+)\."
    return [
        f"many folders, such as {classed[0].above[-1]}/, have an {folder}/ of their own. If they "
        "are classes, pass labels='class' to the dataset, and index with "
        f"--key {shlex.quote(pattern)}"
    ]


def key_field_hint(shards: OpenShards) -> str | None:
    """For rows that all have an id, if the first few hundred differ in it."""
    catalog = shards.catalog
    if catalog.options.key_field or len(catalog) < 2:
        return None
    ids = [f for f, samples in catalog.fields.items() if samples == len(catalog) and _may_be_id(f)]
    if not ids or any(row.samples and FORMATS[row.format].has_keys for row in catalog.shards()):
        return None
    firsts = np.arange(min(len(catalog), _COMPARED_IDS))
    numbers = np.union1d(firsts, np.unique(catalog.starts)[:-1][:2])
    with suppress(TdfsError):  # a hint is not worth a failure
        groups = fetch(shards, locate(catalog, numbers, frozenset([ids[0].name]))).groups
        columns = (g.columns[g.fields.index(ids[0])] for g in groups)
        if len({bytes(value) for column in columns for value in column}) == len(numbers):
            name = ids[0].name[0]
            return f"to find and join rows by their {name}, index with --key-field {name}"
    return None


def _may_be_id(field: Field) -> bool:
    is_named = len(field.path) == 1 and str(field.path[0]).lower() in _ID_NAMES
    is_plain = field.encoding is Encoding.JSON or _ID_DTYPES.fullmatch(field.dtype)
    return bool(is_named and is_plain and not field.shape)
