"""A column's packed copy says what SQL says."""

import sqlite3
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from indexer.database.packed import Tag, pack, unpack

VALUES = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text()


@given(st.lists(VALUES) | st.lists(st.integers(-200, 200)) | st.lists(st.floats()))
def test_packing_keeps_what_sqlite_keeps(values):
    with closing(sqlite3.connect(":memory:")) as database:
        expected = [database.execute("SELECT ?", [value]).fetchone()[0] for value in values]
    tags, bits, texts = unpack(pack(values))
    as_tagged = {
        Tag.NULL: lambda at: None,
        Tag.INTEGER: lambda at: int(bits[at]),
        Tag.FLOAT: lambda at: float(bits.view("f8")[at]),
        Tag.TEXT: lambda at: texts[bits[at]],
    }
    assert repr([as_tagged[tag](at) for at, tag in enumerate(tags)]) == repr(expected)
