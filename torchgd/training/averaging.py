"""Local descent on each rank, with the weights averaged at an interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import ceil

import torch
from torch import Tensor, nn

from torchgd.backends.operands import Batches
from torchgd.backends.precision import working_dtype
from torchgd.nn import LinearModel
from torchgd.runtime.ranks import Ranks
from torchgd.training.engine import Engine
from torchgd.training.snapshots import assign, held_parameters, tensors_of, trained_parameters
from torchgd.training.task import FitTask

# Rough costs in nanoseconds. They are not measured as the fit runs, or the result would depend on the clock.
EXCHANGE_COST = 1_000_000  # for an exchange of any size,
EXCHANGED_NUMBER_COST = 8  # and for each weight in it
DENSE_PRODUCT_COST = 0.05  # for each entry of a row and each output
SPARSE_PRODUCT_COST = 0.25

WORK_PER_EXCHANGE = 40  # how many times its own cost is spent training between two exchanges

PROBED_ROWS = 4096  # each rank's gradient is estimated on so many rows,
PARTS = 8  # in so many random parts
VARIANCE_RATIO = 12  # shards are unlike if the ranks' gradients vary this many times as much as by chance
UNLIKE_EXCHANGES = 256  # in an epoch, at least, for such shards


def _shards_are_alike(model: LinearModel, task: FitTask, ranks: Ranks) -> bool:
    """An analysis of variance: whether gradients differ between ranks about as little as they do within each."""
    rows = task.rows
    part_size = ceil(min(PROBED_ROWS, len(rows)) / PARTS)
    generator = torch.Generator().manual_seed(0)
    parts = torch.randint(len(rows), (PARTS, part_size), generator=generator, device="cpu")
    rank_mean = model.weight.new_zeros((), dtype=torch.float64)  # of the parts' gradients
    mean_square = 0.0  # of their lengths
    for indices in parts.to(rows.X.device):
        gradient = torch.cat([g.flatten() for g in model.gradient(*rows[indices].pair)]).double()
        rank_mean = rank_mean + gradient / PARTS
        mean_square += float(gradient.square().sum()) / PARTS
    overall_mean = rank_mean / ranks.size
    ranks.add_up(overall_mean)
    variance_of_mean = (mean_square - float(rank_mean.square().sum())) / (PARTS - 1)
    between = sum(ranks.gather(float((rank_mean - overall_mean).square().sum())))
    within = sum(ranks.gather(variance_of_mean))
    return between <= VARIANCE_RATIO * within * (1 - 1 / ranks.size)


def fixed_interval(model: nn.Module, sync_every: int | None) -> int | None:
    """Steps between exchanges, unless the data decides. The mean of two good networks need not be one."""
    return sync_every or (None if isinstance(model, LinearModel) else 1)


def default_interval(task: FitTask, size: int | None, ranks: Ranks) -> int:
    """Steps between exchanges: rarely enough to cost little, unless the ranks' weights would drift apart."""
    model = task.model
    rows = task.rows
    assert isinstance(model, LinearModel)
    # A row costs as much as 8 more entries would, and a few outputs as much as a vector of them.
    product_cost, fewest_outputs = (SPARSE_PRODUCT_COST, 8) if rows.X.is_sparse_csr else (DENSE_PRODUCT_COST, 4)
    products = task.batch_size * (rows.entries / len(rows) + 8) * max(model.out_features, fewest_outputs)
    step_cost = products * product_cost
    exchange_cost = EXCHANGE_COST + EXCHANGED_NUMBER_COST * model.weight.numel()
    interval = WORK_PER_EXCHANGE * exchange_cost / step_cost
    steps = (size or len(rows)) / task.batch_size
    intervals, counts = zip(*ranks.gather((interval, steps)), strict=True)
    if _shards_are_alike(model, task, ranks):
        return ceil(min(intervals))
    return ceil(min(min(intervals) / WORK_PER_EXCHANGE, max(counts) / UNLIKE_EXCHANGES))


class RankAveraging:
    """Averages the weights and the optimizer's running sums over the ranks, in rounds.

    A rank that has run out of rows joins the rounds until every rank has, so shards may be of any sizes.

    Attributes:
        interval: the steps between rounds on the rank with the most; those with fewer spread theirs to match.
        shared: the optimizer's state that is averaged, as (the parameter's number, the entry's name).
    """

    def __init__(self, engine: Engine, size: int | None, ranks: Ranks, interval: int | None) -> None:
        self._task = task = engine.task
        self._engine = engine
        self._ranks = ranks
        own = [*tensors_of(task.model), *trained_parameters(task.optimizer)]
        tensors = [tensor.detach() for tensor in dict.fromkeys(own)]
        assign(tensors, ranks.first([tensor.cpu() for tensor in tensors]))
        self.interval = fixed_interval(task.model, interval) or default_interval(task, size, ranks)
        self.shared: list[tuple[int, str]] = []
        # A mean over a smaller batch gives each row more weight, so a rank counts by its batch's size.
        sizes = ranks.gather(task.batch_size if task.criterion.mean else 1)
        self._weight = sizes[ranks.rank] / max(sizes)
        self._total_weight = sum(sizes) / max(sizes)

    def _agree(self, steps: int = 0) -> Sequence[int]:
        """Settle which state every rank has. Returns each one's `steps`."""
        counts, entries = zip(*self._ranks.gather((steps, set(self._state()))), strict=True)
        self.shared = sorted(set.intersection(*entries))
        return counts

    def begin(self, steps: int) -> None:
        """Start an epoch that should take about this many steps here; 0 if there is no telling."""
        counts = self._agree(steps)
        self._rounds_per_step = Fraction(1, self.interval)
        if all(counts):  # a rank with fewer steps holds as many rounds as the one with the most
            self._rounds_per_step *= Fraction(max(counts), steps)
        self._steps = 0
        self._rounds = 0

    def pieces(self, steps: Batches) -> Iterator[Batches]:
        """The steps, with the rounds that fall due held between the pieces."""
        done = 0
        while done < len(steps.sizes):
            while self._rounds + 1 <= self._steps * self._rounds_per_step:
                self._round(more=True)
            next_round_at = ceil((self._rounds + 1) / self._rounds_per_step)
            count = min(next_round_at - self._steps, len(steps.sizes) - done)
            yield steps.part(done, done + count).trimmed()
            done += count
            self._steps += count

    def finish(self) -> None:
        """End the epoch, with the same weights on every rank."""
        while self._round(more=False):
            pass

    def _state(self) -> dict[tuple[int, str], Tensor]:
        """The optimizer's state that has a number for each weight, by the keys of `shared`."""
        optimizer = self._task.optimizer
        return {
            (number, name): value
            for number, p in enumerate(held_parameters(optimizer))
            for name, value in optimizer.state.get(p, {}).items()
            if isinstance(value, Tensor) and (value.shape, value.layout) == (p.shape, torch.strided) and name != "step"
        }

    def _tensors(self) -> list[Tensor]:
        """All that a round averages, in the same order on every rank."""
        model = self._task.model
        average = self._engine.average
        state = self._state()
        if not (self._rounds or self.shared):  # a first step has made the state, if there is any
            self._agree()
        return [
            *trained_parameters(self._task.optimizer),
            *(() if isinstance(model, LinearModel) else model.buffers()),  # a linear model's are constants
            *(state[key] for key in self.shared),
            *(average.means.values() if average else ()),
        ]

    @torch.no_grad()
    def _round(self, more: bool) -> bool:
        """Returns whether any rank has more steps to take."""
        self._engine.write_back()
        # One exchange for each kind of tensor, with a last element that tells whether any rank has more.
        kinds: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
        for tensor in self._tensors():
            if tensor.is_floating_point() or tensor.is_complex():
                kinds[working_dtype(tensor.dtype), tensor.device].append(tensor)
        self._rounds += 1
        for (dtype, _), tensors in kinds.items():
            flag = tensors[0].new_full((1,), more, dtype=dtype)
            flat = torch.cat([*(tensor.flatten() for tensor in tensors), flag])
            self._ranks.add_up(flat.mul_(self._weight))
            *means, flag = flat.div_(self._total_weight).split([*(tensor.numel() for tensor in tensors), 1])
            with self._engine.uninterrupted:
                for tensor, mean in zip(tensors, means, strict=True):
                    tensor.copy_(mean.view(tensor.shape))
        return bool(flag)
