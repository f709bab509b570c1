"""Sound files, read by libsndfile."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.sound_faults import check_ogg_pages, promised_frames
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_UNKNOWN_FRAMES = (1 << 63) - 1


class Sound(NamedTuple):
    """A recording. A dataset makes two fields of it."""

    frames: NDArray[np.float32]  # [frames] or [frames, channels]
    rate: int


def parser() -> Callable[[bytes], Sound]:
    return partial(_read, import_extra("soundfile", "audio"))


def read_audio(raw: bytes) -> Sound:
    return parser()(raw)


def duration(content: Content) -> float:
    """In seconds."""
    soundfile = import_extra("soundfile", "audio")
    with ContentFile(content) as file, _open(soundfile, file, content) as sound:
        return _length(sound, content) / int(sound.samplerate)


def _read(soundfile: ModuleType, raw: bytes) -> Sound:
    content = InMemory(raw)
    with ContentFile(content) as file, _open(soundfile, file, content) as sound:
        length = _length(sound, content)
        if sound.format == "OGG":
            check_ogg_pages(raw)
        if 4 * sound.frames * sound.channels > MAX_FIELD_BYTES:
            raise ValueError(f"as float32 it is past the limit of {MAX_FIELD_BYTES} bytes")
        try:
            frames = sound.read(sound.frames, "float32")
        except soundfile.LibsndfileError as error:
            cause = error.error_string.rstrip(".") or f"libsndfile's error {error.code}"
            raise ValueError(f"the sound is cut short or damaged ({cause})") from None
        if len(frames) < length:
            raise ValueError(f"only {len(frames)} of the sound's {length} frames can be read")
        return Sound(frames, sound.samplerate)


def _open(soundfile: ModuleType, file: ContentFile, content: Content) -> Any:
    try:
        return soundfile.SoundFile(file)
    except soundfile.LibsndfileError:
        raise ValueError(
            "not a sound, a damaged one, or of a kind that libsndfile does not read "
            f"(it starts with {peek(content, 0, 12)!r})"
        ) from None


def _length(sound: Any, content: Content) -> int:
    if sound.frames == _UNKNOWN_FRAMES:
        raise ValueError("the sound does not say how long it is: it was cut, or written to a pipe")
    return promised_frames(sound.format, content, sound.frames)
