"""`AudioDecoder`: the rate and the channels that a recording is to have."""

from dataclasses import dataclass

import torch

from indexer.decoders.media import AudioFile
from tdfs.arguments import plain, positive


@dataclass(frozen=True)
class AudioDecoder:
    """For `decode=`: a recording or a video's audio, as float32 `[frames]` or `[frames, channels]`.

    Args:
        rate: Resample to so many frames a second. By default a recording keeps its rate.
        mono: Give the mean of the channels, as `[frames]`.
    """

    rate: int | None = None
    mono: bool = False

    def __post_init__(self) -> None:
        AudioFile().check_installed()
        if self.rate is not None:
            object.__setattr__(self, "rate", positive("rate", self.rate))
        if plain(self.mono) not in (True, False):
            raise TypeError(f"mono must be True or False, not {self.mono!r}")

    def __call__(self, raw: bytes) -> tuple[torch.Tensor, int]:
        """The frames and the rate of one file, for use in a function of your own."""
        from indexer.decoders.audio import read_audio

        frames, rate = read_audio(raw, self.rate, self.mono)
        return torch.from_numpy(frames), rate
