"""Zstandard frames, whose ends tdfs finds by itself."""

import random
import struct
import sys
import tracemalloc

import pytest
import zstandard

from indexer.storage import compression
from indexer.storage.compression import CHUNK, Feed, inflate
from indexer.storage.stream import Stream
from tdfs import ShardError
from tests.support.tools import run


class InMemory(Stream):
    name = "a.zst"

    def __init__(self, data):
        self.data, self.size = data, len(data)

    def read_many(self, offsets, sizes):
        return [self.data[at : at + size] for at, size in zip(offsets, sizes, strict=True)]


def chunks(data):
    return inflate(InMemory(data), "zstd", 0, len(data))


def skippable(content):
    return struct.pack("<II", 0x184D2A5E, len(content)) + content


def zstd(content, *options):
    return run("zstd", "-c", *options, input=content).stdout


@pytest.mark.parametrize("input_chunk", [8, 9, 4096, 64 << 10])
def test_each_frame_ends_where_its_writer_ended_it(input_chunk, monkeypatch):
    monkeypatch.setattr(compression, "_INPUT_CHUNK", input_chunk)
    noise = random.Random(0).randbytes(3 * input_chunk)
    contents = [b"", b"a", noise, bytes(CHUNK), bytes(CHUNK + 1), b"word " * CHUNK + noise]
    frames = [(skippable(b""), b""), (skippable(noise), b"")]
    for content in contents:
        frames += [(zstd(content, check), content) for check in ("--check", "--no-check")]
        frames.append((zstandard.compress(content), content))  # which states its size
    data = b"".join(stored for stored, _ in frames)
    feed, found = Feed(InMemory(data), 0, len(data)), []
    for frame in feed.frames("zstd"):
        start, content = feed.position, b"".join(frame)
        found.append((data[start : feed.position], content))
    assert found == frames


def test_a_bomb_is_read_a_chunk_at_a_time():
    bomb = zstd(bytes(64 * CHUNK))
    tracemalloc.start()
    try:
        size, peak = sum(map(len, chunks(bomb))), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 64 * CHUNK
    assert peak < 3 * CHUNK


def test_the_longest_window_is_accepted():
    frame = zstd(b"content", "--long=31")
    assert zstandard.get_frame_parameters(frame).window_size == 1 << 31
    assert b"".join(chunks(frame)) == b"content"


def test_a_cut_anywhere_is_named():
    for frame in (zstd(bytes(300_000) + b"some words"), skippable(b"a seek table")):
        for size in range(1, len(frame)):
            with pytest.raises(ShardError) as caught:
                list(chunks(frame[:size]))
            assert caught.value.shard == "a.zst"
            assert caught.value.cause == f"at offset {size}: truncated compressed data"


def test_no_flipped_bit_gives_other_bytes():
    content = bytes(300_000) + b"some words, and some more words"
    frame = zstd(content)
    for bit in range(8 * len(frame)):
        flipped = (int.from_bytes(frame) ^ 1 << bit).to_bytes(len(frame))
        try:
            found = b"".join(chunks(flipped))
        except ShardError:
            continue
        assert found == content


@pytest.mark.parametrize("tail", [b"\n", b"something else entirely"])
def test_what_follows_a_frame_must_be_a_frame(tail):
    with pytest.raises(ShardError, match="damaged compressed data"):
        list(chunks(zstd(b"content") + tail))


def test_zstandard_is_imported_only_when_it_is_needed():
    code = "import sys, indexer.storage.extents; print('zstandard' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == b"False\n"
