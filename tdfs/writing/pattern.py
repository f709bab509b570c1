"""The names of a series of shards, as in `out/train-%05d.tar`."""

import os
import re
from pathlib import Path

_SUFFIXES = (".tar", ".tar.zst", ".tdz")

_CONVERSION = re.compile(r"%%|%(?:0(\d{1,2}))?d")


class Pattern:
    """`%d` or `%05d` in the file name is the number, `%%` is `%`, and any other `%` is itself."""

    def __init__(self, pattern: str | os.PathLike[str]) -> None:
        self.text = os.fspath(pattern)
        folder, name = os.path.split(self.text)
        numbers = _numbers_in(name)
        if cause := _fault(self.text, name, len(numbers)):
            raise ValueError(f"{self.text}: {cause}")
        self.folder = Path(os.path.expanduser(_literal(folder))).resolve()
        self.suffix = next(filter(name.endswith, _SUFFIXES))
        self.is_numbered = bool(numbers)
        start, end = numbers[0].span() if numbers else (len(name), len(name))
        self._head, self._tail = _literal(name[:start]), _literal(name[end:])
        self._width = int(numbers[0][1] or 0) if numbers else 0

    def path(self, number: int) -> Path:
        digits = str(number).zfill(self._width) if self.is_numbered else ""
        return self.folder / f"{self._head}{digits}{self._tail}"

    def existing(self) -> list[Path]:
        """The files that have one of its names, in order."""
        try:
            names = os.listdir(self.folder)
        except FileNotFoundError:
            return []
        numbers = (self._number_of(name) for name in names)
        return list(map(self.path, sorted(number for number in numbers if number is not None)))

    def _number_of(self, name: str) -> int | None:
        digits = name.removeprefix(self._head).removesuffix(self._tail)
        number = int(digits) if digits.isdecimal() else 0
        return number if self.path(number).name == name else None


def _numbers_in(text: str) -> list[re.Match[str]]:
    return [match for match in _CONVERSION.finditer(text) if match[0] != "%%"]


def _literal(text: str) -> str:
    return text.replace("%%", "%")


def _fault(text: str, name: str, numbers: int) -> str | None:
    if "\0" in text or re.match(r"\w+://|pipe:", text):
        return "shards are written to a local path"
    if not name.endswith(_SUFFIXES):
        return f"the name must end in one of {', '.join(_SUFFIXES)}"
    if name.startswith("."):
        return "the name starts with a dot, which would hide the shards from indexing"
    if re.search(r"\{\d+\.\.\d+\}", name):
        return "a brace list names shards to read; to number new ones, write as in %05d"
    if numbers > 1:
        return "the name has more than one number; write %% for a percent sign"
    if not numbers and _numbers_in(text):
        return "the number must be in the file's name, not in a folder's"
    return None
