"""An episode as its curves and its frames, from a bounded number of its steps."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from indexer import Snapshot
from indexer.decoders.stored_value import StoredValue
from indexer.schema import KEY, FieldName, Selection
from indexer.units import counted
from tdfs.rendering.arrays import FRAME_SIDE, LazyArray, about_values, array_panel, spread
from tdfs.rendering.panels import Detail, Panel, Preview, explained, plot_of
from tdfs.rendering.samples import (
    column_panels,
    name_of,
    preview_sample,
    stored_panels,
    stored_size,
)
from tdfs.rendering.values import guarded

_Numbers: TypeAlias = dict[int, NDArray[Any] | str]  # at each step, or why it has none

_MOST_STEP_BYTES = 4096  # of a field that is read at every step
_MOST_CELLS = 100_000  # steps times fields
_MOST_CURVES = 64  # as many as a humanoid has joints
_MOST_TRIES = 8  # to find a step that decodes
_STEPS_AT_ONCE = 256


class _UncutError(Exception):
    """A row that cannot be cut into steps."""


@dataclass
class _Series:
    """One field, and the steps that have it."""

    name: FieldName
    steps: list[int] = field(default_factory=list)
    is_small: bool = True


def preview_episode(snapshot: Snapshot, number: int, steps: range, detail: Detail) -> Preview:
    """`steps` are places on the snapshot's timeline."""
    episode, title = _Episode(snapshot, steps, detail), counted(len(steps), "step")
    try:
        panels = sorted(episode.panels(), key=lambda panel: not panel.thumbnails)
    except _UncutError:
        whole = preview_sample(snapshot, episode.sample_at(0), detail)
        return replace(whole, number=number, title=title)
    for panel in panels if len(episode.shown) < len(steps) else ():
        if panel.plot:
            panel.note = (
                f"It shows {len(episode.shown):,} evenly spaced steps. {panel.note}".strip()
            )
    return Preview(number, title, panels, column_panels(snapshot, episode.sample_at(0), detail))


def preview_step(snapshot: Snapshot, steps: range, step: int, detail: Detail) -> Preview:
    """One step of an episode. Its number is that of the sample which holds it."""
    episode = _Episode(snapshot, steps, detail)
    try:
        found = islice(episode.values([step], None, lazily=True), detail.panels)
        panels = [replace(stored_panels(value, detail)[0], media_type="") for _, _, value in found]
    except _UncutError:
        panels = []
    panels.sort(key=lambda panel: not panel.thumbnails)
    return Preview(episode.sample_at(step), f"Step {step:,}", panels)


class _Episode:
    """Its steps are counted from 0."""

    def __init__(self, snapshot: Snapshot, steps: range, detail: Detail) -> None:
        self._snapshot, self._start, self._detail = snapshot, steps.start, detail
        most = _MOST_CELLS // max(1, len(snapshot.schema.fields))
        self.shown = spread(len(steps), min(detail.steps, max(most, 2 * detail.points)))

    def sample_at(self, step: int) -> int:
        return int(self._snapshot.timeline.place(np.array([self._start + step]))[0][0])

    def panels(self) -> list[Panel]:
        series = dict(islice(self._series().items(), self._detail.panels))
        panels = {name: guarded(name, partial(self._frames, name, s)) for name, s in series.items()}
        numeric = {
            name: series[name].name
            for name, panel in panels.items()
            if panel.kind in ("number", "tensor") and series[name].is_small and not panel.thumbnails
        }
        for name, found in self._numbers(numeric, frozenset(numeric.values())).items():
            if curves := _curves(panels[name].label, found, self.shown, self._detail):
                panels[name] = replace(curves, name=name)
        return list(panels.values())

    def _series(self) -> dict[str, _Series]:
        found: dict[str, _Series] = {}
        for step, name, stored in self.values(self.shown, None, lazily=True):
            series = found.get(name) or found.setdefault(name, _Series(stored.field.name))
            series.steps.append(step)
            series.is_small &= stored_size(stored) <= _MOST_STEP_BYTES
        for series in found.values():
            series.steps.sort()  # a name may have several columns
        return found

    def _frames(self, name: str, series: _Series) -> Panel:
        """Or the first step that decodes, if the field is no image."""
        detail = self._detail._replace(side=min(self._detail.side, FRAME_SIDE), frames=1)

        def at(step: int) -> Panel:
            values = self.values([step], frozenset([series.name]), lazily=True)
            return stored_panels(next(v for _, own, v in values if own == name), detail)[0]

        drawn = {}
        for step in series.steps[:_MOST_TRIES]:
            drawn[step] = panel = at(step)
            if not panel.error:
                break
        if not panel.thumbnails:
            return replace(panel, media_type="", note=f"Step {step:,} is shown.")
        later = (series.steps[n] for n in spread(len(series.steps), self._detail.frames)[1:])
        drawn |= {step: at(step) for step in later if step not in drawn}
        panel = replace(panel, media_type="", text="")
        panel.error = _first_failure({step: frame.error for step, frame in drawn.items()})
        if len({frame.note for frame in drawn.values() if not frame.error}) > 1:
            panel.note = "Each frame is drawn from its own least value to its greatest."
        panel.thumbnails = [
            thumbnail._replace(step=step)
            for step, frame in sorted(drawn.items())
            for thumbnail in frame.thumbnails[:1]
        ]
        return panel

    def _numbers(self, names: Collection[str], selection: Selection) -> dict[str, _Numbers]:
        found: dict[str, _Numbers] = defaultdict(dict)
        for step, name, stored in self.values(self.shown if names else [], selection):
            if name in names:
                try:
                    found[name][step] = np.asarray(stored.decode())
                except Exception as error:  # noqa: BLE001  (decoders raise all kinds)
                    found[name][step] = explained(error)
        return found

    def values(
        self, steps: list[int], selection: Selection, *, lazily: bool = False
    ) -> Iterator[tuple[int, str, StoredValue]]:
        for first in range(0, len(steps), _STEPS_AT_ONCE):
            some = steps[first : first + _STEPS_AT_ONCE]
            samples, places = self._snapshot.timeline.place(self._start + np.array(some))
            batch = self._snapshot.read_steps(samples, places, selection, lazily=lazily)
            if batch is None:
                raise _UncutError
            for column in batch.columns:
                if column.field != KEY and not column.field.is_branch:
                    name, having = name_of(column.field), batch.positions(column).tolist()
                    for at, value in zip(having, column.values, strict=True):
                        yield some[at], name, StoredValue(column.field, value)


def _curves(label: str, found: _Numbers, steps: list[int], detail: Detail) -> Panel | None:
    """A step that will not decode leaves a gap. None unless the others are alike, and numbers."""
    decoded = {step: np.ravel(value) for step, value in found.items() if not isinstance(value, str)}
    values = list(decoded.values())
    if len(set(map(len, values))) != 1 or not len(values[0]):
        return None
    if any(value.dtype.kind not in "biuf" for value in values):
        return None
    table = np.full((len(steps), len(values[0])), np.nan)
    table[np.searchsorted(steps, list(decoded))] = values
    panel = Panel("tensor", label, note=about_values(np.array(values)))
    panel.error = _first_failure({s: value for s, value in found.items() if isinstance(value, str)})
    if table.shape[1] <= _MOST_CURVES:
        panel.plot = plot_of(table, detail.points, f"{steps[-1]:,}")
    else:
        heat_map = array_panel(LazyArray.of(table[spread(len(table), 2 * detail.points)].T), detail)
        panel.text, panel.thumbnails = heat_map.text, heat_map.thumbnails
        panel.note = f"Its columns are steps. {panel.note}".strip()
    return panel


def _first_failure(errors: dict[int, str]) -> str:
    failures = (f"At step {step:,}: {error}" for step, error in sorted(errors.items()) if error)
    return next(failures, "")
