"""Sizes and counts, as people write and read them."""

import os
import re

_PREFIXES = "kmgtp"


def parse_size(text: str) -> int:
    """Bytes in `500MB`, `1.5 GiB`, `2G` or `1000`."""
    match = re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*(?:([{_PREFIXES}])(i?))?b?\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for prefix in _PREFIXES:  # noqa: B007
        size /= 1000
        if size < 1000:
            break
    return f"{size:.1f} {prefix.upper()}B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def core_count() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
