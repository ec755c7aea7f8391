"""The quickest other ways that we found to take the same steps as `fit`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchgd import fit, optim
from torchgd.nn import Adaline, LinearModel, LinearSVM, SoftmaxRegression

DECAY = 1e-4


@dataclass
class Case:
    """Training from zero weights, with weight decay on the weights alone. Each way stores its result in `final`."""

    X: Tensor
    y: Tensor
    outputs: int
    loss: str
    rule: str
    lr: float
    batch_size: int
    epochs: int
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        self.final: dict[str, tuple[Tensor, Tensor]] = {}
        self.dtype = self.X.dtype if self.X.is_floating_point() else torch.float32
        signs = self.y[:, None] == (torch.arange(self.outputs, device=self.y.device) if self.outputs > 1 else 1)
        self.targets = self.y if self.loss == "softmax" else signs.to(self.dtype) * 2 - 1

    def model(self) -> LinearModel:
        kind = {"hinge": LinearSVM, "squared": Adaline, "softmax": SoftmaxRegression}[self.loss]
        return kind(self.X.shape[1], self.outputs, dtype=self.dtype, device=self.X.device)

    @staticmethod
    def groups(model: LinearModel) -> list[dict[str, Any]]:
        return [{"params": [model.weight], "weight_decay": DECAY}, {"params": [model.bias]}]

    def orders(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [torch.randperm(len(self.X), generator=generator) for _ in range(self.epochs)]

    def objective(self, name: str) -> float:
        model = self.model()
        model.load_state_dict(dict(zip(("weight", "bias"), self.final[name], strict=True)))
        with torch.no_grad():
            return float(model.loss(self.X, self.y) + DECAY / 2 * model.weight.square().sum())

    def torch_optimizer(self, model: LinearModel, **options: Any) -> torch.optim.Optimizer:
        if self.rule not in ("SGD", "SGDM"):
            return getattr(torch.optim, self.rule)(self.groups(model), self.lr, **options)
        return torch.optim.SGD(self.groups(model), self.lr, momentum=0.9 * (self.rule == "SGDM"), **options)

    def torch_loss(self, model: LinearModel, X: Tensor, targets: Tensor) -> Tensor:
        scores = torch.nn.functional.linear(X.to(self.dtype), model.weight, model.bias)
        if self.loss == "softmax":
            return torch.nn.functional.cross_entropy(scores, targets)
        if self.loss == "hinge":
            return (1 - targets * scores).relu().sum() / len(X)
        return torch.nn.functional.mse_loss(scores, targets, reduction="sum") / (2 * len(X))


def ours(case: Case, engine: str = "auto", name: str = "torchgd") -> Callable[[], object]:
    model = case.model()
    optimizer = getattr(optim, case.rule)(case.groups(model), case.lr)
    case.final[name] = (model.weight, model.bias)
    options: dict[str, Any] = {"engine": engine, "clip_norm": case.clip_norm}
    return lambda: fit(model, optimizer, case.X, case.y, case.epochs, case.batch_size, **options)


def torch_loop(case: Case) -> Callable[[], object]:
    """Autograd on tensors in memory, with torch.optim's fused step if it has one."""
    model = case.model()
    is_fused = case.rule in ("SGD", "SGDM", "Adam") or (case.rule == "Adagrad" and case.X.is_cpu)
    optimizer = case.torch_optimizer(model, fused=True) if is_fused else case.torch_optimizer(model)
    case.final["torch"] = (model.weight, model.bias)

    def train() -> None:
        whole = case.batch_size >= len(case.X)
        for order in [None] * case.epochs if whole else case.orders():
            for rows in [None] if order is None else order.to(case.X.device).split(case.batch_size):
                batch = (data if rows is None else data.index_select(0, rows) for data in (case.X, case.targets))
                optimizer.zero_grad()
                case.torch_loss(model, *batch).backward()
                if case.clip_norm:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), case.clip_norm)
                optimizer.step()

    return train


def jax_epoch(loss: Callable[..., Any], optimizer: Any, batch_size: int, unroll: int = 1) -> Callable[..., Any]:
    """An epoch as one compiled `lax.scan`. It takes (parameters, state), the data, and any order of its rows."""
    import jax
    import optax

    def step(carry: Any, batch: Any) -> Any:
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradient, state, params)
        return (optax.apply_updates(params, updates), state), value

    @jax.jit
    def epoch(carry: Any, data: Any, order: Any) -> Any:
        if order is None:
            return step(carry, data)

        def step_on(carry: Any, rows: Any) -> Any:
            return step(carry, [array.at[rows].get(mode="promise_in_bounds") for array in data])

        whole = len(order) // batch_size * batch_size
        carry, values = jax.lax.scan(step_on, carry, order[:whole].reshape(-1, batch_size), unroll=unroll)
        return (step_on(carry, order[whole:])[0] if whole < len(order) else carry), values.mean()

    return epoch


def jax_scan(case: Case, transposed: bool, name: str = "JAX", unroll: int = 1) -> Callable[[], Callable[[], object]]:
    """A contender: optax in one compiled `lax.scan` for each epoch, on data that is in JAX's memory already.

    Args:
        transposed: hold the weights as (features, outputs). Which is quicker depends on the shape.
        unroll: steps in each turn of the compiled loop.
    """
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", case.dtype == torch.float64)
    rule = {
        "SGD": optax.sgd(case.lr),
        "SGDM": optax.sgd(case.lr, momentum=0.9),
        "Adagrad": optax.adagrad(case.lr, initial_accumulator_value=0.0, eps=1e-20),
        "Adam": optax.adam(case.lr),
        "RMSprop": optax.rmsprop(case.lr, decay=0.99, eps_in_sqrt=False),
        "Adadelta": optax.adadelta(case.lr),
        "Adamax": optax.adamax(case.lr),
    }[case.rule]
    optimizer = optax.chain(optax.add_decayed_weights(DECAY, mask=(True, False)), rule)
    if case.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(case.clip_norm), optimizer)
    data = jnp.asarray(case.X.cpu().numpy()), jnp.asarray(case.targets.cpu().numpy())

    def loss(params: Any, X: Any, targets: Any) -> Any:
        scores = X.astype(params[1].dtype) @ (params[0] if transposed else params[0].T) + params[1]
        if case.loss == "softmax":
            return optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean()
        values = jax.nn.relu(1 - targets * scores) if case.loss == "hinge" else 0.5 * (scores - targets) ** 2
        return values.sum() / len(X)

    epoch = jax_epoch(loss, optimizer, case.batch_size, unroll)

    def train() -> None:
        shape = (case.outputs, case.X.shape[1])
        params = jnp.zeros(shape[::-1] if transposed else shape), jnp.zeros(case.outputs)
        carry = params, optimizer.init(params)
        for order in [None] * case.epochs if case.batch_size >= len(case.X) else case.orders():
            carry, _ = epoch(carry, data, None if order is None else order.int().numpy())
        weight, bias = (torch.from_dlpack(array) for array in jax.block_until_ready(carry[0]))
        case.final[name] = (weight.T if transposed else weight, bias)

    return lambda: train
