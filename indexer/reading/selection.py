"""Which stored fields a `fields=` argument means."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from indexer.errors import QueryError
from indexer.layout import Field, FieldName
from indexer.reading.spans import Selection

Fields: TypeAlias = str | Iterable[str | tuple[str, ...]]

KEY_FIELD = "__key__"
_LISTED_IN_ERRORS = 20


def select(
    known: Iterable[Field], fields: Fields | None, renamed: Mapping[FieldName, FieldName] = {}
) -> Selection:
    """A name picks a field or a whole subtree, by its stored name or the one in `renamed`."""
    if fields is None:
        return None
    names = {field.name for field in known if field.name}
    chosen: set[FieldName] = set()
    for wanted in [fields] if isinstance(fields, str) else fields:
        forms = (
            [(wanted,), tuple(wanted.split("/"))] if isinstance(wanted, str) else [tuple(wanted)]
        )
        for form in forms:
            if found := {
                n for n in names if form in (n[: len(form)], renamed.get(n, n)[: len(form)])
            }:
                chosen |= found
                break
        else:
            if wanted != KEY_FIELD:
                raise _unknown("/".join(forms[0]), {renamed.get(name, name) for name in names})
    return frozenset(chosen)


def _unknown(wanted: str, names: set[FieldName]) -> QueryError:
    known = sorted(map("/".join, names))
    close = difflib.get_close_matches(wanted.lower(), known[:1000], n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    more = ", ..." if len(known) > _LISTED_IN_ERRORS else ""
    listed = ", ".join(known[:_LISTED_IN_ERRORS])
    return QueryError(f"no sample has a field {wanted!r}.{hint} The fields are: {listed}{more}")
