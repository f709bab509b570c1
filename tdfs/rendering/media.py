"""Sound and video, which the browser plays from the file as it is stored."""

from contextlib import suppress

from indexer import (
    NAMED_CODECS,
    Content,
    Field,
    Kind,
    MissingExtraError,
    ValueMaker,
    duration,
    format_size,
)
from tdfs.rendering.panels import Detail, Panel
from tdfs.rendering.plots import plot_of

# By extension. Browsers play none of those that have no type.
_SOUNDS = {
    "wav": "audio/wav",
    "flac": "audio/flac",
    "mp3": "audio/mpeg",
    **dict.fromkeys(["ogg", "oga", "opus"], "audio/ogg"),
    **dict.fromkeys(["aif", "aiff", "au", "caf", "w64", "sph"], ""),
}
MEDIA_TYPES = _SOUNDS | {
    "m4a": "audio/mp4",
    "aac": "audio/aac",
    **dict.fromkeys(["mp4", "m4v", "mov"], "video/mp4"),
    **dict.fromkeys(["webm", "mkv"], "video/webm"),
    "ogv": "video/ogg",
}
_MOST_DRAWN_BYTES, _MOST_DRAWN_SECONDS = 8 << 20, 120


def media_panel(file: Content, extension: str, detail: Detail) -> Panel:
    media_type = MEDIA_TYPES[extension]
    label = f"{extension.upper()}, {format_size(file.size)}"
    panel = Panel("video" if media_type.startswith("video") else "audio", label)
    panel.media_type = media_type
    if not media_type:
        panel.note = "Browsers do not play this format."
    if extension in _SOUNDS and file.size <= _MOST_DRAWN_BYTES:
        with suppress(MissingExtraError):  # it plays all the same
            _add_waveform(panel, file, detail)
    return panel


def _add_waveform(panel: Panel, file: Content, detail: Detail) -> None:
    seconds = duration(file)
    panel.label += f", {seconds:.1f} s"
    parse = NAMED_CODECS["audio"].parser(Field((), Kind.FILE), ValueMaker())
    if parse and 0 < seconds <= _MOST_DRAWN_SECONDS:
        frames, rate = parse(file.read(0, file.size))
        panel.label += f", {rate:,} Hz"
        first_channel = frames.reshape(len(frames), -1)[:, 0]
        panel.plot = plot_of(first_channel, detail.points, f"{seconds:.1f} s")
