"""Places in a run, in terms that all ranks share."""

from typing import NamedTuple


class Leg(NamedTuple):
    """A part of an epoch that was read with one world size."""

    start: int
    replicas: int


class Position(NamedTuple):
    epoch: int = 0
    delivered: int = 0  # to all ranks together, without padding
    legs: tuple[Leg, ...] = ()  # kept only where the order depends on them
    follows_end: bool = False  # it was reached by finishing the epoch before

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
