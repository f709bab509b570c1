"""Reading users' SQL closely enough to catch what SQLite would silently take another way.

SQLite takes a "quoted" name that is no column for a string, so `"scroe" > 0.3` holds for every
sample. A name in `backticks` has no such second meaning, which is how the two are told apart here.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from indexer.database.rows import stored_integer

_TOKEN = re.compile(
    r"""
    (?P<skip> \s+ | --[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?P<quoted> "(?:[^"]|"")*" )
    | (?P<string> [xX]?'(?:[^']|'')*' )
    | (?P<number> (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w* )
    | (?P<name> `(?:[^`]|``)*` | \[[^\]]*\] | [^\W\d][\w$]* )
    | (?P<other> [?:@$]\w* | [<>=!]=|<>|<<|>>|\|\||->>?|. )
    """,
    re.VERBOSE | re.DOTALL,
)
_MATCHES = {"=", "==", "!=", "<>", "is", "like", "glob", "regexp", "match"}
_BEFORE_A_STAR = {"select", "distinct", "all", ",", "."}  # that is no multiplication
_NOT_COLUMNS = {"null", "true", "false", "end", "not"}


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int

    @property
    def unquoted(self) -> str:
        return self.text[1:-1].replace('""', '"')


class QuotedString(NamedTuple):
    """Text in double quotes that names no column."""

    text: str
    is_matched: bool  # against a real column, as in `key = "a"`, so that it is plainly a string


def quoted_strings(sql: str, compiles: Callable[[str], bool]) -> Iterator[QuotedString]:
    """For a statement that compiles as it is."""
    tokens = _tokens(sql)
    quoted = [at for at, token in enumerate(tokens) if token.kind == "quoted"]

    def strings_among(places: list[int]) -> list[int]:
        names = {at: "`" + tokens[at].unquoted.replace("`", "``") + "`" for at in places}
        if not places or compiles(_replaced(sql, tokens, names)):
            return []
        if len(places) == 1:
            return places
        return strings_among(places[: len(places) // 2]) + strings_among(places[len(places) // 2 :])

    strings = strings_among(quoted)
    for at in strings:
        tokens[at] = tokens[at]._replace(kind="string")
    lists = _list_openings(tokens)
    for at in strings:
        yield QuotedString(tokens[at].unquoted, _is_matched(tokens, at, lists.get(at)))


def columns_named(sql: str, names: Iterable[str]) -> list[str]:
    """Those that a statement may use. One too many costs only time."""
    words = ["", *(token.text.lower() for token in _tokens(sql))]
    is_every_column = (word == "*" and last in _BEFORE_A_STAR for last, word in pairwise(words))
    if any(is_every_column) or any(word.startswith(("natural", "pragma")) for word in words):
        return list(names)
    text = sql.lower()
    text += "".join(text.replace(2 * quote, quote) for quote in "\"'`")  # as a name has them
    return [name for name in names if name.lower() in text]


def with_large_integers_as_text(sql: str) -> str:
    """As columns store them. SQLite would round such a literal to a float."""
    tokens = _tokens(sql)
    whole = {at: t.text for at, t in enumerate(tokens) if t.text.isascii() and t.text.isdigit()}
    stored = {at: stored_integer(int(text)) for at, text in whole.items() if len(text) < 100}
    large = {at: f"'{text}'" for at, text in stored.items() if isinstance(text, str)}
    return _replaced(sql, tokens, large)


def _tokens(sql: str) -> list[_Token]:
    matches = (match for match in _TOKEN.finditer(sql) if match.lastgroup != "skip")
    return [_Token(str(match.lastgroup), match[0], *match.span()) for match in matches]


def _replaced(sql: str, tokens: list[_Token], texts: dict[int, str]) -> str:
    pieces, done = [], 0
    for at, text in sorted(texts.items()):
        pieces += [sql[done : tokens[at].start], text]
        done = tokens[at].end
    return "".join([*pieces, sql[done:]])


def _list_openings(tokens: list[_Token]) -> dict[int, int]:
    """For each token inside brackets, the place of the innermost opening one."""
    openings, found = [], {}
    for at, token in enumerate(tokens):
        if token.text == "(":
            openings.append(at)
        elif token.text == ")":
            del openings[-1:]
        elif openings:
            found[at] = openings[-1]
    return found


def _is_matched(tokens: list[_Token], at: int, opening: int | None) -> bool:
    def word(place: int) -> str:
        return tokens[place].text.lower() if 0 <= place < len(tokens) else ""

    def is_column(place: int) -> bool:
        is_name = bool(word(place)) and tokens[place].kind in ("name", "quoted")
        return is_name and word(place) not in _NOT_COLUMNS and word(place + 1) != "("

    def follows_column(operator: int) -> bool:
        return is_column(operator - 2 if word(operator - 1) == "not" else operator - 1)

    if opening is not None and word(opening - 1) == "in" and word(at - 1) in ("(", ","):
        return follows_column(opening - 1)
    before = at - 2 if (word(at - 2), word(at - 1)) == ("is", "not") else at - 1
    if word(before) in _MATCHES:
        return follows_column(before)
    return word(at + 1) in _MATCHES and is_column(at + 2)
