"""Where a shard may end without parting an episode."""

from collections.abc import Mapping
from typing import Any

from indexer import Timeline
from indexer.schema import FieldName

_IDS = [(name,) if isinstance(name, str) else name for name in Timeline.USUAL_IDS]


class EpisodeCuts:
    """Follows the fields that usually mark episodes, through all that one writer is given."""

    def __init__(self) -> None:
        self._last_id: Any = None
        self._has_ended = True
        self.has_ids = self.has_ends = False

    def of(self, steps: Any, count: int) -> list[bool]:
        """Whether an episode starts at each step and after the last. Empty if nothing tells."""
        steps = steps if isinstance(steps, Mapping) else dict(steps.items())  # a tensorclass
        ends = _values(steps, Timeline.USUAL_END, count)
        ids = next(filter(None, (_values(steps, name, count) for name in _IDS)), [])
        if not ids and not ends:
            return []
        self.has_ids, self.has_ends = bool(ids), bool(ends)
        cuts = [self._has_ended, *map(bool, ends or [False] * count)]
        for row, (before, own) in enumerate(zip([self._last_id, *ids], ids, strict=False)):
            cuts[row] |= own != before
        self._last_id, self._has_ended = ids[-1] if ids else None, cuts[-1]
        return cuts


def _values(steps: Any, name: FieldName, count: int) -> list[Any]:
    """Empty unless there is one for each step. A row of many steps is an episode by itself."""
    dotted = ".".join(name)
    for path in (name, (dotted,), *((f"{dotted}.{end}",) for end in ("npy", "cls", "txt"))):
        value = steps
        for key in path:
            value = value.get(key, None) if isinstance(value, Mapping) else None
        if value is not None:
            value = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
            values = value if isinstance(value, list) else [value] * count
            return values if len(values) == count else []
    return []
