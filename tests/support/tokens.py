"""Token files, laid out as their writers do."""

import struct

import numpy as np


def documents(lengths, seed=0, dtype="uint16", highest=50_000):
    generator = np.random.default_rng(seed)
    return [generator.integers(1, highest, length).astype(dtype) for length in lengths]


def write_megatron(prefix, docs, sequences_each=1):
    sequences = [part for doc in docs for part in np.array_split(doc, sequences_each)]
    lengths = np.array(list(map(len, sequences)), "<i4")
    code, width = {"uint16": 8, "int32": 4}[str(docs[0].dtype)], docs[0].itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(sequences), len(docs) + 1)
    places = (lengths.cumsum(dtype="<i8") - lengths) * width
    firsts = np.arange(len(docs) + 1, dtype="<i8") * sequences_each
    prefix.with_suffix(".idx").write_bytes(b"".join([header, lengths, places, firsts]))
    prefix.with_suffix(".bin").write_bytes(b"".join(docs))
    return prefix.with_suffix(".bin")
