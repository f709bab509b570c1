"""The fields that samples have, and how users name them."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.errors import QueryError

Integers: TypeAlias = NDArray[np.int64]
FieldName: TypeAlias = tuple[str, ...]
Fields: TypeAlias = str | Iterable[str | tuple[str, ...]]  # as users name them
Selection: TypeAlias = frozenset[FieldName] | None  # None for all

KEY_FIELD = "__key__"  # holds a sample's key beside its fields
ANY_LENGTH = -1  # in a shape
EXACT_IN_A_FLOAT = 1 << 53  # float64 holds every integer up to this
NOT_LEARNED = -100  # the label that PyTorch's losses pass over
PER_STEP = ("step",)  # the `dim_names` of a field that has a value for each step of an episode
ANY_BYTES = "any"  # the dtype of bytes that may be text or a file, since their format does not say

_LISTED_IN_ERRORS = 20


class Kind:
    """The kinds of field that any format may have. A format adds one by giving it a `Decoder`."""

    FILE = "file"  # bytes, understood by the extension in the field's name
    MEDIA = "media"  # the bytes of a file with no name; `dtype` is image, audio, video or pdf
    CAMERA = "camera"  # an image that is in no file of its own, as a `CameraFrame`
    TEXT = "text"  # UTF-8 bytes, which are parsed if `dtype` is json
    BYTES = "bytes"
    NUMBERS = "numbers"  # of `dtype` and `shape`, in which a length may be `ANY_LENGTH`
    TENSOR = "tensor"  # the same, as a leaf of a TensorDict
    TOKENS = "tokens"  # a list of integers that are stored as `dtype`, and are given as int64
    VALUE = "value"  # Python values that need no decoding, such as dates; see `Field.inner`
    KEY = "key"  # a sample's key, as `str`
    NODE = "node"  # no value: a TensorDict whose batch size is `shape`
    STACK = "stack"  # no value: a lazy stack along dimension `shape[0]`

    FEATURE = "feature"  # a list in a TFRecord; with no shape if each record has one value
    MDS = "mds"  # an MDS column; `dtype` holds its MDS encoding

    # The other values that a TensorDict holds.
    NESTED = "nested"  # a nested tensor; `shape` is the rank, then each component's shape
    JSON = "json"  # a non-tensor value; `shape` is the batch dimensions it is stacked along
    PICKLE = "pickle"  # the same, pickled
    PICKLED_DATA = "pickled-data"  # a pickled dict with the value under "data"
    PICKLED_ROWS = "pickled-rows"  # a pickled list with one value per row of the shard
    LOST = "lost"  # a value that cannot be recovered; `dtype` says why


_IN_TENSORDICTS = frozenset(
    {Kind.TENSOR, Kind.NODE, Kind.STACK, Kind.NESTED, Kind.JSON, Kind.LOST}
    | {Kind.PICKLE, Kind.PICKLED_DATA, Kind.PICKLED_ROWS}
)


class Field(NamedTuple):
    """One value of a sample. An integer in `path` picks a member of a lazy stack."""

    path: tuple[str | int, ...]
    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    dim_names: tuple[str | None, ...] = ()

    @property
    def name(self) -> FieldName:
        """The nested key that users know the field by."""
        return tuple(step for step in self.path if isinstance(step, str))

    @property
    def is_branch(self) -> bool:
        return self.kind in (Kind.NODE, Kind.STACK)

    @property
    def extension(self) -> str:
        """What says how a file is decoded: its last dotted part, before any `.gz`."""
        if self.kind != Kind.FILE:
            return ""
        return self.name[-1].removesuffix(".gz").rpartition(".")[2]

    @property
    def is_gzipped(self) -> bool:
        return self.kind == Kind.FILE and self.name[-1].endswith(".gz")

    @property
    def is_flat(self) -> bool:
        """Whether it is no TensorDict's: its bytes are its own, and dots may stand for nesting."""
        return self.kind not in _IN_TENSORDICTS

    @property
    def slashes_nest(self) -> bool:
        """Whether a name such as `image/encoded` is meant as a path, as it is in a table."""
        return self.is_flat and self.kind not in (Kind.FILE, Kind.MDS)

    @property
    def inner(self) -> list["Field"]:
        """The files and JSON that a value's lists and dicts hold, as its `dtype` lists them."""
        listed = json.loads(self.dtype) if self.kind == Kind.VALUE and self.dtype else []
        return [Field((*self.path, *keys), kind, dtype) for keys, kind, dtype in listed]

    @classmethod
    def from_json(cls, text: str) -> "Field":
        path, kind, dtype, shape, dim_names = json.loads(text)
        return cls(tuple(path), kind, dtype, tuple(shape), tuple(dim_names))


KEY = Field((KEY_FIELD,), Kind.KEY)


@dataclass(frozen=True)
class Schema:
    """The fields of an index. One name has several if shards disagree about its type or shape.

    Attributes:
        fields: How many samples have each.
        classes: For a label, each list of names that its numbers have, and a shard that says so.
    """

    fields: Mapping[Field, int]
    classes: Mapping[FieldName, Mapping[tuple[str, ...], str]]

    def check_classes(self, selection: Selection) -> None:
        """Raises if a number in one of these fields stands for different classes."""
        for name, lists in self.classes.items():
            if len(lists) > 1 and is_within(name, selection):
                (one, first), (other, second), *_ = sorted(lists.items(), key=itemgetter(1))
                at = next(n for n, own in enumerate(one) if own != other[n])
                raise QueryError(
                    f"the shards disagree about the classes of {'/'.join(name)}: {at} is "
                    f"{one[at]!r} in {first} and {other[at]!r} in {second}",
                    remedy="Open them as separate datasets, or leave the field out with fields=.",
                )

    def select(
        self, fields: Fields | None, renamed: Mapping[FieldName, FieldName] = {}
    ) -> Selection:
        """A name picks a field or a whole subtree, by its stored name or the one in `renamed`."""
        if fields is None:
            return None
        names = {field.name for field in self.fields if field.name}
        if isinstance(fields, tuple):  # a list of fields if it can be, and otherwise one nested key
            try:
                return self.select(list(fields), renamed)
            except QueryError:
                if any(fields == name[: len(fields)] for name in {*names, *renamed.values()}):
                    return self.select([fields], renamed)
                raise
        chosen: set[FieldName] = set()
        for wanted in [fields] if isinstance(fields, str) else fields:
            forms = (
                [(wanted,), tuple(wanted.split("/"))]
                if isinstance(wanted, str)
                else [tuple(wanted)]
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


def dicts_with(path: tuple[str | int, ...], value: Any) -> Iterator[dict[Any, Any]]:
    """Those that have a value at the last key of a path, which passes through any lists."""
    if isinstance(value, list):
        for item in value:
            yield from dicts_with(path, item)
    elif value is not None and value[path[0]] is not None:
        yield from dicts_with(path[1:], value[path[0]]) if path[1:] else [value]


def is_within(name: FieldName, selection: Selection) -> bool:
    """Whether it is one of these fields, or a key inside one."""
    return selection is None or any(name[: len(chosen)] == chosen for chosen in selection)


def is_selected(field: Field, selection: Selection) -> bool:
    """A branch is selected with anything below it."""
    name = field.name
    if selection is None or not field.is_branch:
        return selection is None or name in selection
    return not name or any(chosen[: len(name)] == name for chosen in selection)
