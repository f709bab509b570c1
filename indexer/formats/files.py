"""A folder of loose files, grouped into samples as those of a tar are, but at the last dot."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import compress

import numpy as np
import xxhash
from numpy.typing import NDArray

from indexer.batch import Column, Spans, in_chunks, narrowed, positions_by_value
from indexer.decoders.media import VideoFile
from indexer.decoders.registry import named_decoders
from indexer.errors import QueryError, ShardError, StaleShardError, stale
from indexer.formats.base import SPLIT_ROWS, Format, Priority, Scan, ScanStream
from indexer.formats.path_table import intern
from indexer.key_pattern import DOTLESS_FILES, REPEATED_KEYS, KeyPattern
from indexer.names import folder_of, splits_of_folders, to_bytes, to_text
from indexer.options import BuildOptions
from indexer.schema import Field, Integers, Kind
from indexer.storage.extents import ShardStream
from indexer.storage.globs import Exclusion
from indexer.storage.loose import LooseFile, LooseFiles, extensions_of
from indexer.storage.stream import Stream, thread_map

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")

_ABOUT = re.compile(
    r"(?i:readme|licen[cs]e|copying)(?:\.(?i:txt|md|rst|html|pdf))?|metadata\.(?:csv|jsonl|parquet)"
)
_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_FILES_FOR_EACH_MEDIA_FILE = 8  # with more, an image is an illustration and not a sample
_FILE_BITS = 44  # of an address in `_BatchFiles`


@cache
def _extensions(*gives: str) -> frozenset[str]:
    decoders = (one for one in named_decoders().values() if not gives or one.gives in gives)
    return frozenset(f".{extension}" for one in decoders for extension in one.extensions)


def is_media(extension: str) -> bool:
    """Whether it is that of an image, audio, a video or an array."""
    return extension.lower() in _extensions("image", "audio", "array") | {".npz"}


def is_media_or_text(extension: str) -> bool:
    """Whether it is that of an image, audio, a video or text."""
    lower = extension.lower()
    return lower in _extensions("image", "audio", "text") or lower[1:] in VideoFile.extensions


def is_decoded(extension: str) -> bool:
    return extension.lower() in _extensions()


def leading_extensions(counts: Mapping[str, int]) -> set[str]:
    """A sample has a file of one of these. The others only go with it, as a caption does."""
    media = set(filter(is_media, counts))
    if _FILES_FOR_EACH_MEDIA_FILE * sum(counts[one] for one in media) >= sum(counts.values()):
        return media
    return {extension for extension in counts if extension.lower() not in ("", *_TABLES)}


class Files(Format):
    """With columns or hashes, its scan notes each file's size and time, which readers check."""

    name, label = "files", "loose files"
    priority = Priority.LAST
    has_keys = True

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan | None:
        if not isinstance(folder := stream.origin, LooseFiles):
            return None
        if "split" in options.given and options.split == "first":
            raise QueryError(
                "the key of a loose file ends at its last dot",
                remedy=r"For the first dot, give --key '(?P<key>(.*/)?[^.]+)\.'",
            )
        scan, prefix = Scan(), stream.shard_name.rstrip("*")
        paths = _wanted(folder, options, scan.oddities)
        if options.key:
            keys, samples, names, paths = _by_pattern(scan, options.key, prefix, paths, folder.name)
        else:
            keys, samples, names = _by_last_dot(scan, prefix, paths)
        is_sample = _have_leading_file(samples, paths, len(keys))
        if not is_sample.all():
            words = "files that go with no image, audio or other data, in no sample"
            scan.oddities[words] = int((~is_sample[samples]).sum())
            scan.key_columns = [list(compress(values, is_sample)) for values in scan.key_columns]
        order = np.argsort(samples, kind="stable")
        order = order[is_sample[samples[order]]]
        paths, names = ([own[at] for at in order.tolist()] for own in (paths, names))
        scan.keys, scan.samples = list(compress(keys, is_sample)), int(is_sample.sum())
        fields, numbers = intern(names)
        counts = np.bincount(numbers).tolist()
        scan.fields = {Field((name,), Kind.FILE): n for name, n in zip(fields, counts, strict=True)}
        text = np.frombuffer(to_bytes("\0".join(["", *paths, ""])), np.uint8)
        firsts = np.flatnonzero(np.diff(samples[order], prepend=-1, append=-1))
        scan.arrays = {
            "paths": text,
            "path starts": narrowed(np.flatnonzero(text == 0) + 1),
            "fields": narrowed(numbers),
            "first files": narrowed(firsts if len(firsts) else np.zeros(1, np.int64)),
        }
        if options.key:
            scan.arrays |= _split_rows(paths, firsts, folder.name)
        if options.columns or options.hashes:
            scan.arrays |= {"states": _states(folder, paths), "place": _place(folder)}
        if paths and not folder.is_remote:
            scan.row_bytes = int(_states(folder, paths[: firsts[1]])[:, 0].sum())
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> "_Reader":
        assert isinstance(stream.origin, LooseFiles)
        return _Reader(stream.origin, scan)


def are_unchanged(folder: LooseFiles, scan: Scan) -> bool:
    """Whether no file has been written to since a scan that took values from them."""
    paths = _paths_in(scan.arrays)
    try:
        return "states" in scan.arrays and np.array_equal(
            _states(folder, paths), scan.arrays["states"]
        )
    except StaleShardError:
        return False


def rows_and_paths(arrays: Mapping[str, Integers]) -> Iterator[tuple[int, str]]:
    """Of each file of a scan, from the folder of its shard."""
    counts = np.diff(arrays["first files"]).astype(np.int64)
    return zip(np.arange(len(counts)).repeat(counts).tolist(), _paths_in(arrays), strict=True)


def _paths_in(arrays: Mapping[str, Integers]) -> list[str]:
    return to_text(arrays["paths"].tobytes()).split("\0")[1:-1]


def version_of(folder: LooseFiles) -> str:
    """For whatever is worked out from its files and kept."""
    return xxhash.xxh3_128_hexdigest(_states(folder, folder.paths()).tobytes())


def _wanted(folder: LooseFiles, options: BuildOptions, oddities: Counter[str]) -> list[str]:
    exclusion, paths = Exclusion(options.exclude), folder.paths()
    if options.exclude:
        paths = [p for p in paths if not exclusion.covers(f"{folder.folder}/{p}", folder.folder)]
    if any(map("/".join(paths).lower().__contains__, ("readme", "licen", "copying", "metadata"))):
        paths = [path for path in paths if not _ABOUT.fullmatch(path.rpartition("/")[2])]
    dotted = paths if options.key else [path for path in paths if "." in path]
    oddities += Counter({DOTLESS_FILES: len(paths) - len(dotted)})
    return dotted


def _by_last_dot(
    scan: Scan, prefix: str, paths: list[str]
) -> tuple[list[str], Integers, list[str]]:
    """The keys, and for each file its sample and its field. That of `a.nii.gz` is `nii.gz`."""
    cuts = [path.rfind(".") for path in paths]
    for at in (at for at, path in enumerate(paths) if path.endswith(".gz")):
        cuts[at] = max(paths[at].rfind(".", 0, cuts[at]), 0) or cuts[at]
    stems = [prefix + path[:cut] for path, cut in zip(paths, cuts, strict=True)]
    spelled = [path[cut + 1 :] for path, cut in zip(paths, cuts, strict=True)]
    lower = {name: name.lower() for name in set(spelled)}
    names = list(map(lower.__getitem__, spelled))
    if len(set(lower.values())) == len(lower):
        return *intern(stems), names
    seen, numbered = Counter[tuple[str, str]](), []  # `a.jpg` and `a.JPG` are two samples
    for pair in zip(stems, names, strict=True):
        numbered.append((pair[0], seen[pair]))
        seen[pair] += 1
    keys, samples = intern(numbered)
    scan.oddities += Counter({REPEATED_KEYS: sum(repeat > 0 for _, repeat in keys)})
    return [key for key, _ in keys], samples, names


def _by_pattern(
    scan: Scan, text: str, prefix: str, paths: list[str], shard: str
) -> tuple[list[str], Integers, list[str], list[str]]:
    """As `_by_last_dot`, and then the paths that match."""
    pattern = KeyPattern(text)
    samples = pattern.samples(enumerate(prefix + path for path in paths), shard, scan.oddities)
    scan.key_columns, files = pattern.values(samples), [m for own in samples for m in own]
    numbers = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    keys = [sample[0].key for sample in samples]
    return keys, numbers, [m.field for m in files], [paths[m.member] for m in files]


def _have_leading_file(samples: Integers, paths: list[str], count: int) -> NDArray[np.bool_]:
    """Whether each sample has one of the `leading_extensions`."""
    extensions, numbers = intern(extensions_of(paths))
    leading = leading_extensions(dict(zip(extensions, np.bincount(numbers), strict=True)))
    leads = np.array([one in leading or not leading for one in extensions], bool)[numbers]
    return np.bincount(samples[leads], minlength=count) > 0


def _split_rows(paths: list[str], firsts: Integers, shard: str) -> dict[str, Integers]:
    """A sample is in the split of its files. `firsts` has each one's first, and then the end."""
    folders, numbers = intern(list(map(folder_of, paths)))
    splits, arrays, is_taken = splits_of_folders(folders), {}, np.zeros_like(firsts[1:], bool)
    for split in sorted(set(filter(None, splits))):
        is_own = np.array([own == split for own in splits])[numbers]
        is_in = np.logical_or.reduceat(is_own, firsts[:-1])
        for row in np.flatnonzero(is_in & is_taken)[:1].tolist():
            files = " and ".join(paths[firsts[row] : firsts[row + 1]])
            cause = f"--key makes one sample of {files}, which are in different splits"
            raise ShardError(cause, shard=shard, remedy="Index each split's folder by itself.")
        is_taken |= is_in
        edges = np.flatnonzero(np.diff(is_in, prepend=False, append=False))
        arrays[f"{SPLIT_ROWS}{split}"] = edges.reshape(-1, 2)
    return arrays


def _opened(folder: LooseFiles, paths: Sequence[str]) -> list[LooseFile]:
    return thread_map(folder.file, paths, when=folder.is_remote)


def _states(folder: LooseFiles, paths: list[str]) -> Integers:
    states = (
        (file.size, file.mark) for some in in_chunks(paths, 4096) for file in _opened(folder, some)
    )
    return np.fromiter(states, np.dtype((np.int64, 2)), len(paths))


def _place(folder: LooseFiles) -> Integers:
    return np.array([xxhash.xxh32_intdigest(to_bytes(folder.name))])


class _Reader:
    def __init__(self, folder: LooseFiles, scan: Scan) -> None:
        self._folder, self._arrays, self._fields = folder, scan.arrays, list(scan.fields)
        # A copy elsewhere has other times, so only sizes can be compared.
        self._checks_times = np.array_equal(scan.arrays.get("place", []), _place(folder))

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        firsts, kinds = self._arrays["first files"], self._arrays["fields"]
        wanted = {self._fields.index(field) for field in fields}
        found = [
            (position, file, kinds.item(file))
            for position, row in enumerate(rows.tolist())
            for file in range(firsts.item(row), firsts.item(row + 1))
            if kinds.item(file) in wanted
        ]
        positions, numbers, own_kinds = np.array(found, np.int64).reshape(-1, 3).T
        files = _BatchFiles(self._checked(numbers.tolist()))
        sizes = np.array([file.size for file in files.files], np.int64)
        for kind, own in positions_by_value(own_kinds) if found else ():
            spans = Spans(own << _FILE_BITS, sizes[own], files)
            yield Column(
                self._fields[kind], spans, None if len(own) == len(rows) else positions[own]
            )

    def _checked(self, numbers: list[int]) -> list[LooseFile]:
        text, starts = self._arrays["paths"], self._arrays["path starts"]
        paths = [to_text(text[starts[n] : starts[n + 1] - 1].tobytes()) for n in numbers]
        files = _opened(self._folder, paths)
        if (states := self._arrays.get("states")) is not None:
            for file, (size, mark) in zip(files, states[numbers].tolist(), strict=True):
                if file.size != size or (self._checks_times and file.mark != mark):
                    raise stale(file.location, "the file has changed since its columns were taken")
        return files


class _BatchFiles(Stream):
    """The files of one batch, each at an address of its own."""

    def __init__(self, files: list[LooseFile]) -> None:
        self.files, self.name, self.size = files, "loose files", len(files) << _FILE_BITS

    def read_many(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        def read(span: tuple[int, int]) -> bytes:
            number, offset = divmod(span[0], 1 << _FILE_BITS)
            return self.files[number].read(offset, span[1]) if span[1] else b""

        is_remote = bool(self.files and self.files[0].remote)
        return thread_map(read, list(zip(offsets, sizes, strict=True)), when=is_remote)

    def version_at(self, offset: int) -> str:
        return repr(self.files[offset >> _FILE_BITS][:3])
