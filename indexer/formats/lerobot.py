"""LeRobot v2.0, v2.1 and v3.0: a Parquet file of frames, whose cameras are in videos elsewhere.

A scan looks up each of the file's episodes in `meta/`, and keeps where its videos start.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from indexer.batch import Column
from indexer.content import Whole
from indexer.decoders.media import CameraFrame
from indexer.errors import ShardError
from indexer.formats.base import Reader, Scan, ScanStream, json_array, json_in, read_side_file
from indexer.formats.columnar import Parquet
from indexer.options import BuildOptions
from indexer.schema import Field, Integers, Kind
from indexer.storage.companions import Companions
from indexer.storage.extents import ShardStream
from indexer.storage.stream import Origin

if TYPE_CHECKING:
    from indexer.decoders.video import Pixels, Video

_DATA_FILE = re.compile(r"/data/chunk-[^/]+/[^/]+\.parquet\Z")
_ROOT = "../../"
_TASK = Field(("task",), Kind.TEXT)
_TOLERANCE_SECONDS = 1e-4  # LeRobot's own
_NO_VIDEO = "cameras of episodes whose video is absent, left out"


class LeRobot(Parquet):
    name, label = "lerobot", "LeRobot"
    is_dialect = True

    def scan(self, stream: ScanStream, options: BuildOptions) -> Scan | None:  # type: ignore[override]
        if (info := _info_of(stream)) is None:
            return None
        scan = super().scan(stream, options)
        table, rows = super().open(stream, scan), np.arange(scan.samples)
        episodes, tasks = (_numbers(table, scan, n, rows) for n in ("episode_index", "task_index"))
        meta, cameras = _Meta(stream.companions, info), {}
        for name, feature in info["features"].items():
            if feature["dtype"] == "video":
                videos = meta.videos(name, np.unique(episodes).tolist())
                cameras[name] = {"videos": videos, "is_depth": _is_depth(feature)}
                scan.row_bytes += prod(feature["shape"])
                present = np.isin(episodes, list(videos))
                scan.fields[Field((name,), Kind.CAMERA)] = int(present.sum())
                if not present.all():
                    scan.oddities[_NO_VIDEO] += len(np.unique(episodes[~present]))
        texts, has_own = meta.tasks(), any(field.name == _TASK.name for field in scan.fields)
        texts = {} if has_own else {n: texts[n] for n in np.unique(tasks).tolist() if n in texts}
        if texts:
            scan.fields[_TASK] = int(np.isin(tasks, list(texts)).sum())
        scan.arrays["lerobot"] = json_array({"cameras": cameras, "tasks": texts})
        return scan

    def open(self, stream: ShardStream, scan: Scan) -> Reader:
        described = json_in(scan.arrays["lerobot"])
        added = {*described["cameras"], *_TASK.name * bool(described["tasks"])}
        stored = {field: n for field, n in scan.fields.items() if field.name[0] not in added}
        own = Scan(scan.samples, stored, arrays=scan.arrays)
        return _Reader(super().open(stream, own), own, stream.companions, **described)


def _info_of(stream: ScanStream) -> dict[str, Any] | None:
    is_data = _DATA_FILE.search(stream.path.location)
    if not (is_data and (file := stream.companions.probe(f"{_ROOT}meta/info.json"))):
        return None
    info = _json_in(file)
    if not isinstance(info, dict) or not {"codebase_version", "features"} <= info.keys():
        return None
    if info["codebase_version"] not in ("v2.0", "v2.1", "v3.0"):
        cause = f"LeRobot {info['codebase_version']} is not read, only v2.0, v2.1 and v3.0"
        raise ShardError(cause, shard=file.name, remedy="`--format parquet` gives its tables.")
    return info


def _is_depth(feature: dict[str, Any]) -> bool:
    about = feature.get("info") or feature.get("video_info") or {}
    return bool(about.get("video.is_depth_map") or about.get("is_depth_map"))


def _numbers(table: Reader, scan: Scan, name: str, rows: Integers) -> NDArray[Any]:
    columns = list(table.take(rows, [field for field in scan.fields if field.path == (name,)]))
    if len(rows) and (len(columns) != 1 or len(columns[0].values) != len(rows)):
        raise ValueError(f"every row needs its {name}")
    return np.asarray(columns[0].values if len(rows) else []).reshape(len(rows))


# The files in meta/, which a process parses once for all the shards that it scans


def _once(parse: Any) -> Any:
    return cached(LRUCache(64), key=lambda file, *more: (file.name, file.stamp, *more))(parse)


@_once
def _json_in(file: Origin) -> Any:
    return json.loads(read_side_file(file))


@_once
def _tasks_in(file: Origin) -> dict[int, str]:
    if file.name.endswith(".jsonl"):
        rows = [json.loads(line) for line in read_side_file(file).splitlines() if line.strip()]
    else:
        rows = _parquet(file).read().to_pylist()
    return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}


@_once
def _videos_in(file: Origin, camera: str) -> dict[int, tuple[int, int, float]]:
    """The chunk, the file and the start of each episode."""
    names = [f"videos/{camera}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
    episodes, *places = _parquet(file).read(["episode_index", *names]).to_pydict().values()
    return dict(zip(episodes, zip(*places, strict=True), strict=True))


def _parquet(file: Origin) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(file.as_file())


class _Meta(NamedTuple):
    companions: Companions
    info: dict[str, Any]

    @property
    def _is_version_3(self) -> bool:
        return bool(self.info["codebase_version"] == "v3.0")

    def tasks(self) -> Any:
        name = "tasks.parquet" if self._is_version_3 else "tasks.jsonl"
        return _tasks_in(file) if (file := self.companions.open(f"{_ROOT}meta/{name}")) else {}

    def videos(self, camera: str, episodes: list[int]) -> dict[int, tuple[str, float]]:
        """The path and the start of each episode whose video is there."""
        found = {}
        for episode, (parts, start) in self._places(camera, episodes):
            # Not `str.format`, with which a template could reach into Python's objects.
            path = re.sub(
                r"\{(\w+)(?::0?(\d{1,2})d)?\}",
                lambda name, parts=parts: str(parts[name[1]]).zfill(int(name[2] or 0)),  # type: ignore[misc]
                self.info["video_path"].replace("{video_key}", camera),
            )
            if path.startswith("/") or ".." in path.split("/"):
                raise ValueError(f"the video {path} is outside the dataset")
            if self.companions.may_exist(_ROOT + path):
                found[episode] = _ROOT + path, start
        return found

    def _places(self, camera: str, episodes: list[int]) -> Iterator[tuple[int, tuple[Any, float]]]:
        if not self._is_version_3:
            for episode in episodes:
                chunk = episode // self.info["chunks_size"]
                yield episode, ({"episode_chunk": chunk, "episode_index": episode}, 0)
            return
        wanted = set(episodes)
        for file in self._episode_files() if wanted else ():
            listed = _videos_in(file, camera)
            for episode in sorted(wanted & listed.keys()):
                chunk, number, start = listed[episode]
                yield episode, ({"chunk_index": chunk, "file_index": number}, start)
            if not (wanted := wanted - listed.keys()):
                return

    def _episode_files(self) -> Iterator[Origin]:
        for chunk in count():
            for number in count():
                path = f"{_ROOT}meta/episodes/chunk-{chunk:03}/file-{number:03}.parquet"
                if (file := self.companions.open(path)) is None:
                    break
                yield file
            if not number:
                return


# Reading


class _Reader:
    def __init__(
        self, table: Reader, scan: Scan, companions: Companions, cameras: Any, tasks: Any
    ) -> None:
        self._table, self._scan = table, scan
        self._cameras, self._tasks = cameras, {int(n): text.encode() for n, text in tasks.items()}
        self._open_video = lru_cache(256)(lambda path: Whole(companions.path(path).open()))

    def take(self, rows: Integers, fields: Sequence[Field]) -> Iterator[Column]:
        yield from self._table.take(rows, [field for field in fields if field in self._scan.fields])
        if _TASK in fields and self._tasks:
            numbers = _numbers(self._table, self._scan, "task_index", rows).tolist()
            yield _present(_TASK, map(self._tasks.get, numbers))
        if cameras := [field for field in fields if field.kind == Kind.CAMERA]:
            names = "episode_index", "timestamp"
            episodes, times = (_numbers(self._table, self._scan, name, rows) for name in names)
            for field in cameras:
                yield _present(field, self._frames(field.name[0], episodes.tolist(), times))

    def _frames(self, camera: str, episodes: list[int], times: NDArray[Any]) -> Iterator[Any]:
        described, by_video = self._cameras[camera], dict[str, _Frames]()
        # A late float32 timestamp is itself coarser than the tolerance.
        slacks = (_TOLERANCE_SECONDS + np.spacing(times)).tolist()
        for episode, time, slack in zip(episodes, times.tolist(), slacks, strict=True):
            path, start = described["videos"].get(str(episode), ("", 0))
            if path and path not in by_video:
                by_video[path] = _Frames(self._open_video, path, described["is_depth"])
            yield by_video[path].add(start + time, slack) if path else None


def _present(field: Field, values: Iterable[Any]) -> Column:
    found = {at: value for at, value in enumerate(values) if value is not None}
    return Column(field, list(found.values()), np.array(list(found), np.int64))


class _Frames:
    """Those of one video that a batch wants. Neighbours are decoded together, when one is used."""

    def __init__(self, open_video: Callable[[str], Whole], path: str, is_depth: bool) -> None:
        self._open, self._path, self._is_depth = open_video, path, is_depth
        self._times: list[float] = []
        self._opened: tuple[Video, dict[int, list[int]]] | None = None
        self._decoded: dict[int, Pixels] = {}

    def add(self, time: float, slack: float) -> "_Frame":
        self._times.append(time)
        return _Frame(self, time, slack)

    def pixels(self, time: float, slack: float) -> "Pixels":
        name = self._path.removeprefix(_ROOT)
        try:
            video, number, run = self.find(time)
            if abs(video.packets.seconds[number] - time) > slack:
                raise ValueError(f"it has no frame at {time:.4f} s")
            if number not in self._decoded:
                self._decoded |= video.frames(run)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return self._decoded[number]

    def find(self, time: float) -> "tuple[Video, int, list[int]]":
        """With the nearest frame, and those that are decoded with it."""
        from indexer.decoders.video import Video

        if self._is_depth:
            raise ValueError(
                "it holds depths, which are not read; leave the field out with fields="
            )
        if self._opened is None:
            video, runs = Video(self._open(self._path)), dict[int, list[int]]()
            for run in video.runs(_nearest(video, own) for own in self._times).values():
                runs.update(dict.fromkeys(run, run))
            self._opened = video, runs
        video, runs_by_frame = self._opened
        return video, (number := _nearest(video, time)), runs_by_frame[number]


def _nearest(video: "Video", time: float) -> int:
    seconds = video.packets.seconds
    after = min(int(seconds.searchsorted(time)), len(seconds) - 1)
    return after - int(after > 0 and time - seconds[after - 1] < seconds[after] - time)


class _Frame(CameraFrame):
    def __init__(self, frames: _Frames, time: float, slack: float) -> None:
        self._frames, self._time, self._slack = frames, time, slack

    def pixels(self) -> "Pixels":
        return self._frames.pixels(self._time, self._slack)

    def fetch(self) -> None:
        video, _, run = self._frames.find(self._time)
        video.fetch(run)
