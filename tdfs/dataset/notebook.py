"""What a notebook shows of a dataset: its fields, and its first samples as it gives them."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from math import prod
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensorclass

from indexer.schema import KEY_FIELD
from indexer.units import counted
from tdfs.decoding.seeds import using_seeds
from tdfs.rendering.arrays import LazyArray
from tdfs.rendering.episodes import preview_episode
from tdfs.rendering.markup import html_of, stylesheet
from tdfs.rendering.panels import CARD, MOST_READ_BYTES, Preview, explained
from tdfs.rendering.samples import (
    column_panels,
    decoded_size,
    name_classes,
    preview_sample,
    stored_values,
)
from tdfs.rendering.values import value_panels
from tdfs.views.base import Origin, View

_FIRST_FEW = 4
_MOST_FIELDS = 100
_DETAIL = CARD._replace(side=320, panels=_MOST_FIELDS)


def notebook_html(view: View) -> str:
    with _random_state_kept(), using_seeds(None):
        shown = [_preview(view, number) for number in range(min(len(view), _FIRST_FEW))]
    labels = {panel.name: panel.label for preview in shown[::-1] for panel in preview.panels}
    names = [panel.name for preview in shown for panel in preview.panels]
    later = map("/".join, view.schema or ())
    names += [name for name in later if not any(n.startswith(f"{name}/") for n in names)]
    fields = {name: labels.get(name, "") for name in names if name != KEY_FIELD}
    return html_of(
        "notebook.html",
        stylesheet=stylesheet(),
        title=repr(view),
        noun="episode" if _has_episodes(view) else "sample",
        samples=len(view),
        fields=dict(islice(fields.items(), _MOST_FIELDS)),
        shown=shown,
    )


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Looking at a dataset must not change what a random transform does next."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _preview(view: View, number: int) -> Preview:
    try:
        if _decoded_size(view, number) > MOST_READ_BYTES:
            preview = _as_stored(view, number)
            preview.note = "It is large, so it is shown as it is stored."
            return preview
        sample = _plain(view.take_one(number, None))  # past `on_error`, which keeps counts
    except Exception as error:  # noqa: BLE001  (users' functions raise all kinds)
        preview = Preview(number, "", [])
        with suppress(Exception):
            preview = _as_stored(view, number)
        if not any(panel.error for panel in preview.panels):
            preview.error = explained(error)
        return preview
    if not isinstance(sample, Mapping):
        sample = dict(enumerate(sample)) if isinstance(sample, tuple) else {"value": sample}
    panels = (p for name, value in sample.items() for p in value_panels(str(name), value, _DETAIL))
    preview = Preview(number, "", [p for p in islice(panels, _MOST_FIELDS) if p.name != KEY_FIELD])
    with suppress(TypeError):  # it is from a source of a mix that has no shards
        snapshot, stored, _, steps = view.origins(number)[0]
        is_episode = steps is not None and _has_episodes(view)
        preview.title = (
            counted(len(steps or ()), "step") if is_episode else snapshot.locate(stored).key
        )
        name_classes(snapshot, preview.panels if view.schema else [])
        names = {panel.name for panel in preview.panels}
        columns = column_panels(snapshot, stored, _DETAIL)
        preview.columns = [panel for panel in columns if panel.name not in names]
    return preview


def _has_episodes(view: View) -> bool:
    return bool(view.table and view.table.ranges and view.table.ranges.kind == "episodes")


def _as_stored(view: View, number: int) -> Preview:
    snapshot, stored, _, steps = view.origins(number)[0]
    if steps is not None and len(steps) > 1:
        return preview_episode(snapshot, number, steps, _DETAIL)
    preview = preview_sample(snapshot, stored, _DETAIL)
    preview.number = number
    return preview


def _decoded_size(view: View, number: int) -> int:
    """Roughly what reading a sample would take, from the index and the fields' headers."""
    try:
        origins = view.origins(number)
    except TypeError:
        return 0
    return sum(map(_size_of, origins))


def _size_of(origin: Origin) -> int:
    snapshot, number, selection, steps = origin
    size = sum(map(decoded_size, stored_values(snapshot, number, selection)))
    if steps is None:
        return size
    return size // max(1, prod(snapshot.timeline.shape_of(number))) * len(steps)


def _plain(value: Any) -> Any:
    """In terms that need no torch."""
    if isinstance(value, TensorDictBase) or is_tensorclass(value):
        try:
            value = value.to_dict()
        except RuntimeError:  # a lazy stack whose members differ in shape
            value = {"steps": list(value.unbind(0))}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_nested:
        return _plain(list(value.unbind()))
    try:
        return LazyArray.of(value.numpy(force=True))
    except (TypeError, RuntimeError):  # NumPy has no such dtype or layout
        if value.layout == torch.strided and value.is_floating_point() and not value.is_meta:
            dtype = str(value.dtype).removeprefix("torch.")
            return LazyArray.of(value.float().numpy(force=True), dtype)
        return value
