"""What an index holds, in totals."""

import json
from collections import Counter
from dataclasses import dataclass

from indexer.database.catalog import Catalog
from indexer.layout import Encoding, Field, FieldName
from indexer.units import counted

_FLOOD_OF_FIELDS = 10
_RARE_SHARE = 0.1


@dataclass
class FieldSummary:
    name: FieldName
    dtype: str | None  # None where only decoding would tell
    shape: list[int | None] | None  # None for a dimension that varies
    samples: int


@dataclass
class Summary:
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
    rows = list(catalog.database.shard_rows().values())
    good = [row for row in rows if row.error is None]
    oddities: Counter[str] = Counter()
    for row in good:
        oddities.update(json.loads(row.oddities))
    if unlike := _samples_with_other_fields(catalog):
        oddities["samples whose fields differ from the most common set"] = unlike
    fields = _summarise_fields(catalog)
    return Summary(
        samples=len(catalog),
        shards=len(good),
        bytes=sum(row.size for row in good),
        members=sum(row.members for row in good),
        formats=dict(Counter(row.format for row in good)),
        fields=fields,
        columns=catalog.database.options.columns,
        oddities=dict(oddities),
        skipped={row.name: row.error for row in rows if row.error is not None},
        advice=advice(catalog),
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
        dtypes = " | ".join(sorted(set(filter(None, map(_dtype, fields)))))
        summaries.append(FieldSummary(name, dtypes or None, _shape(fields), samples))
    return summaries


def _dtype(field: Field) -> str | None:
    if field.encoding in (Encoding.TENSOR, Encoding.NESTED, Encoding.MDS):
        return field.dtype
    if field.encoding is Encoding.FILE:
        return None
    return "pickle" if field.encoding.startswith("pickle") else str(field.encoding)


def _shape(fields: list[Field]) -> list[int | None] | None:
    shapes = [field.shape for field in fields if field.encoding is Encoding.TENSOR]
    if len(set(map(len, shapes))) != 1:
        return None
    return [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)]


def _samples_with_other_fields(catalog: Catalog) -> int:
    """Among the samples of tars and zips."""
    ((total, commonest),) = catalog.database.rows(
        """
        SELECT sum(samples), max(samples) FROM (
            SELECT sum(samples) AS samples FROM (
                SELECT sum(u.samples) AS samples, (
                    SELECT group_concat(field) FROM
                        (SELECT field FROM parts WHERE layout = u.layout ORDER BY field)
                ) AS fields
                FROM layout_uses AS u JOIN shard_files AS s ON s.id = u.shard
                WHERE s.format IN ('tar', 'zip') GROUP BY u.layout
            ) GROUP BY fields
        )
        """
    )
    return int((total or 0) - (commonest or 0))


def advice(catalog: Catalog) -> list[str]:
    return [*_about_dotted_names(catalog), *_about_empty_columns(catalog)]


def _about_empty_columns(catalog: Catalog) -> list[str]:
    database = catalog.database
    return [
        f"no sample has a value for the column {name}={spec}"
        for number, (name, spec) in enumerate(database.options.columns.items())
        if len(catalog)
        and not database.rows(f"SELECT 1 FROM column_values WHERE c{number} IS NOT NULL LIMIT 1")
    ]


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
