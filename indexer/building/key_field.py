"""`--key-field`: rows that are known by one of their fields, and not by SHARD/ROW."""

import numpy as np

from indexer.building.columns import scanned_column
from indexer.database.rows import ValueKind
from indexer.errors import QueryError
from indexer.formats.offset_tables import OffsetScan, Records
from indexer.names import stored_keys, to_text
from indexer.storage.stream import Stream


def give_keys(stream: Stream, contents: OffsetScan, field: str) -> None:
    """Rows that lie in a grid get records with no parts, to hold their keys."""
    values, kinds = scanned_column(stream, contents, field)
    if kinds.keys() - {ValueKind.NUMBER} == {ValueKind.LARGE_INTEGER}:
        values = [int(value) if isinstance(value, str) else value for value in values]
    for row, value in enumerate(values):
        if not isinstance(value, int | str | bytes) or value in ("", b""):
            what = (
                _fields(contents) if value is None else f"it is {value!r}, not text or an integer"
            )
            cause = f"--key-field {field} gives no key: {what}"
            raise QueryError(cause, shard=stream.name, row=row)
    keys, aliases = stored_keys([to_text(v) if isinstance(v, bytes) else str(v) for v in values])
    if not contents.records or contents.records[0].first_row:
        layouts, counts = np.full(len(keys), contents.add_layout(())), np.zeros(len(keys), np.int64)
        contents.add_records(Records(0, layouts, counts, np.zeros((0, 2), np.int64)))
        contents.records.sort(key=lambda records: records.first_row)
    contents.records[0] = contents.records[0]._replace(keys=keys, aliases=aliases)


def _fields(contents: OffsetScan) -> str:
    fields = (
        part.field for layout in +contents.samples_by_layout for part in contents.layouts[layout]
    )
    names = dict.fromkeys("/".join(field.name) for field in fields if field and not field.is_branch)
    return f"it has no such value. The fields are {', '.join(list(names)[:20])}"
