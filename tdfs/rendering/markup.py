"""Previews as HTML. Every value is escaped, and an image is part of the page."""

from base64 import b64encode
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from indexer.units import counted, format_size


@cache
def stylesheet() -> str:
    return (files(__package__) / "templates" / "previews.css").read_text()


def html_of(template: str, /, package: str = __package__, **values: Any) -> str:
    """A template of some package, which may import `previews.html`."""
    html = _templates(package).get_template(template).render(values)
    return html.encode(errors="backslashreplace").decode()  # names need not be UTF-8


@cache
def _templates(package: str) -> Environment:
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader(__package__)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        counted=counted, size=format_size, figure=_figure, edge=_edge, embedded=_embedded
    )
    return templates


def _figure(number: float, other: float | None = None) -> str:
    """With enough digits to tell it from the other end of its axis."""
    if isinstance(number, int) or (number.is_integer() and abs(number) < 1e9):
        return f"{int(number):,}"
    enough = (n for n in range(4, 18) if other is None or f"{number:.{n}g}" != f"{other:.{n}g}")
    return f"{number:.{next(enough, 4)}g}"


def _edge(number: float | str, other: Any) -> str:
    """Of a histogram. It may be a year or a time, so it has all its digits and few commas."""
    if isinstance(number, str):
        return number
    if not float(number).is_integer() or abs(number) >= 1e20:
        return _figure(number, other)
    return f"{int(number):,}" if abs(number) >= 10_000 else str(int(number))


def _embedded(file: Any) -> str:
    """An address that holds a panel's or a thumbnail's own bytes."""
    return f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
