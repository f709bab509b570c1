"""Videos from FFmpeg's encoders, and their frames as a plain decode from the start gives them."""

import io
from fractions import Fraction

import av
import numpy as np

OPTIONS = {
    "libx264": {"x264-params": "keyint=8:min-keyint=8:scenecut=0:bframes=3:open-gop=1"},
    "libx265": {"x265-params": "keyint=8:min-keyint=8:bframes=3:open-gop=1:log-level=none"},
    "libvpx-vp9": {"g": "8", "deadline": "realtime"},
    "libsvtav1": {"g": "8", "preset": "12"},
}


def picture(number, size=(64, 96)):
    """A ramp that moves, with a red corner."""
    rows, columns = np.indices(size)
    pixels = (
        np.stack([rows * 2 + number * 5, columns * 2 + number, 0 * rows + number * 7], -1) % 256
    )
    pixels[:16, :16] = 255, 0, 0
    return pixels.astype("uint8")


def video_bytes(
    pictures,
    container="mp4",
    codec="libx264",
    *,
    rate=10,
    times=None,
    pixel_format="yuv420p",
    rotation=0,
    options=None,
    muxing=None,
):
    """`times` count frames of the rate. Those below 0 are hidden by an edit list."""
    file = io.BytesIO()
    with av.open(file, "w", container, container_options=muxing or {}) as output:
        stream = output.add_stream(codec, rate, options or OPTIONS[codec])
        (stream.height, stream.width, _), stream.pix_fmt = pictures[0].shape, pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        for time, pixels in zip(times or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def frames_of(video):
    with av.open(io.BytesIO(video)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)
