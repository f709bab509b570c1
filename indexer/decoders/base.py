"""What a decoder is: all that tdfs knows about one kind of stored value."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, InMemory, read_all
from indexer.decoders.dtypes import npy_header, to_array
from indexer.schema import Field, Kind

Files: TypeAlias = dict[str, Content]  # by the ending that each adds to the field's name
Shape: TypeAlias = tuple[int, ...]
Gives: TypeAlias = Literal["value", "unchanged", "text", "array", "image", "audio", "object"]


class PickleNeededError(ValueError):
    """A value can only be had by unpickling, which was not allowed. Callers add the remedy."""

    def __init__(self, message: str = "it holds a pickle, which can run any code") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class DecodeOptions:
    """What the caller of a decoder wants.

    Attributes:
        allow_pickle: Whether to load pickles.
        images: "rgb" is three channels, "stored" the image's own, "pil" a Pillow image, and
            "open" an `OpenImage`, of which only the header has been read.
        row: The sample's row in its shard. Only a decoder that `needs_row` is told.
    """

    allow_pickle: bool = False
    images: Literal["rgb", "stored", "pil", "open"] = "rgb"
    row: int = 0

    def warn(self, field: Field, message: str) -> None:
        """Says what a value leaves out of its stored bytes. A dataset warns once for each cause."""

    def check_pickle(self) -> None:
        """The one gate that comes before anything is unpickled."""
        if not self.allow_pickle:
            raise PickleNeededError

    def unpickle(self, raw: bytes) -> Any:
        self.check_pickle()
        return pickle.loads(raw)

    # The Dataset's options override the rest with torch's and tensordict's own types.

    def tensor(self, raw: bytes, dtype: str, shape: Shape) -> Any:
        """For a dtype that NumPy may lack, such as bfloat16."""
        return to_array(raw, dtype).reshape(shape)

    def group(self, arrays: dict[str, Any]) -> Any:
        return arrays

    def nested(self, tensors: list[Any]) -> Any:
        return tensors

    def stack(self, lists: Any, shape: Shape) -> Any:
        """For nested lists with a value for each element of a batch size."""
        return lists

    def load_torch(self, raw: bytes) -> Any:
        raise PickleNeededError


class Decoder:
    """Makes values of stored ones. A subclass needs only a `name` and `decode`.

    Attributes:
        name: What `decode=` calls it.
        extensions: Of the files that it reads, in lower case and without the dot.
        kinds: The kinds of field that it reads, for a format that has its own.
        is_default: Whether it decodes those files without being asked for by name.
        gives: What its values are. An "object" is one that only the Dataset can make, "audio" is a
            pair of frames and their rate, and "unchanged" is the stored bytes themselves.
        measures: The names that `measure` knows.
        is_required: Whether it applies even under `decode=False`.
        needs_row: Whether a stored value holds all the rows of its shard.
    """

    name: str
    extensions: tuple[str, ...] = ()
    kinds: tuple[str, ...] = ()
    is_default = True
    gives: Gives = "value"
    measures: tuple[str, ...] = ()
    is_required = False
    needs_row = False

    def decode(self, value: Any, field: Field, options: DecodeOptions) -> Any:
        """One stored value, which is `bytes` for a file. NumPy results become tensors."""
        raise NotImplementedError

    def decode_all(self, values: Sequence[Any], field: Field) -> Any:
        """A list or an array for a whole column, if there is a quicker way than one at a time."""
        return None

    def check(self, value: bytes) -> None:
        """For `tdfs verify --decode`, if it is not the default: raises as `decode` would."""
        self.decode(value, Field((self.name,), Kind.FILE), DecodeOptions())

    def check_installed(self) -> None:
        """Raises if a library is missing, so that a user is told before any sample is read."""

    def for_field(self, field: Field) -> "Decoder":
        """For a kind whose fields need different decoders."""
        return self

    def describe(self, field: Field) -> tuple[str | None, Shape | None]:
        """The dtype and shape that `tdfs info` shows; None where only decoding would tell."""
        return field.dtype or field.kind, None

    # In the rest, `stored` is `Content` in place of bytes, so that no more is read than is needed.

    def measure(self, name: str, stored: Any, field: Field) -> float:
        """What the header says, such as an image's width, for a column to keep."""
        raise NotImplementedError

    def extension(self, stored: Any, field: Field) -> str | None:
        """Of the stored bytes, if they are a file."""
        return self.extensions[0] if self.extensions else None

    def items(self, stored: Any, field: Field) -> list[tuple[Field, Any]] | None:
        """The values that a stored one is a list of, if it is."""
        return None

    def files(self, stored: Any, field: Field) -> Files:
        """What shows a value in the mount. A member of an archive is always shown as it is."""
        if extension := self.extension(stored, field):
            return {f".{extension}": stored}
        value = read_all(stored)
        try:
            return files_by_type(self.decode(value, field, DecodeOptions()))
        except ValueError:  # damaged, or a pickle
            return files_by_type(value)

    def to_bytes(self, value: Any, field: Field) -> bytes:
        """What `Index.read` gives for a stored value."""
        if isinstance(value, bytes):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes()
        (file,) = files_by_type(value).values()
        return file.read(0, file.size)


def files_by_type(value: Any) -> Files:
    """The one file that shows a decoded value."""
    if isinstance(value, bytes):
        return {".bin": InMemory(value)}
    if isinstance(value, np.ndarray) and value.ndim:
        return {".npy": InMemory(npy_header(value.dtype, value.shape) + value.tobytes())}
    if isinstance(value, dict | list | tuple):
        return {".json": text_file(as_json(value))}
    return {".txt": text_file(value if isinstance(value, str) else f"{value!s}\n")}


def as_json(value: Any) -> str:
    """To be looked at: what JSON lacks, such as a date, is given as text."""
    return json.dumps(value, ensure_ascii=False, default=_for_json)


def text_file(text: str) -> Content:
    return InMemory(text.encode(errors="replace"))


def _for_json(value: NDArray[Any] | object) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
