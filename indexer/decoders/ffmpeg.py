"""Opening audio or video with any accepted release of PyAV."""

from typing import Any

_LITTLE_PROBING = {"probesize": "32", "max_probe_packets": "1"}


def open_container(av: Any, file: Any, formats: str, buffer_size: int, **options: str) -> Any:
    """Only as one of `formats`. FFmpeg also knows playlists, which open other files and URLs."""
    options |= {"format_whitelist": formats, **_LITTLE_PROBING}
    # A title need not be UTF-8. PyAV 18 must be told so, and 19 refuses to be.
    of_tags = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    return av.open(file, container_options=options, buffer_size=buffer_size, **of_tags)
