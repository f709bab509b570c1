"""The paths of an archive as one array of bytes, so that cutting them takes no Python for each."""

from collections.abc import Hashable
from itertools import count
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from indexer.names import Split, to_bytes, to_text
from indexer.schema import Integers

_T = TypeVar("_T", bound=Hashable)

_SLASH, _DOT, _UNDERSCORE = b"/._"
_WORD = 8
_LONGEST_COMPARED = 512  # longer pieces are left to Python, which takes no matrix of them
_LOW_BYTES = np.array([(1 << 8 * size) - 1 for size in range(_WORD + 1)], np.uint64)
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Interned(NamedTuple, Generic[_T]):
    """A list as its distinct values, and each item's place among them."""

    values: list[_T]
    numbers: Integers

    def at(self, positions: Integers | slice = slice(None)) -> list[_T]:
        return list(map(self.values.__getitem__, self.numbers[positions].tolist()))


def intern(values: list[_T]) -> Interned[_T]:
    first_seen: dict[_T, int] = {}
    firsts = np.fromiter(map(first_seen.setdefault, values, count()), np.int64, len(values))
    return Interned(list(first_seen), np.cumsum(firsts == np.arange(len(values)))[firsts] - 1)


def distinct_codes(codes: NDArray[np.integer]) -> tuple[Integers, Integers]:
    """`intern` for numbers from 0: where each first appears, and each item's place among those."""
    positions = np.arange(len(codes))
    if codes.max(initial=0) >= 4 * len(codes):
        codes = np.unique(codes, return_inverse=True)[1]
    codes = codes.astype(np.intp, copy=False)  # NumPy 1 does not `take` by uint64
    first_of_code = np.full(int(codes.max(initial=0)) + 1, len(codes))
    np.minimum.at(first_of_code, codes, positions)
    firsts = first_of_code.take(codes)
    is_first = firsts == positions
    return np.flatnonzero(is_first), (np.cumsum(is_first) - 1).take(firsts)


class PathTable:
    """Paths, given as a text in which each ends with a NUL."""

    def __init__(self, joined: str) -> None:
        self._text = text = np.frombuffer(b"\0" + to_bytes(joined) + bytes(_WORD), np.uint8)
        self._borders = np.flatnonzero((text == 0) | (text == _SLASH))[:-_WORD]
        nuls = np.flatnonzero(text.take(self._borders) == 0)
        self._starts, self._ends = self._borders.take(nuls[:-1]) + 1, self._borders.take(nuls[1:])
        self._name_starts = self._borders.take(nuls[1:] - 1) + 1

    def untidy(self) -> list[int]:
        """The paths with a component that is empty or starts with a dot or `__`, as first given."""
        starts = self._borders[:-1] + 1
        first, second = self._text.take(starts), self._text.take(starts + 1)
        is_odd = (first == 0) | (first == _SLASH) | (first == _DOT)
        is_odd |= (first == _UNDERSCORE) & (second == _UNDERSCORE)
        return list(dict.fromkeys(self._ends.searchsorted(starts[is_odd]).tolist()))

    def put(self, paths: dict[int, str]) -> None:
        """Replaces paths by number, and adds those whose numbers go on from the last."""
        if not paths:
            return
        new, numbers = PathTable("\0".join([*paths.values(), ""])), np.array(list(paths))
        room = np.zeros(max(0, numbers.max() + 1 - len(self._ends)), np.int64)

        def merged(own: Integers, theirs: Integers) -> Integers:
            own = np.concatenate([own, room])
            own[numbers] = theirs + len(self._text)
            return own

        self._starts = merged(self._starts, new._starts)
        self._name_starts = merged(self._name_starts, new._name_starts)
        self._ends = merged(self._ends, new._ends)
        self._text = np.concatenate([self._text, new._text])

    @property
    def has_folders(self) -> bool:
        return bool((self._name_starts > self._starts).any())

    def folders(self) -> Interned[str]:
        return self._pieces(self._starts, np.maximum(self._starts, self._name_starts - 1))

    def keys_and_suffixes(self, split: Split) -> tuple[Interned[str], Interned[str]]:
        """What `split_path` gives for each."""
        names, ends = self._name_starts, self._ends
        dots = np.concatenate([[-1], np.flatnonzero(self._text == _DOT), [len(self._text)]])
        nearest = dots.searchsorted(names) if split == "first" else dots.searchsorted(ends) - 1
        cuts = dots.take(nearest)
        cuts = np.where((names <= cuts) & (cuts < ends), cuts, ends)
        return self._pieces(self._starts, cuts), self._pieces(cuts, ends)

    def _pieces(self, starts: Integers, stops: Integers) -> Interned[str]:
        """Only the distinct ones become strings. They are found by hash, and then compared."""
        lengths = stops - starts
        width = int(lengths.max(initial=0))
        if width <= _LONGEST_COMPARED:
            words = self._words(starts, lengths, width)
            hashes = np.zeros(len(starts), np.uint64)
            for word in words:
                hashes ^= word
                hashes *= _MIXER
                hashes ^= hashes >> np.uint64(32)
            firsts, numbers = distinct_codes(hashes)
            distinct = words.take(firsts, axis=1)
            if np.array_equal(distinct.take(numbers, axis=1), words):
                return Interned(_texts(distinct), numbers)
        text = self._text.tobytes()
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        return intern([to_text(text[start:stop]) for start, stop in bounds])

    def _words(self, starts: Integers, lengths: Integers, width: int) -> NDArray[np.uint64]:
        """A column for each piece, filled up with NULs."""
        at_each_byte = np.ndarray(len(self._text) - _WORD + 1, "<u8", self._text, strides=[1])
        words = np.empty((width // _WORD + 1, len(starts)), "<u8")
        shortest = lengths.min(initial=width)
        for word, offset in zip(words, count(0, _WORD), strict=False):
            if offset + _WORD <= shortest:
                word[:] = at_each_byte[starts + offset]
            else:
                word[:] = at_each_byte[starts + np.minimum(lengths, offset)]
                word &= _LOW_BYTES.take(lengths - offset, mode="clip")
        return words


def _texts(words: NDArray[np.uint64]) -> list[str]:
    pieces = np.ascontiguousarray(words.T).view(f"S{len(words) * _WORD}")[:, 0].tolist()
    return to_text(b"\0".join([*pieces, b""])).split("\0")[:-1]
