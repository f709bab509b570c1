"""Previews as lines for a terminal."""

from collections.abc import Iterator

from tdfs.rendering.panels import Panel, Preview

_WIDEST_NAME = 32


def lines_of(preview: Preview) -> Iterator[str]:
    """A value's own lines are indented, so that none can pass for a field or a sample."""
    place = f" ({preview.location.shard}, row {preview.location.row})" if preview.location else ""
    yield f"sample {preview.number}: {preview.title}{place}"
    rows = [(panel.name, _lines(panel)) for panel in preview.panels]
    rows += [(f"{panel.name} (column)", _lines(panel)) for panel in preview.columns]
    width = min(_WIDEST_NAME, max((len(name) for name, _ in rows), default=0))
    for name, lines in rows:
        for at, line in enumerate(lines):
            yield f"  {'' if at else name:{width}}  {line}".rstrip()
    if preview.note:
        yield f"  {preview.note}"


def _lines(panel: Panel) -> list[str]:
    if panel.error:
        return [f"error: {panel.error}"]
    lines = panel.text.removesuffix("\n").split("\n")
    if panel.kind == "json":
        lines = [" ".join(line.lstrip(" ") for line in lines)]
    elif panel.kind == "tensor" and len(lines) == 1:
        lines = [f"{panel.label} = {lines[0]}"]
    elif panel.kind not in ("text", "number"):
        has_values = panel.text and not panel.thumbnails
        lines = [panel.label, *(lines if has_values else [])]
    return [*lines, f"({panel.note})"] if panel.note else lines
