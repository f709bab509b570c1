"""Files of token ids, of which a sample is a document.

    Megatron    `.bin`, with a `.idx` that gives the type and the documents
    datatrove   `.ds`, with a `.ds.index` of documents, and perhaps a `.ds.loss`
    llm.c       `.bin` with a header. A special token comes before each document
    raw         nothing but tokens, whose type the user gives. `eos` ends each document

The index keeps where documents start only if finding that takes a pass over the tokens.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.batch import Column, Spans
from indexer.decoders.arrays import Numbers, read_npy_header
from indexer.decoders.base import DecodeOptions, Shape
from indexer.decoders.registry import register_decoder
from indexer.errors import QueryError, ShardError, damaged, unsupported
from indexer.formats.base import (
    Format,
    Priority,
    ReadRanges,
    RecordReader,
    Scan,
    ScanStream,
    bounds_of,
    check_row_count,
)
from indexer.options import BuildOptions
from indexer.schema import ANY_LENGTH, NOT_LEARNED, Field, Integers, Kind
from indexer.storage.cache import Cache
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Origin, Stream

_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")
_LABELS = Field(("labels",), Kind.NUMBERS, "int64", (ANY_LENGTH,))
_STEP = 16 << 20

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents and one
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLMC_HEADER, _LLMC_HEADER_BYTES = struct.Struct("<iii"), 1024
# By magic and version: the type, and the token that GPT-2 or Llama 3 has before each document.
_LLMC = {(20240520, 1): ("uint16", 50256), (20240801, 7): ("uint32", 128000)}


class _Declared(NamedTuple):
    """What a companion says of a file."""

    file: Origin
    dtype: str
    starts: Callable[[], Integers]  # in tokens, of each document, and then of the end


class Tokens(Format):
    name, label = "tokens", "token"
    suffixes, possible_suffixes = (".bin", ".ds"), (".npy",)
    priority = Priority.LAST
    options = ("dtype", "eos")

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan:
        given, eos = (options.format_options.get(key) for key in self.options)
        if given not in (None, *_DTYPES) or type(eos) not in (int, type(None)):
            raise QueryError(f"dtype is one of {', '.join(_DTYPES)}, and eos is a token's id")
        if declared := _declared(stream):
            dtype, starts = declared.dtype, declared.starts() * np.dtype(declared.dtype).itemsize
            if starts[-1] != stream.size:
                cause = f"it has {stream.size} bytes, but {declared.file.name} lists {starts[-1]}"
                raise damaged(stream.name, 0, cause)
        else:
            dtype, starts = _found_documents(stream, given, eos)
        if given not in (None, dtype):
            raise ShardError(f"it says that its tokens are {dtype}, not {given}", shard=stream.name)
        check_row_count(stream.name, len(starts) - 1)
        scan = Scan(len(starts) - 1)
        scan.fields[Field(("input_ids",), Kind.TOKENS, dtype, (ANY_LENGTH,))] = scan.samples
        if not declared:
            scan.arrays["starts"] = starts.astype(np.min_scalar_type(stream.size))
        elif _loss_mask(stream, dtype):
            scan.fields[_LABELS] = scan.samples
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":
        return _Reader(stream, scan)


# Files whose documents are listed beside them


def _declared(stream: ShardStream) -> _Declared | None:
    name = stream.companions.shard_name
    if name.endswith(".bin") and (index := stream.companions.open(f"{name[:-4]}.idx")):
        return _megatron(index)
    if name.endswith(".ds") and (index := stream.companions.open(f"{name}.index")):
        return _datatrove(index, stream)
    return None


def _megatron(index: Origin) -> _Declared:
    header = index.read_within(0, _MEGATRON_HEADER.size, "the header")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
        raise unsupported(index.name, 0, "not Megatron's MMIDIDX, version 1, of integers")
    dtype = _MEGATRON_DTYPES[code]

    def starts() -> Integers:
        lengths = _array(index, len(header), "<i4", sequences)
        places = _array(index, len(header) + 4 * sequences, "<i8", sequences)
        firsts = _array(index, len(header) + 12 * sequences, "<i8", documents)
        ends = np.append(0, lengths.cumsum(dtype=np.int64))
        if (lengths < 0).any() or (places != ends[:-1] * np.dtype(dtype).itemsize).any():
            raise damaged(index.name, len(header), "its sequences do not follow one another")
        if not len(firsts) or (firsts[0], firsts[-1]) != (0, sequences) or _falls(firsts):
            raise damaged(index.name, len(header), "its documents do not cover its sequences")
        return ends.take(firsts)

    return _Declared(index, dtype, starts)


def _datatrove(index: Origin, stream: Stream) -> _Declared:
    """The last document ends where the file does, which tells the width of a token."""

    def starts() -> Integers:
        found = np.append(0, _array(index, 0, "<i8", index.size // 8))
        if index.size % 8 or _falls(found):
            raise damaged(index.name, 0, "it is not a list of the ends of documents")
        return found

    tokens = _array(index, index.size - 8, "<i8", 1).item() if index.size else 0
    return _Declared(index, "uint32" if 0 < 4 * tokens == stream.size else "uint16", starts)


def _loss_mask(stream: ShardStream, dtype: str) -> Origin | None:
    name = stream.companions.shard_name
    mask = stream.companions.open(f"{name}.loss") if name.endswith(".ds") else None
    if mask and mask.size * np.dtype(dtype).itemsize != stream.size:
        raise damaged(mask.name, 0, "it does not have one byte for each token")
    return mask


def _array(file: Stream, offset: int, dtype: str, count: int) -> NDArray[Any]:
    return np.frombuffer(
        file.read_within(offset, count * np.dtype(dtype).itemsize, "a list"), dtype
    )


def _falls(numbers: Integers) -> bool:
    return bool((np.diff(numbers) < 0).any())


# Files whose documents are marked by a token


def _found_documents(stream: Stream, dtype: str | None, eos: int | None) -> tuple[str, Integers]:
    """The type, and the offset of each document and of the end."""
    head = stream.read(0, min(_LLMC_HEADER.size, stream.size)).ljust(_LLMC_HEADER.size, b"\0")
    magic, version, count = _LLMC_HEADER.unpack(head)
    first, shift = 0, 1
    if (magic, version) in _LLMC:
        (dtype, usual), first, shift = _LLMC[magic, version], _LLMC_HEADER_BYTES, 0
        eos = usual if eos is None else eos
    elif head.startswith(np.lib.format.MAGIC_PREFIX):
        shape, stored, first = read_npy_header(stream)
        if len(shape) != 1 or str(stored) not in _DTYPES:
            cause = f"{stored} {list(shape)} is no flat array of integers"
            raise unsupported(stream.name, 0, cause)
        dtype, count = str(stored), shape[0]
    elif dtype is None:
        raise ShardError(
            "it has no header and no index beside it, so the width of its tokens is unknown",
            shard=stream.name,
            remedy="Index it with `--format tokens -O dtype=uint16 -O eos=ID`, or with format= and "
            "format_options= in build_index. If it holds no tokens, choose another --format.",
        )
    else:
        count = stream.size // np.dtype(dtype).itemsize
    width = np.dtype(dtype).itemsize
    if first + count * width != stream.size:
        raise damaged(stream.name, 0, f"its size is not that of {count} tokens of {dtype}")
    marks = [] if eos is None else _offsets_of(stream, first, dtype, eos)
    cuts = [found + shift * width for found in marks]
    return dtype, np.unique(np.concatenate([[first], *cuts, [stream.size]]))


def _offsets_of(stream: Stream, first: int, dtype: str, token: int) -> Iterator[Integers]:
    for number, chunk in enumerate(stream.chunks(first, stream.size - first, _STEP)):
        tokens = np.frombuffer(chunk, dtype)
        yield first + number * _STEP + np.flatnonzero(tokens == token) * tokens.itemsize


class _Reader(RecordReader):
    def __init__(self, stream: ShardStream, scan: Scan) -> None:
        super().__init__(stream)
        self._ids = next(iter(scan.fields))
        self._width = np.dtype(self._ids.dtype).itemsize
        self._mask = _loss_mask(stream, self._ids.dtype) if _LABELS in scan.fields else None
        declared = None if "starts" in scan.arrays else _declared(stream)
        self._starts = self._shared_starts(declared) if declared else scan.arrays["starts"]
        if (len(self._starts), self._starts[-1]) != (scan.samples + 1, stream.size):
            raise ValueError("its documents are no longer those that were indexed")

    @classmethod
    def take_together(
        cls,
        readers: Sequence["_Reader"],
        rows: Integers,
        fields: Sequence[Field],
        read: ReadRanges,
    ) -> Iterator[Column]:
        starts, ends = bounds_of([reader._starts for reader in readers], rows)
        sizes = ends - starts
        kinds = {reader._ids for reader in set(readers)}
        for field in kinds.intersection(fields):
            own = np.flatnonzero([r._ids == field for r in readers]) if len(kinds) > 1 else None
            spans = Spans(starts, sizes) if own is None else Spans(starts[own], sizes[own])
            yield Column(field, spans, own)
        if _LABELS in fields:
            own = np.flatnonzero([bool(reader._mask) for reader in readers])
            labels = [readers[at]._labels(starts.item(at), sizes.item(at)) for at in own.tolist()]
            yield Column(_LABELS, labels, own)

    def _labels(self, start: int, size: int) -> Integers:
        assert self._mask
        tokens = np.frombuffer(self.stream.read(start, size), self._ids.dtype).astype(np.int64)
        is_learned = _array(self._mask, start // self._width, "bool", len(tokens))
        return np.where(is_learned, tokens, NOT_LEARNED)

    def _shared_starts(self, declared: _Declared) -> Integers:
        key = f"documents {declared.file.name!r} {declared.file.stamp} {self._width}"
        starts = Cache().mapped(key, lambda: (declared.starts() * self._width).data)
        return np.frombuffer(starts, np.int64)


class _TokenIds(Numbers):
    """However narrow they are in the file, a model wants them as int64."""

    name, kinds = "tokens", (Kind.TOKENS,)

    def decode(self, value: bytes, field: Field, options: DecodeOptions) -> Integers:
        return np.frombuffer(value, field.dtype).astype(np.int64)

    def describe(self, field: Field) -> tuple[str, Shape]:
        return "int64", field.shape


register_decoder(_TokenIds)
