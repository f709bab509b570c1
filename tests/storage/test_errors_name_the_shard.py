"""An error from storage holds its shard and its cause as data."""

import pytest

from indexer.storage.locations import Access
from indexer.storage.opening import open_origin
from tdfs import TdfsError


def failure(location, access):
    with pytest.raises(TdfsError) as caught:
        open_origin(location, access)
    error = caught.value
    assert error.shard == location
    assert str(error).startswith(f"{location}: {error.cause}")
    return error


def test_a_file_that_cannot_be_read(tmp_path):
    (tmp_path / "a.tar").symlink_to("a.tar")
    error = failure(str(tmp_path / "a.tar"), Access())
    assert error.cause == "cannot read: Too many levels of symbolic links"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("pipe:exit 3", "its command exited with status 3"),
        ("memory://nothing/a.tar", "404 Not Found"),
        ("unheard-of://user:secret@place/a.tar", "Protocol not known: unheard-of"),
    ],
)
def test_a_source_that_cannot_be_reached(source, cause):
    access = Access()
    assert failure(access.register(source), access).cause == cause


def test_the_remedy_is_no_part_of_the_cause():
    error = failure("pipe:0123/a.tar", Access())
    assert error.cause == "the shard is not in the cache, and an index keeps no commands"
    assert str(error).endswith("commands. Give the pipe: source in place of the index file.")
