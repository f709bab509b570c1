"""A `.gz` field is measured before it may fill the memory."""

import gzip
import tracemalloc

import pytest

from indexer.decoders import stored_value

LIMIT = 32 << 20


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(stored_value, "MAX_FIELD_BYTES", LIMIT)


@pytest.mark.parametrize("members", [1, 8])
def test_a_field_past_the_limit_is_never_held(members):
    raw = gzip.compress(bytes(LIMIT // members + 1), 1) * members
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limit"):
            stored_value.gunzip(raw)
        assert tracemalloc.get_traced_memory()[1] < LIMIT / 4
    finally:
        tracemalloc.stop()


def test_a_field_at_the_limit_is_whole():
    data = (bytes(range(251)) * (LIMIT // 251 + 1))[:LIMIT]
    assert stored_value.gunzip(gzip.compress(data, 1)) == data
