"""Shuffles that are computed rather than stored.

Only integer arithmetic and BLAKE2 are used, so an order is the same on every machine and with
every version of NumPy. Checkpoints depend on that: an order, once released, never changes.
"""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from indexer import scramble
from indexer.schema import Integers

Words = NDArray[np.uint64]

_ROUNDS = 8
_LARGEST_SORTED = 1024  # a Feistel network mixes few bits poorly, and sorting so few is free


class Permutation:
    """One order of `range(length)` for each `seed`, whose parts are kept apart by hashing."""

    def __init__(self, length: int, *seed: int | str) -> None:
        self.length = length
        digest = hashlib.blake2b("/".join(map(str, seed)).encode(), digest_size=8 * _ROUNDS)
        self._keys = np.frombuffer(digest.digest(), "<u8").astype(np.uint64)

    def __getitem__(self, positions: Integers) -> Integers:
        if self.length <= _LARGEST_SORTED:
            counter = np.arange(self.length, dtype=np.uint64)
            ranks = scramble(scramble(counter + self._keys[0]) ^ self._keys[1])
            return ranks.argsort(kind="stable")[positions]
        return self._walked(self._encrypt, positions)

    def positions(self, values: Integers) -> Integers:
        """Where in the order these stand."""
        if self.length <= _LARGEST_SORTED:
            return self[np.arange(self.length)].argsort()[values]
        return self._walked(self._decrypt, values)

    def _walked(self, step: Callable[[Words], Words], start: Integers) -> Integers:
        """The network permutes a power of two, so what lands outside goes round again."""
        values = step(start.astype(np.uint64))
        while len(outside := np.flatnonzero(values >= np.uint64(self.length))):
            values[outside] = step(values[outside])
        return values.astype(np.int64)

    def _decrypt(self, values: Words) -> Words:
        bits = (self.length - 1).bit_length()
        low_bits, high_bits = bits // 2, bits - bits // 2
        for key in self._keys[::-1]:
            low_bits, high_bits = high_bits, low_bits
            low, high = values >> np.uint64(high_bits), values & np.uint64((1 << high_bits) - 1)
            high ^= scramble(low + key) >> np.uint64(64 - high_bits)
            values = high << np.uint64(low_bits) | low
        return values

    def _encrypt(self, values: Words) -> Words:
        bits = (self.length - 1).bit_length()
        low_bits, high_bits = bits // 2, bits - bits // 2
        for key in self._keys:
            low, high = values & np.uint64((1 << low_bits) - 1), values >> np.uint64(low_bits)
            high ^= scramble(low + key) >> np.uint64(64 - high_bits)
            values = low << np.uint64(high_bits) | high
            low_bits, high_bits = high_bits, low_bits
        return values
