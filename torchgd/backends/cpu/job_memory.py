"""The memory that a plan's parts work in, and the records that show each kernel its share of it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchgd.backends.cpu.exchange import Transfer
from torchgd.backends.cpu.gradients import Gradient, Updates
from torchgd.backends.cpu.layouts import RowArrays, pitch_of
from torchgd.backends.cpu.plans import WorkPlan
from torchgd.backends.cpu.records import Layer, UpdateCall
from torchgd.backends.cpu.units import Units
from torchgd.backends.cpu.workspace import Workspace, buffers, round_up


class Region(NamedTuple):
    """Some columns of a block's scores, in one of so many shares of its rows."""

    columns: range
    share: int = 0
    shares: int = 1


class _LayerMemory:
    """What the parts need for a layer beside its parameters. Each array has a row for each part."""

    def __init__(self, plan: WorkPlan, layer: int) -> None:
        layout = plan.layouts[layer]
        parts = plan.split.shards * plan.pieces
        block = plan.block_size * layout.pitch
        self.scores = buffers(parts, 1, block, plan.dtype)
        self.scratch = buffers(parts, 1, layout.scratch_bytes(plan.block_size), np.dtype(np.uint8))
        if plan.exchanges(layer):
            self.mailboxes = buffers(parts, 2, block, plan.dtype)
        if layer > 0:
            self.inputs_pitch = pitch_of(layout.features, plan.dtype)
            self.inputs = buffers(parts, 1, plan.block_size * self.inputs_pitch, plan.dtype)


class JobMemory:
    """All that the records refer to, beside the problem's own tensors.

    Args:
        rows: the data, for each piece of the first layer.
        spaces: the workspace of each parameter.

    Attributes:
        update_calls: each layer's and each piece's four of `UpdateCall`, to be filled in before a run.
    """

    def __init__(self, plan: WorkPlan, rows: Sequence[RowArrays], spaces: Sequence[Workspace]) -> None:
        self.rows = rows
        self.spaces = spaces
        layers = len(plan.layouts)
        self.layers = [_LayerMemory(plan, layer) for layer in range(layers)]
        self.update_calls = np.zeros((layers, plan.pieces, len(Updates._fields), len(UpdateCall._fields)), np.int64)
        self.own_rows = np.arange(plan.block_size if layers > 1 else 0)
        self.squares = np.zeros((2, len(spaces) * plan.pieces + 1))
        self.clip_norm = np.array([plan.problem.clip_norm or 0.0])


class PartRecords:
    """Makes the records for one shard of the rows and one piece of the model."""

    def __init__(self, plan: WorkPlan, memory: JobMemory, shard: int, piece: int) -> None:
        self._plan = plan
        self._memory = memory
        self._shard = shard
        self._piece = piece
        self._part = shard * plan.pieces + piece

    def layer(self, layer: int) -> Layer:
        """The first layer reads the data, and each later one what the layer before has written."""
        shared = self._memory
        problem = self._plan.problem
        piece = self._piece
        layout = self._plan.layouts[layer]
        memory = shared.layers[layer]
        weight, bias = shared.spaces[2 * layer : 2 * layer + 2]
        outputs, features = layout.blocks[piece]
        if layer == 0:
            inputs = shared.rows[piece]._asdict() | {"row_stride": problem.X.shape[1]}
        else:
            inputs = {"X": memory.inputs[self._part], "row_stride": memory.inputs_pitch, "own_rows": shared.own_rows}
        y = problem.y
        has_targets = y.is_floating_point()
        is_last = layer == len(problem.hidden)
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
            updates=shared.update_calls[layer, piece],
            scratch=memory.scratch[self._part],
            y=y.data_ptr() + (outputs.start * y.itemsize if has_targets and is_last else 0),
            y_stride=y.itemsize * (problem.outputs if has_targets else 1),
            has_classes=not has_targets,
            first_output=outputs.start,
            row_weights=0 if problem.weights is None else problem.weights.data_ptr(),
            mean=problem.mean,
            loss_share=piece if self._plan.shares_loss else 0,
            loss_shares=self._plan.pieces if self._plan.shares_loss else 1,
        )

    def transposed(self, layer: int) -> Layer:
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

    def units(self, layer: int) -> Units:
        """Those between a hidden layer and the next."""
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

    def transfer(self, layer: int, sender: int, region: Region, adds: bool = False) -> Transfer:
        """Between a region of a layer's scores and a piece's mailbox."""
        memory = self._memory.layers[layer]
        layout = self._plan.layouts[layer]
        columns = region.columns
        return Transfer(
            share=region.share,
            shares=region.shares,
            columns=round_up(len(columns), layout.lanes),
            own=memory.scores[self._part, 0, columns.start :],
            pitch=layout.pitch,
            message=memory.mailboxes[sender, 0, columns.start * self._plan.block_size :],
            half=memory.mailboxes.shape[2],
            adds=adds,
        )

    def gradient(self, parameter: int) -> Gradient:
        """A bias that several pieces have a copy of counts once in the length of the whole gradient."""
        shared = self._memory
        space = self._memory.spaces[parameter]
        piece = self._piece
        count = shared.squares.shape[1] - 1
        is_copy = space.geometry.blocks[piece] in space.geometry.blocks[:piece]
        return Gradient(
            values=space.gradient(piece, 0),
            size=space.geometry.size,
            shards=self._plan.split.shards,
            shard_stride=space.stride,
            squares=shared.squares,
            gradients=count,
            number=count if is_copy else piece * len(shared.spaces) + parameter,
            clip_norm=shared.clip_norm,
        )
