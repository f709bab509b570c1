"""Spans as the index stores them: comma-separated text that ends in a checksum, the seal.

Text lets SQLite join the spans of a whole batch into one value, which NumPy parses in one call.
The seal ties the spans to their row and layout, so a damaged index cannot point at other bytes.
"""

from itertools import count
from operator import mul

import numpy as np

from indexer.formats.offset_tables import Records, by_count
from indexer.schema import Integers

SEAL_MODULUS = 999_983


def sealed_texts(records: Records) -> list[str]:
    """The sealed spans of each record."""
    texts = np.empty(len(records.counts), object)
    for chosen, parts in by_count(records.counts):
        matrix = records.spans[parts].reshape(len(chosen), -1)
        sealed = seals(records.first_row + chosen, records.layouts[chosen], matrix)
        texts[chosen] = _joined_rows(np.column_stack([matrix, sealed]))
    return list(texts.tolist())


def numbers_in(text: str) -> Integers:
    return np.fromstring(text, np.int64, sep=",")


def seals(rows: Integers, layouts: Integers, spans: Integers) -> Integers:
    """One for each row of the matrix `spans`."""
    weighted = (spans % SEAL_MODULUS) @ np.arange(2, 2 + spans.shape[1])
    return (rows + layouts % SEAL_MODULUS + weighted) % SEAL_MODULUS


def unsealed(text: bytes, row: int, layout: int) -> list[int]:
    """The spans of one record, for which NumPy is too slow. Raises `ValueError` if damaged."""
    numbers = [*map(int, text.split(b","))]
    if numbers.pop() != (row + layout + sum(map(mul, numbers, count(2)))) % SEAL_MODULUS:
        raise ValueError
    return numbers


def packed_runs(values: Integers, counts: Integers) -> list[int | str]:
    """Each run of `counts` values as the one value they share, or as comma-separated text."""
    packed = np.empty(len(counts), object)
    for chosen, parts in by_count(counts):
        runs = values[parts]
        varies = (runs != runs[:, :1]).any(axis=1)
        packed[chosen] = runs[:, 0]
        packed[chosen[varies]] = _joined_rows(runs[varies])
    return list(packed.tolist())


def unpacked_run(run: int | str | None, length: int) -> list[int]:
    return list(map(int, run.split(","))) if isinstance(run, str) else [run or 0] * length


def _joined_rows(matrix: Integers) -> list[str]:
    """Each row as comma-separated text, a digit at a time: twice as fast as formatting."""
    if not matrix.size or matrix.min() < 0:
        return [",".join(map(str, row)) for row in matrix.tolist()]
    rest = matrix.ravel().astype(np.min_scalar_type(matrix.max()))
    text = np.empty((len(str(rest.max())) + 1, *matrix.shape), np.uint8)
    text[-1], text[-1, :, -1] = ord(","), ord("\n")
    for place, digits in enumerate(text.reshape(len(text), -1)[-2::-1]):
        higher = rest // 10
        digits[:] = (rest - higher * 10 + ord("0")) * (rest > 0 if place else True)
        rest = higher
    return text.transpose(1, 2, 0).tobytes().translate(None, b"\0").decode().splitlines()
