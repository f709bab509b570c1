"""Places in a run, in terms that all ranks share, and as the plain JSON of a checkpoint."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from indexer.errors import CheckpointError
from tdfs.views.base import View

# A state has these only where they apply, so that of a plain loader stays as it was released.
_OPTIONAL: dict[str, Any] = {"terms": {}, "old_samples": None}
_POSITION_KEYS = ("epoch", "delivered", "legs", "follows_end", "old_samples")


class Stage(NamedTuple):
    """A part of an epoch that was read with one world size."""

    start: int
    replicas: int


class Position(NamedTuple):
    """How far all ranks together have come."""

    epoch: int = 0
    delivered: int = 0  # items, to all ranks together, without padding
    stages: tuple[Stage, ...] = ()  # kept only where the order depends on them
    follows_end: bool = False  # it was reached by finishing the epoch before
    old_samples: int | None = None  # all that this epoch covers, if the dataset has grown since

    def stages_on(self, replicas: int) -> tuple[Stage, ...]:
        """The epoch's stages, if it goes on from here with this world size."""
        if self.stages and self.stages[-1].replicas == replicas:
            return self.stages
        return (*self.stages, Stage(self.delivered, replicas))


class Run(NamedTuple):
    """What a position is counted in."""

    dataset: str
    samples: int
    seed: int
    shuffle: bool
    window: int | None
    terms: Mapping[str, Any]  # those of weights or buckets


def to_state(run: Run, position: Position) -> dict[str, Any]:
    state = {**run._asdict(), **dict(zip(_POSITION_KEYS, position, strict=True))}
    state |= {"legs": list(map(list, position.stages)), "terms": deepcopy(run.terms)}
    return {name: value for name, value in state.items() if value or name not in _OPTIONAL}


def check_same_dataset(saved: Run, run: Run) -> None:
    if (saved.dataset, saved.samples) != (run.dataset, run.samples):
        raise CheckpointError(
            f"the loader's state is for another dataset ({saved.samples} samples, identity "
            f"{saved.dataset}; this one has {run.samples} and {run.dataset}). Resume with the same "
            "shards, filters, split and mix, or start an epoch afresh with set_epoch. If shards "
            "have only been added, pass allow_growth=True."
        )


def check_growth(saved: Run, view: View) -> None:
    """Whether a dataset is the saved one with more samples after its last."""
    if len(view) < saved.samples:
        cause = f"this one has only {len(view)}"
    elif (identities := view.earlier_identities(saved.samples)) is None:
        raise CheckpointError(
            f"allow_growth cannot tell which samples of {view!r} are new. It needs an "
            "IndexedShardDataset, or a view of one that keeps its samples in their order, indexed "
            "with `--order arrival`."
        )
    elif saved.dataset not in identities:
        cause = f"they are not the first {saved.samples} of this one's {len(view)}"
    else:
        return
    raise CheckpointError(
        f"the loader's state is for a dataset of {saved.samples} samples, and {cause}. "
        "allow_growth needs the old shards unchanged, the same of their samples kept by each "
        "filter and split, a join's right side unchanged, the old classes' labels unchanged, "
        "and all new samples after the old. If "
        "new shards sort among the old ones, index with `--order arrival`, which puts them last."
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
        position = Position(*(state[name] for name in _POSITION_KEYS))
        position = position._replace(stages=tuple(Stage(*stage) for stage in position.stages))
    except KeyError as error:
        raise CheckpointError(f"not the state of a tdfs loader: it has no {error}") from None
    except TypeError:
        raise CheckpointError(f"not the state of a tdfs loader: {state!r:.200}") from None
    if not _is_possible(run, position):
        raise CheckpointError(f"the loader's state is damaged: {state!r:.400}")
    return run, position


def _is_possible(run: Run, position: Position) -> bool:
    starts = [*(stage.start for stage in position.stages), position.delivered]
    replicas = [stage.replicas for stage in position.stages]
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
