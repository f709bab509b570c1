"""What indexing remarks on. An index stores each oddity's name, and people are shown its words."""

from enum import StrEnum


class Oddity(StrEnum):
    """Something unusual that does not stop a shard from being read. Each is counted."""

    NO_SAMPLES = "shards with no samples"
    IDENTICAL_SHARDS = "shards that look identical to an earlier one"
    INFLATED_INTO_CACHE = (
        "shards that are inflated into the disk cache when read (see `tdfs cache`)"
    )
    HASHES_IN_DOUBT = (
        "shards whose bytes differ from their hashes (`tdfs index --hash` accepts them)"
    )
    NO_END_MARK = "tars with no end mark, which may have been cut short"
    ZERO_TAIL = "tars that end in a long run of zeros, as an unfinished download does"
    JOINED_TARS = "tars joined onto another with cat, read as well"
    DATA_AFTER_END = "tars with other data after their end, ignored"
    NO_END_OF_STREAM = "Arrow streams with no end mark, which may have been cut short"
    DATA_AFTER_STREAM = "Arrow streams with other data after their end, ignored"
    FILES_ELSEWHERE = "images or sounds that are not in their shard, and are given as paths"
    BROKEN_HARD_LINKS = "hard links to a missing member, left out"
    BROKEN_SYMLINKS = "symbolic links to no file of their shard, in no sample"
    METADATA_FILES = "files under __MACOSX/ or __meta__/, in no sample"
    DOT_FILES = "dot files, in no sample"
    DOT_FOLDER_FILES = "files in dot folders, in no sample"
    DOTLESS_FILES = "files with no dot in their name, in no sample"
    UNMATCHED_FILES = "files that --key does not match, in no sample"
    SCATTERED_SAMPLES = "samples whose members are not adjacent"
    REPEATED_KEYS = "samples that repeat a key of their shard"
    UNCOMMON_FIELDS = "samples whose fields differ from the most common set"
    LOST_KEYS = "keys that tensordict saved without their dtype and shape"

    @property
    def is_outside_samples(self) -> bool:
        """Whether it counts members that belong to no sample."""
        return self in _OUTSIDE_SAMPLES


_OUTSIDE_SAMPLES = {
    Oddity.BROKEN_HARD_LINKS,
    Oddity.BROKEN_SYMLINKS,
    Oddity.METADATA_FILES,
    Oddity.DOT_FILES,
    Oddity.DOT_FOLDER_FILES,
    Oddity.DOTLESS_FILES,
    Oddity.UNMATCHED_FILES,
}
