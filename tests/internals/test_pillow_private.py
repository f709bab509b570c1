"""What tdfs relies on in `Image.tile`. A failure here means that Pillow has changed it."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from indexer.decoders.image_faults import data_offset, decoder_arguments, load_as

PIXELS = np.array([[[0x0102, 0x0304, 0x0506], [0xA1A2, 0xA3A4, 0xA5A6]]], ">u2")


def deep_png():
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + PIXELS.tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return Image.open(io.BytesIO(b"\x89PNG\r\n\x1a\n" + b"".join(framed)))


def test_the_raw_mode_shows_depth_that_the_mode_hides():
    assert (deep_png().mode, decoder_arguments(deep_png())[0]) == ("RGB", "RGB;16B")


def test_a_deep_ppm_shows_its_maximum():
    image = Image.open(io.BytesIO(b"P6 2 1 65535\n" + PIXELS.tobytes()))
    assert (image.mode, decoder_arguments(image)[1]) == ("RGB", 65535)
    assert data_offset(image) == len(b"P6 2 1 65535\n")


@pytest.mark.parametrize(
    ("raw_mode", "kept"), [("RGB;16B", PIXELS >> 8), ("RGB;16L", PIXELS & 255)]
)
def test_the_raw_mode_chooses_which_byte_is_kept(raw_mode, kept):
    assert np.array_equal(load_as(deep_png(), raw_mode), kept)
