"""Batches of a fixed number of tokens, in place of a fixed number of sequences."""

import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from njt import packing
from njt_kernels import entries
from njt_kernels.ops.offsets import check_integers

_Step = list[list[int]]  # One batch for each rank.


class TokenBudgetSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler` whose batches hold at most `max_tokens` tokens.

    Every rank takes the same number of steps, on about the same number of tokens, and no batch is empty.
    Each sample comes once an epoch, unless there are too few to give every rank one in every step: then the
    shortest come again. All ranks must pass the same lengths and settings.

    Args:
        lengths: The number of tokens in each sample of the dataset.
        shuffle: Whether to draw an order from `seed` and the epoch. Call `set_epoch` before each epoch.
        drop_last: Whether to leave out a last step that is not full.
        num_replicas: The number of ranks. The default is that of torch.distributed, or else 1.
        rank: This process's rank. The default is that of torch.distributed, or else 0.
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.max_tokens = operator.index(max_tokens)
        self.lengths = _checked_lengths(lengths, self.max_tokens)
        self.num_replicas, self.rank = _checked_ranks(num_replicas, rank)
        self.shuffle, self.seed, self.drop_last = shuffle, operator.index(seed), drop_last
        self.epoch = 0
        self._planned: tuple[int, list[list[int]]] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. The number of steps may change with it."""
        self.epoch = operator.index(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, self._batches())

    def __len__(self) -> int:
        return len(self._batches())

    def _batches(self) -> list[list[int]]:
        if self._planned is None or self._planned[0] != self.epoch:
            self._planned = self.epoch, list(self._own_batches(self._steps()))
        return self._planned[1]

    def _order(self) -> Iterable[int]:
        if not self.shuffle:
            return range(len(self.lengths))
        generator = np.random.default_rng([self.seed % 2**64, self.epoch % 2**64])
        return generator.permutation(len(self.lengths)).tolist()

    def _tokens(self, batch: Iterable[int]) -> int:
        return sum(map(self.lengths.__getitem__, batch))

    def _deal(self, order: Iterable[int]) -> Iterator[_Step]:
        """Give each sample to the lightest batch of the step, and start a new step when it does not fit."""
        step: _Step = []
        loads: list[tuple[int, int, int]] = []  # A heap of (tokens, samples, place in the step).
        for sample in order:
            length = self.lengths[sample]
            if not step or loads[0][0] + length > self.max_tokens:
                if step:
                    yield step
                step = [[] for _ in range(self.num_replicas)]
                loads = [(0, 0, place) for place in range(self.num_replicas)]
            tokens, count, place = loads[0]
            step[place].append(sample)
            heapq.heapreplace(loads, (tokens + length, count + 1, place))
        if step:
            yield step

    def _evened(self, step: _Step) -> _Step:
        """Dealing the longest first leaves the short ones to level the batches, but may not fit."""
        longest_first = sorted(itertools.chain(*step), key=self.lengths.__getitem__, reverse=True)
        evened, *overflow = self._deal(longest_first)
        return step if overflow else evened

    def _steps(self) -> list[_Step]:
        steps = list(self._deal(self._order()))
        if self.drop_last and steps and not all(self._tokens(each) == self.max_tokens for each in steps[-1]):
            steps.pop()
        if self.num_replicas == 1 or not steps:
            return steps
        self._fill_last(steps)
        return [self._evened(step) for step in steps]

    def _fill_last(self, steps: list[_Step]) -> None:
        """Only the last step can have empty batches. Each takes a sample from a batch that can spare one."""
        spare = (batch.pop() for step in reversed(steps) for batch in step for _ in range(len(batch) - 1))
        empty = [each for each in steps[-1] if not each]
        for batch, sample in zip(empty, itertools.chain(spare, self._repeats()), strict=False):
            batch.append(sample)

    def _repeats(self) -> Iterator[int]:
        yield from itertools.cycle(np.argsort(self.lengths, kind="stable").tolist())

    def _own_batches(self, steps: list[_Step]) -> Iterator[list[int]]:
        """In each step the heaviest batch goes to the rank that has had the fewest tokens."""
        totals = [0] * self.num_replicas
        for step in steps:
            ranks = sorted(range(self.num_replicas), key=totals.__getitem__)
            for rank, batch in zip(ranks, sorted(step, key=self._tokens, reverse=True), strict=True):
                totals[rank] += self._tokens(batch)
                if rank == self.rank:
                    yield batch


def _checked_lengths(lengths: Any, max_tokens: int) -> list[int]:
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, got {max_tokens}")
    tensor = packing.as_integers(lengths)
    check_integers("TokenBudgetSampler", "lengths", tensor)
    host = tensor.numpy(force=True)
    entries.check_lengths("TokenBudgetSampler", host, None, None)
    if int(host.max(initial=0)) > max_tokens:
        at = int((host > max_tokens).argmax())
        raise ValueError(
            f"sample {at} has {host[at]} tokens, more than max_tokens={max_tokens}: "
            "truncate it or raise the budget"
        )
    return host.tolist()


def _checked_ranks(count: int | None, rank: int | None) -> tuple[int, int]:
    grouped = dist.is_available() and dist.is_initialized()
    if count is None:
        count = dist.get_world_size() if grouped else 1
    if rank is None and count > 1 and not grouped:
        raise ValueError(f"num_replicas={count} needs a rank, as torch.distributed is not initialised")
    if rank is None:
        rank = dist.get_rank() if count > 1 else 0
    if not 0 <= operator.index(rank) < operator.index(count):
        raise ValueError(f"rank must lie from 0 to num_replicas - 1, got {rank} of {count}")
    return count, rank
