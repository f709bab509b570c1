"""Errors in writing say where they are as data."""

import pickle

import pytest

from tdfs import ShardWriter, TdfsError


def place(error):
    return error.shard, error.key, error.field


@pytest.mark.parametrize("name", ["a.tar", "a.tdz"])
def test_a_refusal_has_its_key_and_field(name, tmp_path):
    with ShardWriter(tmp_path / name) as writer, pytest.raises(TdfsError) as raised:
        writer.write({"__key__": "k", ("outer", "inner"): object()})
    assert place(raised.value) == (None, "k", "outer/inner")


def test_a_taken_name_is_the_shard_of_its_error(tmp_path):
    (tmp_path / "a.tar").touch()
    with pytest.raises(FileExistsError) as raised:
        ShardWriter(tmp_path / "a.tar")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert place(raised.value) == place(copy) == (str(tmp_path / "a.tar"), None, None)
    assert str(copy) == str(raised.value)
