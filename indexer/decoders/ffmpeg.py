"""Opening audio or video with any accepted release of PyAV."""

from typing import Any


def open_container(av: Any, file: Any, options: dict[str, str], buffer_size: int) -> Any:
    # A title need not be UTF-8. PyAV 18 must be told so, and 19 refuses to be.
    of_tags = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    return av.open(file, container_options=options, buffer_size=buffer_size, **of_tags)
