"""Printing. Names come from other people's archives, so none may drive the terminal."""

import re
import sys

from indexer.names import to_bytes

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _printable(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(match[0])[1:-1]

    return _UNPRINTABLE.sub(escape, text)


def emit(*cells: str, separator: str = "\t") -> None:
    """A line of data. Into a pipe, bytes that are not UTF-8 go as they are."""
    if sys.stdout.isatty():
        line = separator.join(map(_printable, cells))
    else:
        line = separator.join(_keeping_raw_bytes(cell) for cell in cells)
    sys.stdout.buffer.write(to_bytes(line) + b"\n")
    if sys.stdout.line_buffering:
        sys.stdout.buffer.flush()


def say(message: str) -> None:
    """Progress, a warning or an error."""
    sys.stdout.flush()
    print(_printable(message), file=sys.stderr)


def _keeping_raw_bytes(text: str) -> str:
    return _UNPRINTABLE.sub(
        lambda m: m[0] if "\udc80" <= m[0] <= "\udcff" else _printable(m[0]), text
    )
