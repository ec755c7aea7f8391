"""`fit` on networks with hidden layers, beside a compiled JAX scan and torch's own loop."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from fit_peers import jax_epoch
from made_up import MadeUp
from public_data import load
from timing import OURS, Contender, Result, Row, race
from torch import nn
from torch.nn.functional import cross_entropy

from torchgd import fit, optim

RATE = 1e-3
TORCH_WORK = 1 << 24  # multiply-adds in a step. With fewer, the torch loop is several times slower than JAX

EMBEDDINGS, WIDE, NARROW = "Banking77 embeddings", MadeUp(30_000, 784, 10), MadeUp(50_000, 50, 4)
# Data, hidden widths, batch size and epochs.
CASES: list[tuple[str | MadeUp, tuple[int, ...], int, int]] = [
    *[
        (data, hidden, batch_size, epochs)
        for data, epochs in (("MNIST", 3), (WIDE, 3), (EMBEDDINGS, 5))
        for hidden in ((32,), (64,), (128,), (256, 128))
        for batch_size in (16, 64, 256)
    ],
    *[(NARROW, hidden, batch_size, 3) for hidden in ((64, 64), (256, 256)) for batch_size in (16, 64, 256)],
    *[(data, (1024,), batch_size, 2) for data in ("MNIST", EMBEDDINGS) for batch_size in (64, 256)],
    *[(EMBEDDINGS, (1024, 1024), batch_size, 2) for batch_size in (64, 1024)],
]


class Contest:
    """Adam on one ReLU network from one start. Each contender leaves its network in `trained`."""

    def __init__(self, data: str | MadeUp, hidden: tuple[int, ...], batch_size: int, epochs: int) -> None:
        self.X, self.y = map(torch.from_numpy, load(data)[:2])
        self.batch_size = batch_size
        self.epochs = epochs
        torch.manual_seed(0)
        layers = [nn.Linear(*pair) for pair in pairwise((self.X.shape[1], *hidden, int(self.y.max()) + 1))]
        self.start = nn.Sequential(*[module for layer in layers for module in (layer, nn.ReLU())][:-1])
        self.trained: dict[str, nn.Module] = {}

    def orders(self) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [torch.randperm(len(self.X), generator=generator) for _ in range(self.epochs)]

    def ours(self) -> Callable[[], object]:
        model = self.trained[OURS] = deepcopy(self.start)
        optimizer = optim.Adam(model.parameters(), RATE)
        return partial(fit, model, optimizer, self.X, self.y, self.epochs, self.batch_size, loss=cross_entropy)

    def torch_loop(self) -> Callable[[], object]:
        model = self.trained["torch"] = deepcopy(self.start)
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)

        def train() -> None:
            for order in self.orders():
                for rows in order.split(self.batch_size):
                    optimizer.zero_grad()
                    cross_entropy(model(self.X.index_select(0, rows)), self.y.index_select(0, rows)).backward()
                    optimizer.step()

        return train

    def jax_scan(self, name: str, transposed: bool) -> Contender:
        """With the data in JAX's memory already. `transposed` holds the weights as (features, outputs)."""
        import jax
        import jax.numpy as jnp
        import optax

        model = self.trained[name] = deepcopy(self.start)
        tensors = [p.detach().t() if transposed else p.detach() for p in model.parameters()]
        start, optimizer = [jnp.array(tensor.numpy()) for tensor in tensors], optax.adam(RATE)
        data = jnp.asarray(self.X.numpy()), jnp.asarray(self.y.numpy())

        def loss(parameters: Any, values: Any, y: Any) -> Any:
            for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
                scores = values @ (weight if transposed else weight.T) + bias
                values = jax.nn.relu(scores)
            return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()

        epoch = jax_epoch(loss, optimizer, self.batch_size)

        def train() -> None:
            carry = start, optimizer.init(start)
            for order in self.orders():
                carry, _ = epoch(carry, data, order.int().numpy())
            for tensor, array in zip(tensors, jax.block_until_ready(carry[0]), strict=True):
                tensor.copy_(torch.from_dlpack(array))

        return lambda: train

    @torch.no_grad()
    def reached(self, name: str) -> str:
        return f"loss {cross_entropy(self.trained[name](self.X), self.y):.3g}"


def same_steps(data: str | MadeUp, hidden: tuple[int, ...], batch_size: int, epochs: int) -> dict[str, Result]:
    contest = Contest(data, hidden, batch_size, epochs)
    contenders: dict[str, Contender] = {OURS: contest.ours}
    for name, transposed in (("JAX", False), ("JAX, transposed", True)):
        contenders[name] = contest.jax_scan(name, transposed)
    if batch_size * sum(p.numel() for p in contest.start.parameters()) >= TORCH_WORK:
        contenders["torch"] = contest.torch_loop
    seconds = race(contenders, settle=0.02, budget=0.6, ready=["torch"])
    return {name: Result(time, contest.reached(name)) for name, time in seconds.items()}


def rows() -> Iterator[Row]:
    for data, hidden, batch_size, epochs in CASES:
        network = f"a network of {' and '.join(f'{width:,}' for width in hidden)} hidden units"
        work = f"{epochs} epochs of {network}, Adam, batch {batch_size:,}: {data}"
        yield Row("fit", work, partial(same_steps, data, hidden, batch_size, epochs))
