"""What an index holds, in totals."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from indexer.codecs import codec_of
from indexer.database.catalog import Catalog
from indexer.database.rows import ShardRow
from indexer.layout import Encoding, Field, FieldName
from indexer.oddities import Oddity
from indexer.reading.column_arrays import column_advice
from indexer.units import counted

_FLOOD_OF_FIELDS = 10
_RARE_SHARE = 0.1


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


def summarise(catalog: Catalog) -> Summary:
    rows = catalog.shards()
    good = [row for row in rows if row.error is None]
    oddities = total_oddities(good)
    if unlike := _samples_with_other_fields(catalog):
        oddities[Oddity.UNCOMMON_FIELDS] = unlike
    fields = _summarise_fields(catalog)
    return Summary(
        samples=len(catalog),
        shards=len(good),
        bytes=sum(row.size for row in good),
        members=sum(row.members for row in good),
        formats=dict(Counter(row.format for row in good)),
        fields=fields,
        columns=catalog.options.columns,
        oddities={oddity.value: count for oddity, count in oddities.items()},
        skipped={row.name: row.error for row in rows if row.error is not None},
        advice=advice(catalog),
    )


def total_oddities(rows: Iterable[ShardRow]) -> Counter[Oddity]:
    total: Counter[Oddity] = Counter()
    for row in rows:
        total.update(row.oddity_counts())
    return total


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
        dtypes, shapes = zip(*(codec_of(field).describe(field) for field in fields), strict=True)
        dtype = " | ".join(sorted(set(filter(None, dtypes)))) or None
        shape = _common_shape([shape for shape in shapes if shape is not None])
        summaries.append(FieldSummary(name, dtype, shape, samples))
    return summaries


def _common_shape(shapes: list[tuple[int, ...]]) -> list[int | None] | None:
    if len(set(map(len, shapes))) != 1:
        return None
    return [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)]


def _samples_with_other_fields(catalog: Catalog) -> int:
    """Among the samples of tars and zips."""
    counts: Counter[frozenset[Field]] = Counter()
    for layout, samples in catalog.samples_by_layout().items():
        fields = frozenset(part.field for part in catalog.layout(layout) if part.field)
        if all(field.encoding is Encoding.FILE for field in fields):
            counts[fields] += samples
    return counts.total() - max(counts.values(), default=0)


def advice(catalog: Catalog) -> list[str]:
    return [*_about_dotted_names(catalog), *column_advice(catalog)]


def _about_dotted_names(catalog: Catalog) -> list[str]:
    """Names with dots of their own show as many dotted fields that share a few extensions."""
    dotted = {
        field.name[0]: samples
        for field, samples in catalog.fields.items()
        if field.encoding is Encoding.FILE and "." in field.name[0]
    }
    most = min(max(1, _RARE_SHARE * len(catalog)), len(catalog) - 1)
    # `cat.1.jpg` and `dog.1.jpg` make few samples, which all have the same numbered fields.
    is_swamped = len(dotted) > len(catalog)
    rare = [name for name, n in dotted.items() if n <= most or (is_swamped and name[0].isdigit())]
    if len(rare) < _FLOOD_OF_FIELDS:
        return []
    return [
        f"{counted(len(rare), 'field')} look like parts of names, such as {rare[0]!r} and "
        f"{rare[-1]!r}. If the file names have dots of their own, index with --split last."
    ]
