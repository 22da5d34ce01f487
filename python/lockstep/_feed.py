"""A trainer's place in an iterable of batches."""

import itertools
import signal
from collections.abc import Iterable, Iterator
from typing import Any

from lockstep._batches import NO_SAMPLES, Batches
from lockstep._signals import noting_signals
from lockstep._world import refuse_on_all, world
from lockstep.errors import InputError


class Feed:
    """Collective. The first batch is drawn at once, for the trainer to plan with."""

    def __init__(
        self, source: Iterable[Any], sharded: bool, seed: int, epochs: int | None, has_steps: bool
    ) -> None:
        self._batches = Batches(source, sharded, seed)
        self.per_epoch = self._batches.per_epoch
        # Where the run's length is in steps, the trainer says when it ends.
        self._last_epoch = None if self.per_epoch or has_steps else epochs or 1
        if isinstance(source, Iterator) and (epochs or 1) > 1:
            raise refuse_on_all("an iterator can be read only once, so it makes only one epoch")
        self._rest = self._batches.epochs(0, self._last_epoch)
        with noting_signals() as caught:  # Workers that start here must outlast a Ctrl-C.
            self.first = next(self._rest, NO_SAMPLES)
        with world().together("drawing the first batch"):
            for number in caught:
                signal.raise_signal(number)
            if self.first is NO_SAMPLES:
                raise InputError(f"the data has no batches on rank {world().rank}")
        self._rest = itertools.chain([self.first], self._rest)
        self._drawn = 0

    def batch_after(self, step: int) -> Any:
        """The batch that follows so many, or None if there is none. Steps only go up."""
        if self.per_epoch and (step < self._drawn or step - self._drawn >= self.per_epoch):
            epoch = step // self.per_epoch
            self._rest, self._drawn = self._batches.epochs(epoch, None), epoch * self.per_epoch
        passed_over = max(step - self._drawn, 0)
        self._drawn = step + 1  # If this draw fails, one more try begins its epoch anew.
        return next(itertools.islice(self._rest, passed_over, None), None)
