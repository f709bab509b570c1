"""What the text in a table's cells stands for: numbers, truth values, missing values or words."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from indexer.errors import SourceError

_UNSIGNED = r"(?:(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?"
_WITH_COMMA = r"[0-9]+(?:(?:\.[0-9]{3})*,[0-9]+(?:e[-+]?[0-9]+)?|(?:,[0-9]{3})+(?:\.[0-9]+)?)"
_WHOLE = re.compile(r"\s*[-+]?(?:0|[1-9][0-9]{0,99})\s*")
_NUMBER = re.compile(rf"\s*[-+]?(?:{_UNSIGNED}|(?a:inf|infinity))\s*", re.IGNORECASE)
# Numbers as they are written for people, whose value would be a guess.
_FORMATTED = re.compile(
    rf"[-+\N{{MINUS SIGN}}]?[$€£¥]?\s?(?:{_UNSIGNED}|(?P<comma>{_WITH_COMMA}))\s?[%$€£¥]?", re.I
)
# What spreadsheets, R, pandas and databases write for a missing value.
_MISSING = re.compile(
    r"|(?P<word>na|none|null)|n/a|<na>|[-+]?nan|\\n|#n/?[advb]|#[a-z/0]{3,8}[!?]|err:5[0-9]{2}",
    re.IGNORECASE,
)
_TRUTH = {"true": 1, "false": 0}
_SAMPLED_CELLS = 64  # of each chunk


@dataclass
class ColumnType:
    """What a column of delimited text holds, as far as its cells have been seen."""

    has_numbers: bool = False
    has_fractions: bool = False
    has_formatted: bool = False
    has_words: bool = False
    may_have_words: bool = False  # such as NA, which is also a country
    comma: str = ""  # where the first number with one is
    marks: dict[str, int | None] = field(default_factory=dict)  # missing and truth values

    def see(self, texts: Sequence[str], file: str) -> None:
        if self.has_words:
            return
        distinct = set(texts)
        rest = [text for text in distinct if not _WHOLE.fullmatch(text)]
        odd = [text for text in rest if not _NUMBER.fullmatch(text)]
        self.has_numbers |= len(odd) < len(distinct)
        self.has_fractions |= len(odd) < len(rest)
        for text in sorted(odd):
            bare = text.strip()
            if missing := _MISSING.fullmatch(bare):
                self.marks[text] = None
                self.may_have_words |= bool(missing["word"])
            elif bare.lower() in _TRUTH:
                self.marks[text], self.has_numbers = _TRUTH[bare.lower()], True
            elif formatted := _FORMATTED.fullmatch(bare):
                self.has_formatted = True
                if formatted["comma"] and not self.comma:
                    self.comma = f"{file}: {text!r}"
            else:
                self.has_words = True
                return

    def refuse_commas(self, column: str) -> None:
        if self.comma and not self.has_words:
            raise SourceError(
                f"{self.comma} in the column {column!r} has a decimal comma, or one between "
                "thousands. Write numbers as in 1234.5; if these are text, attach JSON Lines or "
                "Parquet"
            )

    def values(self, texts: Sequence[str]) -> list[Any]:
        """Once every cell has been seen."""
        if self.has_words or self.has_formatted or (self.may_have_words and not self.has_numbers):
            return [text or None for text in texts]
        parse, marks = float if self.has_fractions else int, self.marks
        return [marks[text] if text in marks else parse(text) for text in texts]


class TextSurvey:
    """Tells from a sample of a column's text whether it was meant to be numbers."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def see(self, values: Sequence[Any]) -> None:
        texts = [value for value in values if type(value) is str]
        step = len(texts) // _SAMPLED_CELLS + 1
        for bare in filter(None, map(str.strip, texts[::step])):
            is_number = bare.lower() in _TRUTH or _FORMATTED.fullmatch(bare)
            kind = "number" if is_number else "missing" if _MISSING.fullmatch(bare) else "word"
            self._counts[kind] += step
            self._examples.setdefault(kind, bare[:40])

    def misleading_examples(self) -> list[str]:
        """There are none if it is plainly a column of words."""
        counts = self._counts
        is_words = counts["word"] and counts["word"] >= counts["number"]
        return [] if is_words else list(self._examples.values())
