"""Layouts that datasets are published in, and the option or call that reads each.

They are told from a few samples, so that the cost does not grow with the dataset.
"""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice, pairwise, product
from typing import NamedTuple

import numpy as np

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.errors import TdfsError
from indexer.formats import FORMATS
from indexer.reading.fetch import fetch
from indexer.reading.locate import locate
from indexer.reading.shards import OpenShards
from indexer.schema import Field, Kind
from indexer.storage.locations import public

SPLIT_NAMES = re.compile(r"train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev")
_PROBES = 64
_COMPARED_IDS = 256
_IMAGES = ("images", "image", "imgs", "img", "JPEGImages")
_TARGETS = (
    "labels", "label", "masks", "mask", "annotations",
    "Annotations", "SegmentationClass", "SegmentationObject",
)  # fmt: skip
_IMAGE_FOLDER = re.compile(r"[\w-]*(?:image|img)s?(?:8bit)?", re.IGNORECASE)
_TARGET_WORD = re.compile(r"(?i:mask|label|annot|seg|depth)|(?<![a-z])(?:gt|GT)")
_LAST_WORD = re.compile(r"(?<=[^/])[_-][A-Za-z][A-Za-z0-9]*\Z")
_MOST_ENDING_WORDS = 3
_MOST_HOMES = 4
_DIGITS, _LETTERS = re.compile("[0-9]+"), re.compile("[A-Za-z]+")
_ID_NAMES = ("__key__", "id", "key", "uid", "uuid", "sample_id")
_ID_DTYPES = re.compile(r"str|values:bytes|(?:torch\.|values:)?u?int(?:32|64)?")


class _Probe(NamedTuple):
    """A sample's key, cut at its folder of images."""

    shard: int
    above: tuple[str, ...]
    folder: str
    below: str


class _Kind(NamedTuple):
    """Files that are one field of the samples to be, such as `masks/*_mask`."""

    folder: str
    ending: str


def option_hints(catalog: Catalog) -> Iterator[str]:
    options = catalog.options
    if options.key and not len(catalog):
        yield f"--key {shlex.quote(options.key)} matches no member's path, so there are no samples"
    if options.key_field and all(field.kind == Kind.FILE for field in catalog.fields):
        yield "--key-field is for shards of rows; for tars and zips there is --key"


def layout_hints(catalog: Catalog, *, has_dotted_names: bool) -> list[str]:
    files = {f.name[0]: n for f, n in catalog.fields.items() if f.kind == Kind.FILE}
    # Each of these layouts gives samples of one file, unless dots in the names lump some together.
    is_grouped = 2 * sum(files.values()) > 3 * len(catalog) and not has_dotted_names
    if catalog.options.key or not files or is_grouped:
        return []
    archives = sum(n for name, n in files.items() if name.rpartition(".")[2] in ("tar", "zip"))
    if not catalog.options.recursive and 2 * archives >= sum(files.values()):
        return ["the samples are archives. To read what is in them, index with --recursive"]
    keys = _some_keys(catalog)
    probes = list(_probes(keys))
    return (
        _parallel_folders(catalog, keys, probes)
        or _marked_names(catalog, keys)
        or _class_folders([probe for probe in probes if probe.folder in _IMAGES])
    )


def _some_keys(catalog: Catalog) -> list[tuple[int, str]]:
    """With their shards. By the golden ratio, since even steps can meet an archive's rhythm."""
    numbers = np.arange(min(len(catalog), _PROBES))
    if len(catalog) > _PROBES:
        steps = numbers[:-1] * (5**0.5 - 1) / 2 % 1
        numbers = np.append((steps * len(catalog)).astype(np.int64), len(catalog) - 1)
    located = locate(catalog, numbers)
    return [(s, key) for s, key in zip(located.shards.tolist(), located.keys, strict=True) if key]


def _probes(keys: list[tuple[int, str]]) -> Iterator[_Probe]:
    for shard, key in keys:
        names = key.split("/")
        for at in reversed(range(len(names) - 1)):
            if _IMAGE_FOLDER.fullmatch(names[at]) and not _TARGET_WORD.search(names[at]):
                yield _Probe(shard, tuple(names[:at]), names[at], "/".join(names[at + 1 :]))
                break


def _fields_at(catalog: Catalog, shard: int, row: int) -> set[str]:
    """Empty for a record that is no sample, such as a folder."""
    number = catalog.starts[shard] + row
    if number >= catalog.starts[shard + 1]:
        return set()
    (group,) = locate(catalog, np.array([number]), with_keys=False).groups
    return {field.name[0] for field in group.fields if field.name}


def _fields_of(catalog: Catalog, shard: int, key: str) -> set[str]:
    rows = (row for own, row in catalog.with_key(key) if own == shard)
    return next((_fields_at(catalog, shard, row) for row in rows), set())


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Each way to take words off the end of a name, such as `_gtFine_color`; first, none."""
    yield key, ""
    stem = key
    for _ in range(_MOST_ENDING_WORDS):
        if word := _LAST_WORD.search(stem):
            stem = stem[: word.start()]
            yield stem, key[len(stem) :]


def _pairs(
    catalog: Catalog, keys: list[tuple[int, str]], probes: list[_Probe]
) -> Iterator[dict[_Kind, set[str]]]:
    """For each key that has partners in the folders beside its own: their kinds and fields."""
    for shard, above, folder, below in probes:
        found = {
            _Kind(name, ""): fields
            for name in (folder, *_TARGETS)
            if (fields := _fields_of(catalog, shard, "/".join([*above, name, below])))
        }
        if len(found) > 1:
            yield found
    # An ending is only known from the file that has it, so these are followed to their images.
    homes = Counter(
        (len(probe.above), _Kind(probe.folder, ending))
        for probe in probes
        for _, ending in _cuts(probe.below)
    )
    shared = [home for home, n in homes.most_common(_MOST_HOMES) if 2 * n > len(probes)]
    for (shard, key), (depth, image) in product(keys, shared):
        names = key.split("/")
        if depth + 1 >= len(names) or names[depth] == image.folder:
            continue
        for stem, ending in _cuts("/".join([*names[:depth], image.folder, *names[depth + 1 :]])):
            is_target = _TARGET_WORD.search(f"{names[depth]}/{ending}")
            if is_target and (fields := _fields_of(catalog, shard, stem + image.ending)):
                if ending != image.ending or not ending:  # else it is a part of the key
                    target = _Kind(names[depth], ending)
                    yield {image: fields, target: _fields_of(catalog, shard, key)}
                break


def _parallel_folders(
    catalog: Catalog, keys: list[tuple[int, str]], probes: list[_Probe]
) -> list[str]:
    """As `images/7.png` and `masks/7.png` or `masks/7_mask.png`, in one shard."""
    pairs = list(_pairs(catalog, keys, probes))
    if not pairs or 4 * len(pairs) < len(probes):
        return []
    kinds = {kind: fields for pair in pairs for kind, fields in pair.items()}
    is_in_subsets = len({probe.above for probe in probes}) > 1 or any(
        SPLIT_NAMES.fullmatch(name.lower()) for probe in probes for name in probe.above[-1:]
    )
    start = "(?P<subset>[^/]+)/" if is_in_subsets and all(p.above for p in probes) else ""
    folders = _any_of(kind.folder for kind in kinds)
    endings = sorted(kind.ending for kind in kinds if kind.ending)
    named = [(kind.ending, field) for kind, fields in kinds.items() for field in fields]
    if not endings:
        pattern = rf"{start}(?P<field>{folders})/(?P<key>.+)\."
    elif len(set(named)) == len(named):
        pattern = f"{start}(?:{folders})/{_named_by(endings)}"
    else:  # only their folders tell some of the files apart
        pattern = rf"{start}(?P<field>{folders})/(?P<key>.+?)(?:{_any_of(endings)})?\.[^./]+$"
    names = " and ".join(dict.fromkeys(f"{kind.folder}/" for kind in kinds))
    return [_pairing_hint(f"files in {names}", endings, pattern)]


def _marked_names(catalog: Catalog, keys: list[tuple[int, str]]) -> list[str]:
    """As `7.png` and `7_mask.png`, in one folder."""
    endings = [
        ending
        for shard, key in keys
        for stem, ending in _cuts(key)
        if _TARGET_WORD.search(ending) and _fields_of(catalog, shard, stem)
    ]
    if not endings or 4 * len(endings) < len(keys):
        return []
    return [_pairing_hint("files", endings, _named_by(sorted(endings)))]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, dict.fromkeys(texts)))


def _named_by(endings: list[str]) -> str:
    """A pattern by which `7.png` and `7_mask.png` are the fields `png` and `mask.png` of `7`."""
    words = _any_of(ending[1:] for ending in endings)
    return rf"(?P<key>.+?)(?:[_-](?P<field>{words}))?\.[^./]+$"


def _pairing_hint(files: str, endings: list[str], pattern: str) -> str:
    but_for = f" up to an ending such as {endings[0]}" if endings else ""
    return (
        f"{files} share their names{but_for}, but are separate samples. To pair them, index with "
        f"--key {shlex.quote(pattern)}"
    )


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


def join_hints(catalog: Catalog) -> list[str]:
    """As Lhotse's `recording.0.tar` and `features.0.tar`, with other fields for the same keys."""
    if catalog.shard_count < 2 or len(catalog.fields) < 2:
        return []
    if min(catalog.fields.values()) == len(catalog):  # all samples have the same fields
        return []
    rows = catalog.shards()
    series = [_DIGITS.sub("0", row.name) for row in rows]
    keys = _some_keys(catalog) if len(set(series)) > 1 else []
    pairs = []
    for _, key in keys:
        places = sorted(catalog.with_key(key))
        if len({series[shard] for shard, _ in places}) < len(places):
            return []  # a key that repeats within a series cannot be joined by
        fields = {shard: _fields_at(catalog, shard, row) for shard, row in places if places[1:]}
        pairs += [
            (rows[one], rows[other], fields[one] & fields[other])
            for one, other in islice(pairwise(fields), 1)
            if fields[one] - fields[other] and fields[other] - fields[one]
        ]
    if 2 * len(pairs) <= len(keys):
        return []
    one, other, common = pairs[0]
    prefix = f", prefix={_LETTERS.findall(other.name + 'x')[0] + '_'!r}" if common else ""
    left, right = _series_glob(catalog, one, other), _series_glob(catalog, other, one)
    return [
        f"{one.name} and {other.name} hold different fields for the same keys, but as separate "
        f"samples. To pair them, open each set by itself: "
        f"IndexedShardDataset({left!r}).join({right!r}{prefix})"
    ]


def _series_glob(catalog: Catalog, row: ShardRow, other: ShardRow) -> str:
    """For the shards whose names differ from this one's only in their numbers, and not `other`."""
    pattern = _DIGITS.sub("[0-9]*", glob.escape(row.name))
    if fnmatchcase(other.name, pattern):
        pattern = re.sub("[0-9]", "[0-9]", glob.escape(row.name))
    return glob.escape(public(catalog.location(row)).removesuffix(row.name)) + pattern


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
    is_plain = field.kind == Kind.JSON or _ID_DTYPES.fullmatch(field.dtype)
    return bool(is_named and is_plain and not field.shape)
