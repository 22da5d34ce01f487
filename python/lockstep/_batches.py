"""Drawing an iterable's batches on all ranks, epoch by epoch, in an order that a resume repeats."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lockstep._arrays import OFFSETS, Arrays, name_arrays
from lockstep._world import refuse_on_all, world
from lockstep.errors import InputError

NO_SAMPLES = object()  # The share of a rank whose batches have run out before the others'.


def _loader_parts(batches: object) -> list[Any]:
    """A PyTorch DataLoader and its samplers. Empty for any other iterable."""
    torch = sys.modules.get("torch")
    if not torch or not isinstance(batches, torch.utils.data.DataLoader):
        return []
    inner = getattr(batches.batch_sampler, "sampler", None)
    parts = [batches, batches.batch_sampler, batches.sampler, inner]
    return list({id(part): part for part in parts}.values())


def has_distributed_sampler(batches: object) -> bool:
    for part in _loader_parts(batches):
        if isinstance(part, sys.modules["torch"].utils.data.DistributedSampler):
            if (part.rank, part.num_replicas) != (world().rank, world().size):
                raise InputError(
                    f"the DistributedSampler is for rank {part.rank} of {part.num_replicas}, and "
                    f"this is rank {world().rank} of {world().size}"
                )
            return True
    return False


class _LoaderRandomness:
    """Stands in for PyTorch's generators while a DataLoader works, for one epoch."""

    def __init__(self, parts: list[Any], entropy: list[int]) -> None:
        self.owners = [part for part in parts if hasattr(part, "generator")]
        seeds = np.random.SeedSequence(entropy).generate_state(1 + len(self.owners))
        fresh = [sys.modules["torch"].Generator().manual_seed(int(seed)) for seed in seeds]
        self.state, self.generators = fresh[0].get_state(), fresh[1:]

    def _swap(self, *exception: object) -> None:
        default = sys.modules["torch"].default_generator
        state, self.state = self.state, default.get_state()
        default.set_state(state)
        for i, owner in enumerate(self.owners):
            owner.generator, self.generators[i] = self.generators[i], owner.generator

    __enter__ = __exit__ = _swap


def _length_of(batches: Any) -> int:
    try:
        return len(batches)
    except TypeError:  # Also a DataLoader over a data set without one.
        return 0


class Batches:
    """Collective, from its creation on."""

    def __init__(self, source: Iterable[Any], sharded: bool, seed: int = 0) -> None:
        self.source, self.sharded, self.seed = source, sharded, seed
        with world().together("counting batches"):
            length = _length_of(source)
        self.per_epoch = max(world().gather("counting batches", length))  # 0 if unknown.

    def _own_epoch(self, epoch: int) -> Iterator[Any]:
        parts = _loader_parts(self.source)
        for part in [*parts, self.source.dataset] if parts else [self.source]:  # type: ignore[attr-defined]
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        entropy = [self.seed, epoch, world().rank if self.sharded else 0]
        randomness = _LoaderRandomness(parts, entropy) if parts else contextlib.nullcontext()
        with randomness:
            iterator = iter(self.source)
        while True:
            with randomness:
                batch = next(iterator, NO_SAMPLES)
            if batch is NO_SAMPLES:
                return
            yield batch

    def epoch(self, number: int) -> Iterator[Any]:
        """It lasts until every rank has run out."""
        own = self._own_epoch(number)
        while True:
            with world().together("drawing a batch") as tally:
                batch = next(own, NO_SAMPLES)
                tally.ayes = batch is not NO_SAMPLES
            if tally.ayes == 0:
                return
            if tally.ayes < world().size and not self.sharded:
                raise refuse_on_all("some ranks have run out of batches: is sharded=True missing?")
            yield batch

    def epochs(self, first: int, end: int | None) -> Iterator[Any]:
        """With no end, it goes on until an epoch is empty."""
        for number in itertools.islice(itertools.count(), first, end):
            drawn = 0
            for batch in self.epoch(number):
                drawn += 1
                yield batch
            if drawn == 0:
                return
            if self.per_epoch and drawn != self.per_epoch:
                raise refuse_on_all(
                    f"an epoch had {drawn} batches, and len() promised {self.per_epoch}"
                )


def _can_join(first: Arrays, other: Arrays) -> bool:
    if first.keys() != other.keys() or any(name.endswith(OFFSETS) for name in first):
        return False
    return all(
        (a.dtype, a.shape[1:]) == (other[n].dtype, other[n].shape[1:]) for n, a in first.items()
    )


def joined(batches: Iterable[Any], inputs: Sequence[str], most_bytes: float) -> Iterator[Arrays]:
    """Copies runs of batches that have the same shapes into larger ones."""
    group: list[Arrays] = []
    size = 0

    def join() -> Arrays:
        return {name: np.concatenate([each[name] for each in group]) for name in group[0]}

    for batch in batches:
        with world().together("reading a batch"):
            # An iterable may fill the same memory again.
            arrays = {name: array.copy() for name, array in name_arrays(batch, inputs).items()}
        if group and (size >= most_bytes or not _can_join(group[0], arrays)):
            yield join()
            group, size = [], 0
        group.append(arrays)
        size += sum(array.nbytes for array in arrays.values())
    if group:
        yield join()
