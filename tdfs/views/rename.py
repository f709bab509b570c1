"""`rename` and `to_tuple`: the views that only move fields about."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from indexer.batch import Batch
from indexer.schema import FieldName
from tdfs.batches.columns import (
    Choice,
    Name,
    alternatives,
    as_tuples,
    moved,
    paths_of,
    top_branches,
    with_fields,
    without,
)
from tdfs.views.base import FieldInfo, Request, View, ViewSchema


class Rename(View):
    """Gives fields new names. With `keep`, the other fields stay."""

    def __init__(self, parent: View, choices: Mapping[str, Choice], keep: bool) -> None:
        if not isinstance(keep, bool):
            raise TypeError(f"keep says whether the other fields stay; it cannot be {keep!r}")
        super().__init__(parent)
        self.name, self._keep = f"rename({', '.join(choices)})", keep
        self._names = {new: alternatives(choice) for new, choice in choices.items()}
        self._gone = [*paths_of(chain(*self._names.values())), *((new,) for new in choices)]

    @property
    def schema(self) -> ViewSchema | None:
        before = self.parent.schema
        if before is None:
            return None
        kept = (n for n in before if self._keep and not any(_is_in(n, p) for p in self._gone))
        after = {name: before[name] for name in kept}
        for new, names in self._names.items():
            # A field that the schema lacks is the key, or is inside a value such as JSON.
            after |= dict(_moved_fields(before, names, new)) or {(new,): FieldInfo()}
        return after

    def take(self, request: Request) -> Batch:
        wanted = self._names
        if request.fields is not None and self.parent.schema is not None:
            tops = {name[0] for name in request.fields}
            wanted = {new: names for new, names in wanted.items() if new in tops}
            old = self.parent.fields_for(chain(*wanted.values()))
            request = request._replace(fields=request.fields | old)
        batch = self.parent.take(request)
        with self.naming_samples(request.numbers):
            batch = with_fields(batch, chain(*wanted.values()))
            new = [moved(batch, names, (name,)) for name, names in wanted.items()]
        kept = without(batch, self._gone) if self._keep else top_branches(batch)
        return Batch(len(batch), [*kept, *chain(*new)])


class ToTuple(View):
    """Makes each sample a tuple of some of its fields."""

    def __init__(self, parent: View, choices: Sequence[Choice]) -> None:
        if len(choices) == 1 and isinstance(choices[0], str):
            choices = choices[0].split()
        if not choices:
            raise TypeError("to_tuple needs at least one field")
        super().__init__(parent)
        self.name = f"to_tuple({', '.join(map(repr, choices))})"
        self._names = list(map(alternatives, choices))

    @property
    def schema(self) -> None:
        return None

    def take(self, request: Request) -> Batch:
        batch = self.parent.take(request._replace(fields=None))
        if not len(batch):
            return batch
        with self.naming_samples(request.numbers):
            return as_tuples(with_fields(batch, chain(*self._names)), self._names)


def _moved_fields(
    schema: ViewSchema, names: Sequence[Name], new: str
) -> Iterator[tuple[FieldName, FieldInfo]]:
    """Those of the first of `names` come last, and so count."""
    for path in reversed(paths_of(names)):
        yield from (((new, *n[len(path) :]), info) for n, info in schema.items() if _is_in(n, path))


def _is_in(name: FieldName, path: FieldName) -> bool:
    return name[: len(path)] == path
