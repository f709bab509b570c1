"""Audio files, read by libsndfile."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from indexer.content import Content, ContentFile, InMemory, peek
from indexer.decoders.audio_faults import check_ogg_pages, promised_frames
from indexer.extras import import_extra
from indexer.limits import MAX_FIELD_BYTES

_UNKNOWN_FRAMES = (1 << 63) - 1


def duration(content: Content) -> float:
    """In seconds."""
    soundfile = import_extra("soundfile", "audio")
    with ContentFile(content) as file, _open(soundfile, file, content) as sound:
        return _length(sound, content) / int(sound.samplerate)


def read_audio(raw: bytes) -> tuple[NDArray[np.float32], int]:
    """`[frames]` or `[frames, channels]`, and their rate."""
    soundfile, content = import_extra("soundfile", "audio"), InMemory(raw)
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
        return frames, sound.samplerate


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
