"""What the text of a user's SQL shows, without running it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import dropwhile, pairwise
from typing import Any, NamedTuple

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
_DECIMAL = re.compile(r"[0-9.]+(?:e[-+]?[0-9]+)?")
_LETTERS = {  # which stand for words in `is_only_compared`
    **dict.fromkeys(("=", "==", "!=", "<>", "<", "<=", ">", ">="), "="),
    **{sign: sign for sign in "(),-"},
    **dict(zip(("and", "or", "not", "between", "in", "is", "null"), "&|!bis1", strict=True)),
}


class Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int

    @property
    def name(self) -> str:
        """Without its quotes."""
        is_quoted, mark = self.text[0] in '"`[', self.text[-1]
        return self.text[1:-1].replace(2 * mark, mark) if is_quoted else self.text


def quoted_strings(sql: str, compiles: Callable[[str], bool]) -> list[tuple[str, bool]]:
    """Each text in double quotes that names no column, and whether it is compared with one.

    SQLite takes such a name for a string, so `"scroe" > 0.3` holds for every sample. A name in
    `backticks` has no second meaning, which is how the two are told apart.
    """
    tokens = list(tokens_of(sql))
    in_quotes = [at for at, token in enumerate(tokens) if token.kind == "quoted"]

    def strings_among(places: list[int]) -> list[int]:
        names = {at: "`" + tokens[at].name.replace("`", "``") + "`" for at in places}
        if not places or compiles(_replaced(sql, tokens, names)):
            return []
        if len(places) == 1:
            return places
        return strings_among(places[: len(places) // 2]) + strings_among(places[len(places) // 2 :])

    strings = strings_among(in_quotes)
    for at in strings:
        tokens[at] = tokens[at]._replace(kind="string")
    return [(tokens[at].name, _is_matched(tokens, at)) for at in strings]


def names_in(sql: str, after: str = "") -> set[str]:
    """The words of a statement that may be names, in lower case and without their quotes."""
    names = map(str.lower, spellings_in(sql))
    return set(dropwhile(after.__ne__, names) if after else names)


def spellings_in(sql: str) -> list[str]:
    return [token.name for token in tokens_of(sql) if token.kind in ("name", "quoted")]


def columns_named(sql: str, names: Iterable[str]) -> list[str]:
    """Those that a statement may use. One too many costs only time."""
    words = ["", *(token.text.lower() for token in tokens_of(sql))]
    is_every_column = (word == "*" and last in _BEFORE_A_STAR for last, word in pairwise(words))
    if any(is_every_column) or any(word.startswith(("natural", "pragma")) for word in words):
        return list(names)
    text = sql.lower()
    text += "".join(text.replace(2 * quote, quote) for quote in "\"'`")  # as a name has them
    return [name for name in names if name.lower() in text]


def with_large_integers_as_text(sql: str) -> str:
    """As columns store them. SQLite would round such a literal to a float."""
    tokens = tokens_of(sql)
    whole = {at: t.text for at, t in enumerate(tokens) if t.text.isascii() and t.text.isdigit()}
    stored = {at: stored_integer(int(text)) for at, text in whole.items() if len(text) < 100}
    large = {at: f"'{text}'" for at, text in stored.items() if isinstance(text, str)}
    return _replaced(sql, tokens, large)


@lru_cache(4)
def tokens_of(sql: str) -> Sequence[Token]:
    matches = (match for match in _TOKEN.finditer(sql) if match.lastgroup != "skip")
    return tuple(Token(str(match.lastgroup), match[0], *match.span()) for match in matches)


def _replaced(sql: str, tokens: Sequence[Token], texts: dict[int, str]) -> str:
    pieces, done = [], 0
    for at, text in sorted(texts.items()):
        pieces += [sql[done : tokens[at].start], text]
        done = tokens[at].end
    return "".join([*pieces, sql[done:]])


def _is_matched(tokens: list[Token], at: int) -> bool:
    def word(place: int) -> str:
        return tokens[place].text.lower() if 0 <= place < len(tokens) else ""

    def is_column(place: int) -> bool:
        is_name = bool(word(place)) and tokens[place].kind in ("name", "quoted")
        return is_name and word(place) not in _NOT_COLUMNS and word(place + 1) != "("

    before = at - 1
    while before > 0 and word(before) == "," and tokens[before - 1].kind in ("string", "number"):
        before -= 2  # to the start of a list
    if (word(before - 1), word(before)) in (("in", "("), ("is", "not")):
        before -= 1
    elif before < at - 1 or word(before) not in _MATCHES:
        return word(at + 1) in _MATCHES and is_column(at + 2)
    return is_column(before - 2 if word(before - 1) == "not" else before - 1)


def values_of_parameters(sql: str, given: Sequence[Any] | Mapping[str, Any]) -> dict[Token, Any]:
    """For each `?`, `?2` and `:name` that has a value."""
    marks = [t for t in tokens_of(sql) if t.kind == "other" and t.text[0] in "?:@$"]
    if isinstance(given, Mapping):
        return {mark: given[mark.text[1:]] for mark in marks if mark.text[1:] in given}
    places, last = {}, 0
    for mark in marks:
        if written := re.fullmatch(r"\?([0-9]{0,9})", mark.text):
            places[mark] = int(written[1] or last + 1)
            last = max(last, places[mark])
    return {mark: given[place - 1] for mark, place in places.items() if 0 < place <= len(given)}


def stands_alone(condition: str) -> bool:
    """Whether it is sure to read only one sample, and only the columns that `names_in` finds."""
    has_odd_names = any(t.kind == "other" and not t.text.isascii() for t in tokens_of(condition))
    return not has_odd_names and names_in(condition).isdisjoint(
        ("select", "samples", "shards", "members", "rowid", "oid", "_rowid_")
    )


def functions_in(sql: str) -> set[str]:
    """The words that come before a bracket, in lower case."""
    return {first.name.lower() for first, then in pairwise(tokens_of(sql)) if then.text == "("}


def decimals_in(sql: str) -> list[str]:
    return [token.text for token in tokens_of(sql) if _DECIMAL.fullmatch(token.text.lower())]


def is_only_compared(condition: str, column: str) -> bool:
    """Whether it uses a column for nothing but to compare it with `decimals_in` or parameters."""

    def letter(token: Token) -> str:
        word = token.text.lower()
        if token.kind in ("name", "quoted") and token.name.lower() == column.lower():
            return "c"
        return "1" if _DECIMAL.fullmatch(word) or word[0] in "?:@$" else _LETTERS.get(word, "x")

    shape = "(" + "".join(map(letter, tokens_of(condition))) + ")"
    shape = re.sub("s!?", "=", shape.replace("-1", "1"))  # a subtraction leaves 11 or c1
    shape = re.sub(r"!?(b1&1|i\(1(,1)*\))", "=1", shape)
    return "b" not in shape and "c" not in re.sub(r"([(&|]!*)(c=1|1=c)(?=[)&|])", r"\1", shape)
