"""The kinds of thing a saved TensorDict holds, and where one row of each lies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import NamedTuple, TypeAlias

from indexer.decoders.dtypes import ITEM_SIZES
from indexer.schema import Field, Kind

Path: TypeAlias = tuple[str | int, ...]
Shape: TypeAlias = tuple[int, ...]


class Cell(NamedTuple):
    """A field's bytes. In row i they start at `offset + i * stride`."""

    field: Field
    offset: int = 0
    size: int = 0
    stride: int = 0


# Either one cell that serves every row, or each row's own cells.
Cells: TypeAlias = Cell | list[list[Cell]]
LeafFiles: TypeAlias = Iterator[tuple[str, Field]]  # each file's path, and the tensor in it


class Saved(ABC):
    """An entry of a TensorDict, as it lies in the shard."""

    @abstractmethod
    def whole(self, path: Path) -> Iterator[Cell]:
        """Its cells when all of it belongs to one sample."""

    def by_row(self, path: Path) -> Iterator[Cells]:
        """Its cells when the first dimension runs over samples."""
        return self.whole(path)

    def leaf_files(self, rows: int | None) -> LeafFiles:
        """What the mount shows as values, if only the first `rows` hold data. None is all."""
        return iter(())


@dataclass
class SavedTensor(Saved):
    dtype: str
    shape: Shape
    offset: int
    file: str

    def whole(self, path: Path) -> Iterator[Cell]:
        yield _tensor_cell(path, self.dtype, self.shape, self.offset)

    def by_row(self, path: Path) -> Iterator[Cells]:
        cell = _tensor_cell(path, self.dtype, self.shape[1:], self.offset)
        yield cell._replace(stride=cell.size)

    def leaf_files(self, rows: int | None) -> LeafFiles:
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        if prod(self.shape):  # an empty tensor has no file
            yield self.file, Field((), Kind.TENSOR, self.dtype, shape)


@dataclass
class SavedNestedTensor(Saved):
    dtype: str
    shapes: list[Shape]
    offset: int
    file: str
    table: SavedTensor

    def whole(self, path: Path) -> Iterator[Cell]:
        table = (len(self.shapes[0]), *(dim for shape in self.shapes for dim in shape))
        size = sum(map(prod, self.shapes)) * ITEM_SIZES[self.dtype]
        yield Cell(Field(path, Kind.NESTED, self.dtype, table), self.offset, size)

    def by_row(self, path: Path) -> Iterator[Cells]:
        sizes = (prod(shape) * ITEM_SIZES[self.dtype] for shape in self.shapes)
        offsets = accumulate(sizes, initial=self.offset)
        yield [
            [_tensor_cell(path, self.dtype, shape, offset)]
            for shape, offset in zip(self.shapes, offsets, strict=False)
        ]

    def leaf_files(self, rows: int | None) -> LeafFiles:
        yield from self.table.leaf_files(rows)
        values = (sum(map(prod, self.shapes)),)
        flat = SavedTensor(self.dtype, values, self.offset, self.file)
        yield from flat.leaf_files(sum(map(prod, self.shapes[:rows])))


@dataclass
class SharedValue(Saved):
    """Non-tensor data that is the same for every row."""

    encoding: str
    offset: int
    size: int

    def whole(self, path: Path) -> Iterator[Cell]:
        yield Cell(Field(path, self.encoding), self.offset, self.size)


@dataclass
class StackedValues(Saved):
    """Non-tensor data with a value for each element of `batch`; pickled if `rows` is None."""

    batch: Shape
    offset: int
    size: int
    rows: list[tuple[int, int]] | None

    def whole(self, path: Path) -> Iterator[Cell]:
        encoding = Kind.PICKLE if self.rows is None else Kind.JSON
        yield Cell(Field(path, encoding, shape=self.batch), self.offset, self.size)

    def by_row(self, path: Path) -> Iterator[Cells]:
        if self.rows is None:
            field = Field(path, Kind.PICKLED_ROWS, shape=self.batch[1:])
            yield Cell(field, self.offset, self.size)
        else:
            field = Field(path, Kind.JSON, shape=self.batch[1:])
            yield [[Cell(field, offset, size)] for offset, size in self.rows]


@dataclass
class Lost(Saved):
    cause: str

    def whole(self, path: Path) -> Iterator[Cell]:
        yield Cell(Field(path, Kind.LOST, self.cause))


@dataclass
class SavedNode(Saved):
    batch: Shape
    dim_names: tuple[str | None, ...]
    children: dict[str, Saved]

    def whole(self, path: Path) -> Iterator[Cell]:
        yield Cell(Field(path, Kind.NODE, "", self.batch, self.dim_names))
        for key, child in self.children.items():
            yield from child.whole((*path, key))

    def by_row(self, path: Path) -> Iterator[Cells]:
        names = self.dim_names[1:] if any(self.dim_names[1:]) else ()
        yield Cell(Field(path, Kind.NODE, "", self.batch[1:], names))
        for key, child in self.children.items():
            yield from child.by_row((*path, key))

    def leaf_files(self, rows: int | None) -> LeafFiles:
        for child in self.children.values():
            yield from child.leaf_files(rows)


@dataclass
class LazyStack(Saved):
    dim: int
    dim_name: str | None
    members: list["SavedNode | LazyStack"]

    @property
    def batch(self) -> Shape:
        """With -1 where the members differ."""
        dims = [set(dim) for dim in zip(*(member.batch for member in self.members), strict=True)]
        shared = [dim.pop() if len(dim) == 1 else -1 for dim in dims]
        return (*shared[: self.dim], len(self.members), *shared[self.dim :])

    def whole(self, path: Path) -> Iterator[Cell]:
        yield Cell(Field(path, Kind.STACK, "", (self.dim,), (self.dim_name,)))
        for number, member in enumerate(self.members):
            yield from member.whole((*path, number))

    def by_row(self, path: Path) -> Iterator[Cells]:
        if self.dim == 0:
            yield [list(member.whole(path)) for member in self.members]
            return
        yield Cell(Field(path, Kind.STACK, "", (self.dim - 1,), (self.dim_name,)))
        for number, member in enumerate(self.members):
            yield from member.by_row((*path, number))

    def leaf_files(self, rows: int | None) -> LeafFiles:
        for member in self.members if self.dim else self.members[:rows]:
            yield from member.leaf_files(rows if self.dim else None)


Root: TypeAlias = SavedNode | LazyStack


def _tensor_cell(path: Path, dtype: str, shape: Shape, offset: int) -> Cell:
    return Cell(Field(path, Kind.TENSOR, dtype, shape), offset, prod(shape) * ITEM_SIZES[dtype])
