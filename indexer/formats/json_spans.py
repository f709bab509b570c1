"""Where values lie in a JSON text, so that one can later be read without parsing the rest.

Texts are bytes decoded as Latin-1, which makes every position a byte offset.
"""

import json
import re
from collections.abc import Iterator

_DECODER = json.JSONDecoder()
_SEPARATORS = re.compile(r"[\s,:]*")


def items(text: str, start: int) -> Iterator[tuple[int, int]]:
    """Start and end of each item of the valid array or object at `start`. Keys are items too."""
    position = start + 1
    while True:
        match = _SEPARATORS.match(text, position)
        position = match.end() if match else position
        if text[position] in "]}":
            return
        _, end = _DECODER.raw_decode(text, position)
        yield position, end
        position = end


def members(text: str) -> dict[str, tuple[int, int]]:
    """Start and end of each value of the top-level object."""
    spans = list(items(text, text.index("{")))
    return {
        json.loads(text[start:end].encode("latin-1")): value
        for (start, end), value in zip(spans[::2], spans[1::2], strict=True)
    }
