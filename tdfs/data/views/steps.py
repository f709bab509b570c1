"""What `map`, `map_dict`, `map_batches`, `rename` and `to_tuple` do to a batch of samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tensordict import NonTensorStack, TensorDict, TensorDictBase

from indexer.errors import QueryError
from indexer.layout import KEY_FIELD
from tdfs.data.collation import FieldTuple, collate, collate_field
from tdfs.data.samples import LazyBatch, Samples
from tdfs.data.spawning import NamedFunction, name_of
from tdfs.data.views import fields
from tdfs.data.views.fields import Choice, FieldError, Name
from tdfs.data.views.unbatching import Unbatched

Function: TypeAlias = Callable[[Any], Any]
Describe: TypeAlias = Callable[[int], str]  # the shard and key at a position in the batch


class Step(ABC):
    """Has a name for errors, and the functions that the user gave it."""

    def __init__(self, name: str, functions: Sequence[NamedFunction] = ()) -> None:
        self.name, self.functions = name, functions
        for place, function in functions:
            if not callable(function):
                raise TypeError(f"{place} needs a function, not {function!r:.80}")

    @abstractmethod
    def apply(self, samples: Samples, describe: Describe) -> Samples: ...


class SampleStep(Step):
    def apply(self, samples: Samples, describe: Describe) -> Samples:
        numbered = enumerate(samples.one_by_one())
        return Samples(self.edit_at(sample, at, describe) for at, sample in numbered)

    def edit_at(self, sample: Any, position: int, describe: Describe) -> Any:
        try:
            return self.edit(sample)
        except FieldError as error:
            raise QueryError(f"{describe(position)}: {self.name}: {error}") from None
        except Exception as error:
            error.add_note(f"in {self.name}, on {describe(position)}")
            raise

    @abstractmethod
    def edit(self, sample: Any) -> Any: ...


class Map(SampleStep):
    def __init__(self, function: Function) -> None:
        super().__init__(f"map({name_of(function)})", [("map", function)])
        self._function = function

    def edit(self, sample: Any) -> Any:
        key = sample[KEY_FIELD] if _has_key(sample) else None
        result = self._function(sample)
        if result is None:
            raise FieldError("it gave None; a view cannot drop samples here, but `where` can")
        if key is None or not isinstance(result, dict | TensorDictBase) or _has_key(result):
            return result
        return fields.replaced(result, (), {KEY_FIELD: fields.to_stored(result, key)})


class MapDict(SampleStep):
    def __init__(self, functions: Mapping[str, Function]) -> None:
        if not functions:
            raise TypeError("map_dict needs a function for at least one field")
        named = [(f"map_dict({name}=)", function) for name, function in functions.items()]
        super().__init__(f"map_dict({', '.join(functions)})", named)
        self._by_field = functions

    def edit(self, sample: Any) -> Any:
        new = {}
        for name, function in self._by_field.items():
            key = fields.keys_in(sample, [name])[0]
            new[key] = fields.to_stored(sample, function(sample[key]))
        return fields.replaced(sample, (), new)


class MapBatches(Step):
    def __init__(self, function: Function) -> None:
        super().__init__(f"map_batches({name_of(function)})", [("map_batches", function)])
        self._function = function

    def apply(self, samples: Samples, describe: Describe) -> Samples:
        count, batch = len(samples), collate(samples)
        if not count:
            return samples
        try:
            result = self._function(batch)
        except Exception as error:
            error.add_note(f"in {self.name}, on the batch that starts with {describe(0)}")
            raise
        if result is None:
            raise TypeError(f"{self.name} gave None; it must return the batch")
        return Samples(batch=Unbatched(result, count, self.name))


class Rearrangement(SampleStep):
    """Only moves fields about, so it can work on a dense batch without building its samples."""

    def apply(self, samples: Samples, describe: Describe) -> Samples:
        batch = samples.untouched_batch(harmless_looks=0)
        if batch is None:
            return super().apply(samples, describe)
        return Samples(batch=_Rearranged(batch, self, describe))

    @abstractmethod
    def edit_batch(self, batch: TensorDict) -> Any:
        """What collating the edited samples would give."""


class Rename(Rearrangement):
    def __init__(self, choices: Mapping[str, Choice], keep: bool) -> None:
        if not isinstance(keep, bool):
            raise TypeError(f"keep says whether the other fields stay; it cannot be {keep!r}")
        super().__init__(f"rename({', '.join(choices)})")
        self._names = {new: fields.alternatives(choice) for new, choice in choices.items()}
        self._keep = keep

    def edit(self, sample: Any) -> Any:
        found = {new: fields.keys_in(sample, names) for new, names in self._names.items()}
        old = [key for keys in found.values() for key in keys] if self._keep else [*sample.keys()]
        entries: dict[Name, Any] = {
            new: fields.get_stored(sample, keys[0]) for new, keys in found.items()
        }
        return fields.replaced(sample, old, entries)

    def edit_batch(self, batch: TensorDict) -> Any:
        return self.edit(batch)


class ToTuple(Rearrangement):
    def __init__(self, choices: Sequence[Choice]) -> None:
        if len(choices) == 1 and isinstance(choices[0], str):
            choices = choices[0].split()
        if not choices:
            raise TypeError("to_tuple needs at least one field")
        super().__init__(f"to_tuple({', '.join(map(repr, choices))})")
        self._names = list(map(fields.alternatives, choices))

    def edit(self, sample: Any) -> Any:
        return FieldTuple(sample[key] for key in self._keys(sample))

    def edit_batch(self, batch: TensorDict) -> Any:
        return [_column(batch.get(key)) for key in self._keys(batch)]

    def _keys(self, sample: Any) -> list[Name]:
        return [fields.keys_in(sample, names)[0] for names in self._names]


def takes_samples_one_by_one(steps: Sequence[Step], afterwards: bool) -> bool:
    """Whether the first to look at the samples takes them one by one."""
    first = next((step for step in steps if not isinstance(step, Rearrangement)), None)
    return afterwards if first is None else isinstance(first, SampleStep)


class _Rearranged:
    def __init__(self, batch: LazyBatch, step: Rearrangement, describe: Describe) -> None:
        self._batch, self._step, self._describe = batch, step, describe

    def __len__(self) -> int:
        return len(self._batch)

    def sample(self, position: int) -> Any:
        return self._step.edit_at(self._batch.sample(position), position, self._describe)

    def collated(self) -> Any:
        batch = self._batch.collated()
        if type(batch) is not TensorDict:
            return None
        try:
            return self._step.edit_batch(batch)
        except FieldError:
            return None  # it is raised again for a sample, with that sample's key


def _column(entry: Any) -> Any:
    return collate_field(entry.tolist()) if isinstance(entry, NonTensorStack) else entry


def _has_key(sample: Any) -> bool:
    return isinstance(sample, Mapping) and KEY_FIELD in sample.keys()  # noqa: SIM118
