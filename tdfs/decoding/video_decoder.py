"""`VideoDecoder`: which frames of a video to take. `ImageDecoder` crops and resizes them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from indexer.content import Content
from indexer.extras import import_extra
from indexer.schema import Integers
from tdfs.arguments import positive, proportion
from tdfs.decoding.image_decoder import (
    RATIO,
    SCALE,
    Bounds,
    ImageDecoder,
    LazyImage,
    cropped,
    is_random,
    result_size,
)
from tdfs.decoding.seeds import CURRENT_SEEDS, next_seeds

if TYPE_CHECKING:
    from indexer.decoders.video import Video


@dataclass(frozen=True)
class VideoDecoder:
    """For `decode=`: some frames of an MP4, MOV, MKV or WebM video, as uint8 `[frames, 3, H, W]`.

    Args:
        frames: How many; by default all. Without `fps` they are spread evenly over the video.
        fps: Take the frames that are shown so many times a second. Past the end the last repeats.
        start: With `fps`, where they begin: "center", "random", or so many seconds in.
        size: This and the rest are `ImageDecoder`'s. All the frames of a clip get one crop.
    """

    frames: int | None = None
    _: KW_ONLY
    fps: float | None = None
    start: Literal["center", "random"] | float = "center"
    size: int | Sequence[int] | Sequence[Sequence[int]] | None = None
    crop: Literal["center", "random"] | None = None
    scale: Bounds = SCALE
    ratio: Bounds = RATIO
    flip: bool = False

    def __post_init__(self) -> None:
        import_extra("av", "video")
        if self.frames is not None:
            object.__setattr__(self, "frames", positive("frames", self.frames))
        if self.fps is not None and not proportion("fps", self.fps):
            raise ValueError("fps must be above 0")
        if self.start not in ("center", "random"):
            proportion("start, if it is not 'center' or 'random',", self.start)
        if self.start != "center" and self.fps is None:
            raise ValueError("start needs fps, since without it the frames cover the whole video")
        Clips(self)  # which checks the rest

    def __call__(self, raw: bytes) -> torch.Tensor:
        """One video file, for use in a function of your own."""
        clips = Clips(self)
        seed = next_seeds(CURRENT_SEEDS.get(), 1)[0] if clips.is_random else None
        return clips.decode(raw, seed)


class Clips:
    """A `VideoDecoder` at work."""

    def __init__(self, options: VideoDecoder) -> None:
        named: dict[str, Any] = {n: getattr(options, n) for n in ("crop", "scale", "ratio", "flip")}
        self._options, self._images = options, ImageDecoder(options.size, **named)
        self.is_random = options.start == "random" or is_random(self._images)

    def decode(self, stored: Content | bytes, seed: str | None) -> torch.Tensor:
        from indexer.decoders.video import Video, empty_frames

        video = Video(stored)
        numbers = self._numbers(video, seed)
        clip = empty_frames(len(numbers), result_size(self._images, video.size))
        for number, pixels in video.frames(numbers.tolist()):
            first, last = numbers.searchsorted([number, number + 1])
            clip[first:last] = cropped(self._images, LazyImage.of(pixels), seed)
        return torch.from_numpy(clip)

    def fetch(self, stored: Content | bytes, seed: str | None) -> None:
        from indexer.decoders.video import Video

        (video := Video(stored)).fetch(self._numbers(video, seed).tolist())

    def _numbers(self, video: "Video", seed: str | None) -> Integers:
        frames, fps, start = self._options.frames, self._options.fps, self._options.start
        if fps is None:
            return np.linspace(0, len(video) - 1, frames or len(video)).round().astype(int)
        seconds, duration = video.packets.seconds, video.packets.duration
        spare = max(0, duration - frames / fps) if frames else 0
        if isinstance(start, str):
            start = spare * (Random(f"{seed}/start").random() if start == "random" else 0.5)
        slack = video.packets.tick / 2 + 1e-9  # by which a file may have rounded a frame's time
        count = frames or max(1, int(np.ceil((duration - start - slack) * fps)))
        times = seconds[0] + start + np.arange(count) / fps
        numbers: Integers = seconds.searchsorted(times + slack, "right") - 1
        return numbers
