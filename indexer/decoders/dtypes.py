"""Torch's dtypes, known without importing torch."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
        " float8_e8m0fnu",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32 complex32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype that holds every value of `dtype` exactly."""
    if dtype == "complex32":
        return np.dtype("complex64")
    return np.dtype("float32" if dtype.startswith(("float8", "bfloat")) else dtype)


def as_values(raw: NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Stored bytes as an array, which shares them. A dtype that NumPy lacks is void of its size."""
    return raw.reshape(-1).view(STORED_DTYPES[dtype]).reshape(shape)


def to_array(raw: bytes, dtype: str) -> NDArray[Any]:
    """Stored values as a flat array of `numpy_dtype(dtype)`."""
    wide = numpy_dtype(dtype)
    if wide.name == dtype:
        return np.frombuffer(raw, wide)
    if dtype == "complex32":
        return np.frombuffer(raw, np.float16).astype(np.float32).view(wide)
    import ml_dtypes

    with np.errstate(invalid="ignore"):  # signalling NaNs are data like any other
        return np.frombuffer(raw, getattr(ml_dtypes, dtype)).astype(wide)


def to_stored(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Numbers as `STORED_DTYPES[dtype]`. A plain cast to void would only cut their bytes short."""
    if (stored := STORED_DTYPES[dtype]).kind != "V" or values.dtype == stored:
        return values.astype(stored)
    import ml_dtypes

    return values.astype(getattr(ml_dtypes, dtype)).view(stored)


def npy_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What precedes the values in a `.npy` file. NumPy's own writer is too slow for `ls -l`."""
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


STORED_DTYPES = {
    name: np.dtype(name if numpy_dtype(name).name == name else f"V{size}")
    for name, size in ITEM_SIZES.items()
}
