"""What an index holds, in totals."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.decoders.stored_value import describe
from indexer.formats.grouping import INNER_ENDINGS
from indexer.reading.columns import column_advice
from indexer.records import Layout
from indexer.schema import ANY_LENGTH, Field, FieldName, Kind
from indexer.units import counted

_FLOOD_OF_FIELDS = 10
_RARE_SHARE = 0.1
_NAMED_SHARDS = 4
_IDENTICAL = "shards that look identical to an earlier one"
_UNCOMMON = "samples whose fields differ from the most common set"


@dataclass
class FieldSummary:
    """One field over all the samples that have it."""

    name: FieldName
    dtype: str | None  # None where only decoding would tell
    shape: list[int | None] | None  # None for a dimension that varies
    samples: int


@dataclass
class Summary:
    """What `tdfs info` prints."""

    samples: int
    shards: int
    bytes: int
    members: int
    formats: dict[str, int]
    fields: list[FieldSummary]
    columns: dict[str, str]
    oddities: dict[str, int]
    skipped: dict[str, str]
    advice: list[str]
    oddity_shards: dict[str, list[str]]  # the first few that each oddity is in

    @property
    def outside_samples(self) -> dict[str, int]:
        """The oddities that count members which belong to no sample."""
        endings = ("in no sample", "left out")
        return {words: n for words, n in self.oddities.items() if words.endswith(endings)}


def summarise(catalog: Catalog) -> Summary:
    rows = catalog.shards()
    good = [row for row in rows if row.error is None]
    oddities: Counter[str] = Counter()
    places: dict[str, list[str]] = {}
    for row in good:
        for oddity, count in row.oddity_counts().items():
            oddities[oddity] += count
            places.setdefault(oddity, []).append(row.name)
    if twins := _identical_shards(good):
        oddities[_IDENTICAL] = sum(len(names) - 1 for names in twins)
        places[_IDENTICAL] = [name for names in twins for name in names]
    if unlike := _uncommon_layouts(catalog):
        oddities[_UNCOMMON] = sum(unlike.values())
        places[_UNCOMMON] = list(islice(_users(catalog, rows, unlike), _NAMED_SHARDS))
    fields = _summarise_fields(catalog)
    wrappers = {row.name.removesuffix(f"/{m.path}") for row in rows if (m := row.as_member)}
    listed = [row for row in good if row.samples or row.name not in wrappers]
    return Summary(
        samples=len(catalog),
        shards=len(listed),
        bytes=sum(row.size for row in good if not row.inside),
        members=sum(row.members for row in good),
        formats=dict(Counter(row.format for row in listed)),
        fields=fields,
        columns=catalog.columns,
        oddities=dict(oddities),
        skipped={row.name: row.error for row in rows if row.error is not None},
        advice=advice(catalog),
        oddity_shards={oddity: names[:_NAMED_SHARDS] for oddity, names in places.items()},
    )


def _summarise_fields(catalog: Catalog) -> list[FieldSummary]:
    variants: dict[FieldName, list[Field]] = {}
    for field in catalog.fields:
        if not field.is_branch:
            variants.setdefault(field.name, []).append(field)
    summaries = []
    for name, fields in sorted(variants.items()):
        # A field of a lazy stack is in a sample once for each member.
        by_path: Counter[tuple[str | int, ...]] = Counter()
        for field in fields:
            by_path[field.path] += catalog.fields[field]
        samples = by_path.pop(name, 0) + max(by_path.values(), default=0)
        dtypes, shapes = zip(*map(describe, fields), strict=True)
        dtype = " | ".join(sorted(set(filter(None, dtypes)))) or None
        shape = _common_shape([shape for shape in shapes if shape is not None])
        summaries.append(FieldSummary(name, dtype, shape, samples))
    return summaries


def _common_shape(shapes: list[tuple[int, ...]]) -> list[int | None] | None:
    if len(set(map(len, shapes))) != 1:
        return None
    return [
        dims[0] if len(set(dims)) == 1 and dims[0] != ANY_LENGTH else None
        for dims in zip(*shapes, strict=True)
    ]


def _identical_shards(rows: list[ShardRow]) -> list[list[str]]:
    """Groups of names, by size and sampled blocks."""
    alike: dict[tuple[int, bytes], list[str]] = {}
    for row in rows:
        if row.samples and not row.is_loose:
            alike.setdefault((row.size, row.fingerprint), []).append(row.name)
    return [names for names in alike.values() if len(names) > 1]


def _uncommon_layouts(catalog: Catalog) -> dict[int, int]:
    """With their numbers of samples, among those of tars and zips."""
    alike: dict[frozenset[Field], dict[int, int]] = {}
    for layout, samples in catalog.samples_by_layout().items():
        fields = frozenset(part.field for part in catalog.layout(layout) if part.field)
        if all(field.kind == Kind.FILE for field in fields):
            alike.setdefault(fields, {})[layout] = samples
    rarer = sorted(alike.values(), key=lambda uses: -sum(uses.values()))[1:]
    return {layout: samples for uses in rarer for layout, samples in uses.items()}


def _users(catalog: Catalog, rows: list[ShardRow], layouts: dict[int, int]) -> Iterator[str]:
    for number, row in enumerate(rows):
        if row.samples and any(layout in layouts for layout in catalog.sample_layouts(number)):
            yield row.name


def advice(catalog: Catalog) -> list[str]:
    """Warnings that the samples or the columns are likely not what the user meant."""
    options = catalog.options
    files = {f.name[0]: n for f, n in catalog.fields.items() if f.kind == Kind.FILE}
    archives = sum(n for name, n in files.items() if f".{name}".endswith(INNER_ENDINGS))
    found = []
    if options.key and not len(catalog):
        pattern = shlex.quote(options.key)
        found.append(f"--key {pattern} matches no member's path, so there are no samples")
    if options.key_field and all(field.kind == Kind.FILE for field in catalog.fields):
        found.append("--key-field is for shards of rows; for tars and zips there is --key")
    if archives and 2 * archives >= sum(files.values()) and not (options.recursive or options.key):
        found.append("the samples are archives. To read what is in them, index with --recursive")
    return found + ([] if options.key else _about_dotted_names(catalog)) + column_advice(catalog)


def _about_dotted_names(catalog: Catalog) -> list[str]:
    """Names with dots of their own show as many dotted fields that share a few extensions."""
    dotted = {
        field.name[0]: samples
        for field, samples in catalog.fields.items()
        if field.kind == Kind.FILE and "." in field.name[0]
    }
    most = min(max(1, _RARE_SHARE * len(catalog)), len(catalog) - 1)
    # `cat.1.jpg` and `dog.1.jpg` make few samples, which all have the same numbered fields.
    is_swamped = len(dotted) > len(catalog)
    rare = [name for name, n in dotted.items() if n <= most or (is_swamped and name[0].isdigit())]
    if len(rare) < _FLOOD_OF_FIELDS or _splitting_last_would_part(catalog, set(rare)):
        return []
    return [
        f"{counted(len(rare), 'field')} look like parts of names, such as {rare[0]!r} and "
        f"{rare[-1]!r}. If the file names have dots of their own, index with --split last."
    ]


def _splitting_last_would_part(catalog: Catalog, rare: set[str]) -> bool:
    """Whether most samples with such fields are like `doc.json`, `doc.0.jpg` and `doc.1.jpg`."""
    votes: Counter[bool] = Counter()
    for layout, samples in catalog.samples_by_layout().items():
        names = _field_names(catalog.layout(layout))
        if not rare.isdisjoint(names):
            plain = {name for name in names if "." not in name}
            votes[bool(plain - {name.rpartition(".")[2] for name in names - plain})] += samples
    return votes[True] > votes[False]


def _field_names(layout: Layout) -> set[str]:
    return {part.field.name[0] for part in layout if part.field and part.field.name}
