"""`VideoDecoder`: which frames of a video to take. `ImageDecoder` crops and resizes them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from random import Random
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from indexer.content import Content
from indexer.extras import import_extra
from indexer.schema import Integers
from tdfs.arguments import positive, proportion
from tdfs.decoding.image_decoder import RATIO, SCALE, Bounds, ImageDecoder, Picture
from tdfs.decoding.seeds import take_seeds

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
    size: int | Sequence[int] | None = None
    crop: Literal["center", "random"] | None = None
    scale: Bounds = SCALE
    ratio: Bounds = RATIO
    flip: bool = False
    _images: ImageDecoder = field(init=False, repr=False, compare=False)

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
        options: dict[str, Any] = {n: getattr(self, n) for n in ("crop", "scale", "ratio", "flip")}
        object.__setattr__(self, "_images", ImageDecoder(self.size, **options))

    @property
    def is_random(self) -> bool:
        return self.start == "random" or self._images.is_random

    def __call__(self, raw: bytes) -> torch.Tensor:
        """One video file, for use in a function of your own."""
        return self.clip(raw, take_seeds(1)[0] if self.is_random else None)

    def clip(self, stored: Content | bytes, seed: str | None) -> torch.Tensor:
        from indexer.decoders.video import Video, empty_frames

        video = Video(stored)
        numbers = self._numbers(video, seed)
        clip = empty_frames(len(numbers), self._images.size_for(video.size))
        for number, pixels in video.frames(numbers.tolist()):
            first, last = numbers.searchsorted([number, number + 1])
            clip[first:last] = self._images.result(Picture.of(pixels), seed)
        return torch.from_numpy(clip)

    def fetch(self, stored: Content | bytes, seed: str | None) -> None:
        from indexer.decoders.video import Video

        (video := Video(stored)).fetch(self._numbers(video, seed).tolist())

    def _numbers(self, video: "Video", seed: str | None) -> Integers:
        if self.fps is None:
            return np.linspace(0, len(video) - 1, self.frames or len(video)).round().astype(int)
        seconds, duration = video.packets.seconds, video.packets.duration
        spare = max(0, duration - self.frames / self.fps) if self.frames else 0
        start = self.start
        if isinstance(start, str):
            start = spare * (Random(f"{seed}/start").random() if start == "random" else 0.5)
        slack = video.packets.tick / 2 + 1e-9  # by which a file may have rounded a frame's time
        count = self.frames or max(1, int(np.ceil((duration - start - slack) * self.fps)))
        times = seconds[0] + start + np.arange(count) / self.fps
        numbers: Integers = seconds.searchsorted(times + slack, "right") - 1
        return numbers
