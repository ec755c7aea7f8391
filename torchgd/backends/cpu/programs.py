"""Write each part's program: the calls of kernels that it makes for a block of rows, and after a batch."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchgd.backends.cpu import exchange, gradients, losses, one_output, one_row, training_loop, units
from torchgd.backends.cpu.exchange import Transfer
from torchgd.backends.cpu.gradients import Gradient, Updates
from torchgd.backends.cpu.layouts import RowArrays, pitch_of
from torchgd.backends.cpu.plans import Plan
from torchgd.backends.cpu.records import MEETING, Call, Layer, Part, UpdateCall
from torchgd.backends.cpu.tiles import LONE_VECTORS
from torchgd.backends.cpu.units import Units
from torchgd.backends.cpu.workspace import Workspace, buffers, round_up
from torchgd.runtime.jit.compiler import NativeFunction, traced_kernel
from torchgd.runtime.jit.records import words


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Region(NamedTuple):
    """Some columns of a block's scores, in one of so many shares of its rows."""

    columns: range
    share: int = 0
    shares: int = 1


class _LayerMemory:
    """What the parts need for a layer beside its parameters. Each array has a row for each part."""

    def __init__(self, plan: Plan, layer: int) -> None:
        layout, parts = plan.layouts[layer], plan.split.shards * plan.pieces
        block = plan.block_size * layout.pitch
        self.scores = buffers(parts, 1, block, plan.dtype)
        self.scratch = buffers(parts, 1, layout.scratch_bytes(plan.block_size), np.dtype(np.uint8))
        if plan.exchanges(layer):
            self.mailboxes = buffers(parts, 2, block, plan.dtype)
        if layer > 0:
            self.inputs_pitch = pitch_of(layout.features, plan.dtype)
            self.inputs = buffers(parts, 1, plan.block_size * self.inputs_pitch, plan.dtype)


class Programs:
    """The programs of all the parts, and the memory that they refer to.

    Args:
        rows: the data, for each piece of the first layer.
        spaces: the workspace of each parameter.
        updates: those of each layer.

    Attributes:
        loop: the kernel that runs a `Job` with these `parts`.
        update_calls: each layer's and each piece's four of `UpdateCall`, to be filled in before a run.
        block_meetings: the meetings for each block, and
        batch_meetings: those after each batch.
    """

    def __init__(
        self, plan: Plan, rows: Sequence[RowArrays], spaces: Sequence[Workspace], updates: Sequence[Updates]
    ) -> None:
        self.plan = plan
        self.rows = rows
        self.spaces = spaces
        self.updates = updates
        layers = len(plan.layouts)
        self.memory = [_LayerMemory(plan, layer) for layer in range(layers)]
        self.update_calls = np.zeros((layers, plan.pieces, len(Updates._fields), len(UpdateCall._fields)), np.int64)
        self.own_rows = np.arange(plan.block_size if layers > 1 else 0)
        self.squares = np.zeros((2, len(spaces) * plan.pieces + 1))
        self.clip_norm = np.array([plan.problem.clip_norm or 0.0])
        self._records: list[array] = []

        parts = []
        for shard, piece in product(range(plan.split.shards), range(plan.pieces)):
            writer = _PartWriter(self, shard, piece)
            if plan.is_one_row:
                for_block, after_batch = [Call(0, self.keep(writer.layer(0)))], []
            else:
                for_block, after_batch = list(writer.for_block()), list(writer.after_batch())
            calls = [word for call in for_block + after_batch for word in call]
            count = len(for_block) + len(after_batch)
            parts.append(words(Part(self.keep(calls), len(for_block), count, shard, plan.split.shards)))
        self.parts = np.array(parts)
        self.block_meetings = for_block.count(MEETING)
        self.batch_meetings = after_batch.count(MEETING)

    @property
    def loop(self) -> NativeFunction:
        plan, first = self.plan, self.plan.layouts[0]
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
        self._part = shard * self._plan.pieces + piece
        self._last = len(self._plan.layouts) - 1
        first = programs.updates[0]
        self._update_touched = self._plan.layouts[0].update_touched(first.weight, first.weight_average is not None)

    def _call(self, kernel: NativeFunction, record: Iterable[int | NDArray]) -> Call:
        return Call(kernel.address, self._programs.keep(record))

    # The calls

    def for_block(self) -> Iterator[Call]:
        """Add a block's terms to the loss and to the gradients."""
        plan, loss, last = self._plan, self._plan.problem.loss, self._plan.layouts[-1]
        if plan.is_one_output:
            group = min(last.lanes, one_output.MAX_GROUP, _power_of_two(plan.batch_size))
            yield self._call(traced_kernel(one_output.differentiate, loss, plan.dtype, group), self.layer(0))
            return
        for layer in range(self._last + 1):
            yield from self._forward(layer)
        # A row of up to two vectors stays in registers, as one wide vector.
        lanes = _power_of_two(last.width) if last.width <= 2 * last.lanes else last.lanes
        compare = traced_kernel(losses.compare, loss, plan.dtype, lanes, last.width <= lanes)
        yield self._call(compare, self.layer(self._last))
        if plan.shares_loss:
            yield from self._share_slopes(self._last)
        if self._programs.updates[self._last].bias:
            yield self._call(traced_kernel(losses.accumulate_bias, plan.dtype), self.layer(self._last))
        for layer in reversed(range(self._last + 1)):
            yield from self._backward(layer)

    def _forward(self, layer: int) -> Iterator[Call]:
        """From a layer's inputs to its scores, and for a hidden layer on to the next one's inputs."""
        plan = self._plan
        yield self._call(plan.layouts[layer].score(), self.layer(layer))
        if plan.exchanges(layer):
            yield from (
                self._add_up_all_scores()
                if layer == self._last and plan.repeats_loss
                else self._add_up_own_scores(layer)
            )
        if layer < self._last:
            activation = plan.problem.hidden[layer][1]
            yield self._call(traced_kernel(units.activate, activation, plan.dtype), self._units(layer))

    def _senders(self, layer: int) -> list[int]:
        """The pieces that have partial scores. After a very narrow layer, some have no inputs."""
        return [piece for piece, block in enumerate(self._plan.layouts[layer].blocks) if block.features]

    def _regions(self, layer: int) -> list[_Region]:
        """The scores whose slopes each piece finds: those of its own units, or in the last layer of its own rows."""
        plan = self._plan
        if layer < self._last:
            return list(map(_Region, plan.units[layer]))
        return [_Region(range(plan.problem.outputs), piece, plan.pieces) for piece in range(plan.pieces)]

    def _add_up_all_scores(self) -> Iterator[Call]:
        """Every part adds up all the last layer's partial scores in one order, and so gets the same sums."""
        senders, outputs = self._senders(self._last), _Region(range(self._plan.problem.outputs))
        if self._piece in senders:
            yield self._transfer(exchange.post, self._last, self._piece, outputs)
        yield MEETING
        for piece in senders:
            yield self._transfer(exchange.collect, self._last, piece, outputs, adds=piece != senders[0])

    def _add_up_own_scores(self, layer: int) -> Iterator[Call]:
        """Each part adds up the partial scores of its own region."""
        senders, regions = self._senders(layer), self._regions(layer)
        has_partial_scores = self._piece in senders
        for piece, theirs in enumerate(regions):
            if has_partial_scores and piece != self._piece:
                yield self._transfer(exchange.post, layer, self._piece, theirs)
        yield MEETING
        for piece in senders:
            if piece != self._piece:
                adds = has_partial_scores or piece != senders[0]
                yield self._transfer(exchange.collect, layer, piece, regions[self._piece], adds)

    def _share_slopes(self, layer: int) -> Iterator[Call]:
        """Each part has found the slopes of its own region, and needs them all."""
        regions = self._regions(layer)
        yield self._transfer(exchange.post, layer, self._piece, regions[self._piece])
        yield MEETING
        for piece, theirs in enumerate(regions):
            if piece != self._piece:
                yield self._transfer(exchange.collect, layer, piece, theirs)

    def _backward(self, layer: int) -> Iterator[Call]:
        """From the slopes of a layer's scores to its weight's gradient, and on to the slopes of the layer before."""
        plan, layout, updates = self._plan, self._plan.layouts[layer], self._programs.updates
        goes_on = any(earlier.weight or earlier.bias for earlier in updates[:layer])
        if layer < self._last and plan.exchanges(layer) and (goes_on or updates[layer].weight):
            yield from self._share_slopes(layer)
        if layer == 0 and self._update_touched:
            yield self._call(self._update_touched, self.layer(layer))
        elif updates[layer].weight:
            yield self._call(layout.accumulate(), self.layer(layer))
        if goes_on:
            yield self._call(layout.score_transposed(), self._transposed(layer))
            yield self._call(traced_kernel(units.differentiate, plan.dtype), self._units(layer - 1))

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
                yield self._call(traced_kernel(kernel, self._plan.dtype), self._gradient(parameter))

    def _updates(self) -> Iterator[Call]:
        for layer, updates in enumerate(self._programs.updates):
            if layer == 0 and self._update_touched:
                updates = updates._replace(weight=None)
            for update, record in zip(updates, self._programs.update_calls[layer, self._piece], strict=True):
                if update:
                    kernel = traced_kernel(gradients.apply_update, update, self._plan.dtype)
                    yield Call(kernel.address, record.ctypes.data)

    # Their records

    def layer(self, layer: int) -> Layer:
        programs, problem, piece = self._programs, self._plan.problem, self._piece
        layout, memory = self._plan.layouts[layer], programs.memory[layer]
        weight, bias = programs.spaces[2 * layer : 2 * layer + 2]
        outputs, features = layout.blocks[piece]
        if layer == 0:
            inputs = programs.rows[piece]._asdict() | {"row_stride": problem.X.shape[1]}
        else:
            inputs = {"X": memory.inputs[self._part], "row_stride": memory.inputs_pitch, "own_rows": programs.own_rows}
        y = problem.y
        has_targets = y.is_floating_point()
        return Layer(
            **inputs,
            features=len(features),
            weight=weight.addresses[piece, 0],
            weight_stride=max(layout.strides),
            width=len(outputs),
            scores=memory.scores[self._part],
            pitch=layout.pitch,
            weight_gradient=weight.gradient(piece, self._shard),
            weight_size=layout.size,
            scale=weight.scales[piece],
            bias=bias.addresses[piece, 0],
            bias_gradient=bias.gradient(piece, self._shard),
            updates=programs.update_calls[layer, piece],
            scratch=memory.scratch[self._part],
            y=y.data_ptr() + (outputs.start * y.itemsize if has_targets and layer == self._last else 0),
            y_stride=y.itemsize * (problem.outputs if has_targets else 1),
            has_classes=not has_targets,
            first_output=outputs.start,
            row_weights=0 if problem.weights is None else problem.weights.data_ptr(),
            mean=problem.mean,
            loss_share=piece if self._plan.shares_loss else 0,
            loss_shares=self._plan.pieces if self._plan.shares_loss else 1,
        )

    def _transposed(self, layer: int) -> Layer:
        """The layer run backwards. It reads the scores' slopes, and writes the inputs' slopes over the inputs."""
        ahead = self.layer(layer)
        return ahead._replace(
            X=ahead.scores,
            features=ahead.width,
            row_stride=ahead.pitch,
            scores=ahead.X,
            width=ahead.features,
            pitch=ahead.row_stride,
        )

    def _units(self, layer: int) -> Units:
        own, following = self.layer(layer), self.layer(layer + 1)
        first_column = self._plan.units[layer][self._piece].start - own.first_output
        return Units(
            count=following.features,
            scores=own.scores[:, first_column:],
            scores_pitch=own.pitch,
            values=following.X,
            values_pitch=following.row_stride,
            scale=own.scale,
            bias=own.bias,
            bias_gradient=own.bias_gradient,
        )

    def _transfer(
        self, kernel: Callable[..., None], layer: int, sender: int, region: _Region, adds: bool = False
    ) -> Call:
        """A call that posts a region of a layer's scores in a piece's mailbox, or collects them from it."""
        memory, layout = self._programs.memory[layer], self._plan.layouts[layer]
        columns = region.columns
        record = Transfer(
            share=region.share,
            shares=region.shares,
            columns=round_up(len(columns), layout.lanes),
            own=memory.scores[self._part, 0, columns.start :],
            pitch=layout.pitch,
            message=memory.mailboxes[sender, 0, columns.start * self._plan.block_size :],
            half=memory.mailboxes.shape[2],
            adds=adds,
        )
        return self._call(traced_kernel(kernel, self._plan.dtype), record)

    def _gradient(self, parameter: int) -> Gradient:
        programs, space, piece = self._programs, self._programs.spaces[parameter], self._piece
        count = programs.squares.shape[1] - 1
        is_copy = space.geometry.blocks[piece] in space.geometry.blocks[:piece]
        return Gradient(
            values=space.gradient(piece, 0),
            size=space.geometry.size,
            shards=self._plan.split.shards,
            shard_stride=space.stride,
            squares=programs.squares,
            gradients=count,
            number=count if is_copy else piece * len(programs.spaces) + parameter,
            clip_norm=programs.clip_norm,
        )
