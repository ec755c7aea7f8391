"""Write each part's program: the calls of kernels that it makes for a block of rows, and after a batch."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu import exchange, gradients, losses, one_output, one_row, training_loop, units
from torchgd.backends.cpu.gradients import Updates
from torchgd.backends.cpu.job_memory import JobMemory, PartRecords, Region
from torchgd.backends.cpu.plans import WorkPlan
from torchgd.backends.cpu.records import MEETING, Call, ThreadPart
from torchgd.backends.cpu.tiles import LONE_VECTORS
from torchgd.runtime.jit.compiler import NativeFunction, traced_kernel
from torchgd.runtime.jit.records import words


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Programs:
    """The programs of all the parts.

    Args:
        updates: those of each layer.

    Attributes:
        loop: the kernel that runs a `Job` with these `parts`.
        block_meetings: the meetings for each block, and
        batch_meetings: those after each batch.
    """

    def __init__(self, plan: WorkPlan, memory: JobMemory, updates: Sequence[Updates]) -> None:
        self.plan = plan
        self.memory = memory
        self.updates = updates
        self._records: list[array] = []

        parts = []
        for shard, piece in product(range(plan.split.shards), range(plan.pieces)):
            writer = _PartWriter(self, shard, piece)
            if plan.is_one_row:
                for_block = [Call(0, self.keep(writer.records.layer(0)))]
                after_batch = []
            else:
                for_block, after_batch = list(writer.for_block()), list(writer.after_batch())
            calls = [word for call in for_block + after_batch for word in call]
            count = len(for_block) + len(after_batch)
            parts.append(words(ThreadPart(self.keep(calls), len(for_block), count, shard, plan.split.shards)))
        self.parts = np.array(parts)
        self.block_meetings = for_block.count(MEETING)
        self.batch_meetings = after_batch.count(MEETING)

    @property
    def loop(self) -> NativeFunction:
        plan = self.plan
        first = plan.layouts[0]
        if plan.is_one_row:
            long = first.features >= LONE_VECTORS * first.lanes
            return traced_kernel(one_row.train_row_by_row, plan.problem.loss, self.updates[0], long, plan.dtype)
        return traced_kernel(training_loop.train)

    def keep(self, record: Iterable[int | NDArray]) -> int:
        """Put a record in memory for as long as the programs live, and return its address."""
        self._records.append(words(record))
        return self._records[-1].buffer_info()[0]


class _PartWriter:
    """Writes the program for one shard of the rows and one piece of the model."""

    def __init__(self, programs: Programs, shard: int, piece: int) -> None:
        self._programs = programs
        self._plan = programs.plan
        self._shard = shard
        self._piece = piece
        self.records = PartRecords(programs.plan, programs.memory, shard, piece)
        self._last = len(self._plan.layouts) - 1
        first = programs.updates[0]
        self._update_touched = self._plan.layouts[0].update_touched(first.weight, first.weight_average is not None)

    def _call(self, kernel: NativeFunction, record: Iterable[int | NDArray]) -> Call:
        return Call(kernel.address, self._programs.keep(record))

    def _post(self, layer: int, region: Region) -> Call:
        kernel = traced_kernel(exchange.post, self._plan.dtype)
        return self._call(kernel, self.records.transfer(layer, self._piece, region))

    def _collect(self, layer: int, sender: int, region: Region, adds: bool = False) -> Call:
        kernel = traced_kernel(exchange.collect, self._plan.dtype)
        return self._call(kernel, self.records.transfer(layer, sender, region, adds))

    def for_block(self) -> Iterator[Call]:
        """Add a block's terms to the loss and to the gradients."""
        plan = self._plan
        loss = plan.problem.loss
        last = plan.layouts[-1]
        if plan.is_one_output:
            group = min(last.lanes, one_output.MAX_GROUP, _power_of_two(plan.batch_size))
            yield self._call(traced_kernel(one_output.differentiate, loss, plan.dtype, group), self.records.layer(0))
            return
        for layer in range(self._last + 1):
            yield from self._forward(layer)
        # A row of up to two vectors stays in registers, as one wide vector.
        lanes = _power_of_two(last.width) if last.width <= 2 * last.lanes else last.lanes
        compare = traced_kernel(losses.compare, loss, plan.dtype, lanes, last.width <= lanes)
        yield self._call(compare, self.records.layer(self._last))
        if plan.shares_loss:
            yield from self._share_slopes(self._last)
        if self._programs.updates[self._last].bias:
            yield self._call(traced_kernel(losses.accumulate_bias, plan.dtype), self.records.layer(self._last))
        for layer in reversed(range(self._last + 1)):
            yield from self._backward(layer)

    def _forward(self, layer: int) -> Iterator[Call]:
        """From a layer's inputs to its scores, and for a hidden layer on to the next one's inputs."""
        plan = self._plan
        yield self._call(plan.layouts[layer].score(), self.records.layer(layer))
        if layer == self._last and plan.repeats_loss:
            yield from self._add_up_all_scores()
        elif plan.exchanges(layer):
            yield from self._add_up_own_scores(layer)
        if layer < self._last:
            activation = plan.problem.hidden[layer][1]
            yield self._call(traced_kernel(units.activate, activation, plan.dtype), self.records.units(layer))

    def _senders(self, layer: int) -> list[int]:
        """The pieces that have partial scores. After a very narrow layer, some have no inputs."""
        return [piece for piece, block in enumerate(self._plan.layouts[layer].blocks) if block.features]

    def _regions(self, layer: int) -> list[Region]:
        """The scores whose slopes each piece finds: those of its own units, or in the last layer of its own rows."""
        plan = self._plan
        if layer < self._last:
            return list(map(Region, plan.units[layer]))
        return [Region(range(plan.problem.outputs), piece, plan.pieces) for piece in range(plan.pieces)]

    def _add_up_all_scores(self) -> Iterator[Call]:
        """Every part adds up all the last layer's partial scores in one order, and so gets the same sums."""
        senders = self._senders(self._last)
        outputs = Region(range(self._plan.problem.outputs))
        if self._piece in senders:
            yield self._post(self._last, outputs)
        yield MEETING
        for piece in senders:
            yield self._collect(self._last, piece, outputs, adds=piece != senders[0])

    def _add_up_own_scores(self, layer: int) -> Iterator[Call]:
        """Each part adds up the partial scores of its own region."""
        senders = self._senders(layer)
        regions = self._regions(layer)
        has_partial_scores = self._piece in senders
        for piece, theirs in enumerate(regions):
            if has_partial_scores and piece != self._piece:
                yield self._post(layer, theirs)
        yield MEETING
        for piece in senders:
            if piece != self._piece:
                adds = has_partial_scores or piece != senders[0]
                yield self._collect(layer, piece, regions[self._piece], adds)

    def _share_slopes(self, layer: int) -> Iterator[Call]:
        """Each part has found the slopes of its own region, and needs them all."""
        regions = self._regions(layer)
        yield self._post(layer, regions[self._piece])
        yield MEETING
        for piece, theirs in enumerate(regions):
            if piece != self._piece:
                yield self._collect(layer, piece, theirs)

    def _backward(self, layer: int) -> Iterator[Call]:
        """From the slopes of a layer's scores to its weight's gradient, and on to the slopes of the layer before."""
        plan = self._plan
        layout = plan.layouts[layer]
        updates = self._programs.updates
        goes_on = any(earlier.weight or earlier.bias for earlier in updates[:layer])
        if layer < self._last and plan.exchanges(layer) and (goes_on or updates[layer].weight):
            yield from self._share_slopes(layer)
        if layer == 0 and self._update_touched:
            yield self._call(self._update_touched, self.records.layer(layer))
        elif updates[layer].weight:
            yield self._call(layout.accumulate(), self.records.layer(layer))
        if goes_on:
            yield self._call(layout.score_transposed(), self.records.transposed(layer))
            yield self._call(traced_kernel(units.differentiate, plan.dtype), self.records.units(layer - 1))

    def after_batch(self) -> Iterator[Call]:
        """Finish the gradients, and update the parameters and their averages. Only the first shard has any work."""
        plan = self._plan
        if plan.split.shards > 1:
            yield MEETING
            yield from self._for_gradients(gradients.add_up_shards)
        if plan.problem.clip_norm is not None:
            yield from self._for_gradients(gradients.measure)
            if plan.pieces > 1:
                yield MEETING
            yield from self._for_gradients(gradients.clip)
        if self._shard == 0:
            yield from self._updates()
        if plan.split.shards > 1:
            yield MEETING

    def _for_gradients(self, kernel: Callable[..., None]) -> Iterator[Call]:
        """A call for the gradient of each trained parameter."""
        updates = [update for layer in self._programs.updates for update in (layer.weight, layer.bias)]
        for parameter, update in enumerate(updates):
            if update and self._shard == 0:
                yield self._call(traced_kernel(kernel, self._plan.dtype), self.records.gradient(parameter))

    def _updates(self) -> Iterator[Call]:
        for layer, updates in enumerate(self._programs.updates):
            if layer == 0 and self._update_touched:
                updates = updates._replace(weight=None)
            for update, record in zip(updates, self._programs.memory.update_calls[layer, self._piece], strict=True):
                if update:
                    kernel = traced_kernel(gradients.apply_update, update, self._plan.dtype)
                    yield Call(kernel.address, record.ctypes.data)
