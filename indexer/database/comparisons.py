"""Finding where a statement takes a column of text for numbers, or the reverse.

SQLite puts any text above every number, and reads a word as 0, so it would answer in silence.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import Flag, auto
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Type(Flag):
    UNKNOWN = 0
    NUMBER = auto()
    TEXT = auto()
    MIXED = NUMBER | TEXT


class Term(NamedTuple):
    """A word in lower case, or a value or an expression with its type and a column of that type."""

    word: str
    type: Type = Type.UNKNOWN
    column: str | None = None


_CLAUSES = {
    *("select", "from", "where", "having", "on", "by", "order", "group", "limit", "offset"),
    *("union", "except", "intersect", "join", "and", "or", "when", "then", "else", "as", ","),
}
_CONDITIONS = {"where", "having", "and", "or"}
_COMPARISONS = {"=", "==", "!=", "<>", "<", "<=", ">", ">=", "is", "in", "between"}
_ARITHMETIC = {"+", "-", "*", "/", "%", "&", "|", "<<", ">>"}
_IGNORED = {"not", "distinct", "all", "asc", "desc"}
_OF_NUMBERS = {"abs", "round", "avg", "sum", "total", "floor", "ceil", "sqrt", "ln", "log", "exp"}
_COUNTS = {"count", "length", "instr", "random", "julianday", "unixepoch"}
_OF_TEXT = {"lower", "upper", "trim", "ltrim", "rtrim", "substr", "replace", "printf", "typeof"}
_CHOICES = {"", "coalesce", "ifnull", "min", "max"}  # these give one of their arguments
_NUMBER = Term("", Type.NUMBER)


class MixedTypesError(Exception):
    """Its argument is the column."""


class ChainedComparisonError(Exception):
    """As in `1 < age < 9`, which SQL reads otherwise than Python. Its argument is the column."""


def type_of_classes(classes: Collection[type]) -> Type:
    held = Type.UNKNOWN
    for bases, own in ((str, Type.TEXT), ((int, float, np.number, np.bool_), Type.NUMBER)):
        held |= own if any(issubclass(one, bases) for one in classes) else Type.UNKNOWN
    return held


def check_types(terms: Sequence[Term]) -> None:
    """Raises one of the errors above. An expression whose type is unknown passes."""
    _group("", iter(terms), is_condition=False)


def _group(function: str, rest: Iterator[Term], *, is_condition: bool) -> Term:
    """Takes terms up to a closing bracket, or the END of a CASE."""
    terms: list[Term] = []
    parts, is_between = [("where" if is_condition else ",", terms)], False
    while (term := next(rest, None)) and term.word != ("end" if function == "case" else ")"):
        if term.word in ("(", "case"):
            is_call = terms and terms[-1].word.isidentifier() and terms[-1].word not in _COMPARISONS
            name = terms.pop().word if is_call else term.word.strip("(")
            is_test = not (terms or name) and parts[-1][0] in _CONDITIONS
            terms.append(_group(name, rest, is_condition=is_test)._replace(word=""))
        elif term.word == "and" and is_between:
            terms.append(Term("between"))
            is_between = False
        elif term.word in _CLAUSES:
            parts.append((term.word, terms := []))
        elif term.word == "." and terms:
            terms.pop()  # the name of a table
        elif term.word not in _IGNORED:
            terms.append(term)
            is_between |= term.word == "between"
    values = [(word, _expression(terms)) for word, terms in parts if terms]
    if not is_condition or len(values) > 1:  # else the brackets may hold only an operand
        for value in (value for word, value in values if word in _CONDITIONS):
            _joined([value, _NUMBER])
    return _result(function, values, parts[-1][1])


def _result(function: str, values: list[tuple[str, Term]], last: list[Term]) -> Term:
    """`values` has each argument or clause with the word before it. `last` is the last one's."""
    if function in _OF_NUMBERS:
        return _joined([*(value for _, value in values), _NUMBER])
    if function in _COUNTS | _OF_TEXT:
        return _NUMBER if function in _COUNTS else Term("", Type.TEXT)
    if function == "cast" and last:
        is_text = last[0].word in ("text", "char", "varchar")
        return Term("", Type.TEXT) if is_text else _NUMBER
    if not values or function not in _CHOICES | {"case", "nullif"}:
        return Term("")
    if values[0][0] == "select" or function == "nullif":
        return values[0][1]
    words = ("then", "else") if function == "case" else (",", "where")
    results = [value for word, value in values if word in words]
    return _joined(results, is_compared=function in ("min", "max") and len(results) > 1)


def _expression(terms: list[Term]) -> Term:
    cuts = [-1, *(at for at, term in enumerate(terms) if term.word in _COMPARISONS), len(terms)]
    operands = [_operand(terms[start + 1 : stop]) for start, stop in pairwise(cuts)]
    if len(operands) == 1:
        return operands[0]
    for (before, after), middle in zip(pairwise(cuts[1:-1]), operands[1:], strict=False):
        if middle.column and {terms[before].word, terms[after].word} <= {"<", "<=", ">", ">="}:
            raise ChainedComparisonError(middle.column)
    if all(terms[at].word == "between" for at in cuts[2:-1]):  # `a = b = 1` compares a truth value
        is_null_test = terms[-1].word == "null"
        _joined(operands, is_compared=not is_null_test)
    return _NUMBER


def _operand(terms: list[Term]) -> Term:
    words = {term.word for term in terms}
    if words & {"like", "glob", "regexp", "match", "||", "->", "->>"}:
        return Term("")
    if words & _ARITHMETIC:
        return _joined([*terms, _NUMBER])
    return terms[0] if len(terms) == 1 or "collate" in words else Term("")


def _joined(terms: list[Term], *, is_compared: bool = True) -> Term:
    types = Type.UNKNOWN
    for term in terms:
        types |= term.type
    columns = sorted((term for term in terms if term.column), key=lambda term: -term.type.value)
    if columns and types == Type.MIXED and is_compared:
        raise MixedTypesError(columns[0].column)
    return Term("", types, columns[0].column if columns else None)
