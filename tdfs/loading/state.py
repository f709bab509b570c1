"""Places in a run, in terms that all ranks share, and as the plain JSON of a checkpoint."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from indexer import CheckpointError

# A state has these only where they apply, so that of a plain loader stays as it was released.
_OPTIONAL: dict[str, Any] = {"terms": {}, "old_samples": None}


class Leg(NamedTuple):
    """A part of an epoch that was read with one world size."""

    start: int
    replicas: int


class Position(NamedTuple):
    """How far all ranks together have come."""

    epoch: int = 0
    delivered: int = 0  # turns, to all ranks together, without padding
    legs: tuple[Leg, ...] = ()  # kept only where the order depends on them
    follows_end: bool = False  # it was reached by finishing the epoch before
    old_samples: int | None = None  # all that this epoch covers, if the dataset has grown since

    def legs_on(self, replicas: int) -> tuple[Leg, ...]:
        """The epoch's legs, if it goes on from here with this world size."""
        if self.legs and self.legs[-1].replicas == replicas:
            return self.legs
        return (*self.legs, Leg(self.delivered, replicas))


class Bookmark:
    """`start` is where the next iteration begins, and `reached` what a checkpoint says."""

    def __init__(self) -> None:
        self.move(Position())

    def move(self, position: Position, *, is_restored: bool = False) -> None:
        self.start = self.reached = position
        self._is_restored = is_restored
        self.attempts = 0  # iterations that have begun at `start`

    def set_epoch(self, epoch: int, length: int) -> None:
        if self._is_restored and self.start.follows_end and epoch == self.start.epoch - 1:
            # A script that saved during an epoch's last step enters that epoch again.
            self.start = Position(epoch, length)
        elif epoch != self.start.epoch:
            self.move(Position(epoch))

    def advance(self, start: Position, reached: Position) -> None:
        """Note how far an iteration has come, unless the bookmark has moved since its `start`."""
        if start is not self.start:
            return
        if reached.epoch == start.epoch:
            self.reached = reached
        else:
            self.move(reached)


class Run(NamedTuple):
    """What a position is counted in."""

    dataset: str
    samples: int
    seed: int
    shuffle: bool
    window: int | None
    terms: Mapping[str, Any]  # those of the scheme. The plain epoch has none


def to_state(run: Run, position: Position) -> dict[str, Any]:
    state = {**run._asdict(), **position._asdict(), "legs": list(map(list, position.legs))}
    state["terms"] = deepcopy(run.terms)
    return {name: value for name, value in state.items() if value or name not in _OPTIONAL}


def check_same_dataset(saved: Run, run: Run) -> None:
    if (saved.dataset, saved.samples) != (run.dataset, run.samples):
        raise CheckpointError(
            f"the loader's state is for another dataset ({saved.samples} samples, identity "
            f"{saved.dataset}; this one has {run.samples} and {run.dataset}). Resume with the same "
            "shards, filters, split and mix, or start an epoch afresh with set_epoch. If shards "
            "have only been added, pass allow_growth=True."
        )


def check_same_order(saved: Run, run: Run) -> None:
    """For a position in the middle of an epoch."""
    if (saved.shuffle, saved.window) != (run.shuffle, run.window):
        raise CheckpointError(
            f"the loader's state is from the middle of an epoch with shuffle={saved.shuffle} and "
            f"window={saved.window}; finish that epoch with the same options"
        )
    if saved.terms != run.terms:
        raise CheckpointError(
            f"the loader's state is from the middle of an epoch {_contrast(saved.terms, run.terms)}"
            "; finish that epoch with the same options, or start one afresh with set_epoch"
        )


def _contrast(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    if saved.keys() != now.keys():
        return "with another choice among weights=, bucket_by= and batch_limit="
    name = next(name for name in now if saved[name] != now[name])
    if isinstance(now[name], str):  # a digest
        return f"with other {name}"
    return f"with {name}={saved[name]}, not {now[name]}"


def from_state(state: Mapping[str, Any]) -> tuple[Run, Position]:
    try:
        state = {**_OPTIONAL, **state}
        run = Run(*(state[name] for name in Run._fields))
        position = Position(*(state[name] for name in Position._fields))
        position = position._replace(legs=tuple(Leg(*leg) for leg in position.legs))
    except KeyError as error:
        raise CheckpointError(f"not the state of a tdfs loader: it has no {error}") from None
    except TypeError:
        raise CheckpointError(f"not the state of a tdfs loader: {state!r:.200}") from None
    if not _is_possible(run, position):
        raise CheckpointError(f"the loader's state is damaged: {state!r:.400}")
    return run, position


def _is_possible(run: Run, position: Position) -> bool:
    starts = [*(leg.start for leg in position.legs), position.delivered]
    replicas = [leg.replicas for leg in position.legs]
    covered = run.samples if position.old_samples is None else position.old_samples
    counts = (run.seed, run.samples, covered, position.epoch, *starts, *replicas)
    return (
        all(type(n) is int for n in counts)
        and 0 <= position.delivered <= covered <= run.samples
        and isinstance(run.terms, Mapping)
        and starts == sorted(starts)
        and (starts[0] == 0 or not run.window)
        and all(count > 0 for count in replicas)
    )
