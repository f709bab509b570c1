"""The keys that `nested=True` gives to fields with dots or slashes in their names."""

from collections import Counter
from collections.abc import Iterable

from indexer.errors import QueryError
from indexer.schema import Field, FieldName, Kind


def nested_names(fields: Iterable[Field]) -> dict[FieldName, FieldName]:
    """By stored name. A member loses its extension, unless two would then clash."""
    full, short = {}, {}
    for field in fields:
        if field.is_flat:
            name = ".".join(field.name)
            if field.slashes_nest:  # as TFRecord's `image/encoded`
                name = name.replace("/", ".")
            full[field.name] = short[field.name] = tuple(name.split("."))
            if field.kind == Kind.FILE:
                stem = name.removesuffix(".gz").rpartition(".")[0]
                short[field.name] = tuple(stem.split(".")) if stem else field.name
    clashing = _clashing(short)
    return {name: full[name] if name in clashing else short[name] for name in short}


def check_distinct(names: dict[FieldName, FieldName]) -> None:
    if clashing := _clashing(names):
        listed = ", ".join(sorted("/".join(name) for name in clashing)[:10])
        raise QueryError(
            f"with nested=True the fields {listed} would share a key; leave some out with fields="
        )


def _clashing(names: dict[FieldName, FieldName]) -> set[FieldName]:
    """The fields whose key is another's too, or is a folder of another's."""
    uses = Counter(key[:length] for key in names.values() for length in range(1, len(key) + 1))
    return {name for name, key in names.items() if uses[key] > 1}
