"""Sixteen settings on MNIST, four rates by four weight decays, beside JAX's `vmap` and a loop of compiled JAX fits."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from fit_peers import Case
from timing import OURS, SMOKE, Result, Row, race, sized

from torchgd import fit, optim
from torchgd.data import load_mnist
from torchgd.training.sweeps import Prepared, side_by_side

SETTINGS = list(product((0.1, 0.3, 1.0, 3.0), (0.0, 1e-5, 1e-4, 1e-3)))  # a factor on the case's rate, and the decay
Weights = list[tuple[torch.Tensor, torch.Tensor]]


def ours(case: Case) -> Weights:
    data = Prepared(case.X, case.y)

    def train(factor: float, decay: float) -> tuple[torch.Tensor, torch.Tensor]:
        model = case.model()
        groups = [{"params": [model.weight], "weight_decay": decay}, {"params": [model.bias]}]
        fit(model, getattr(optim, case.rule)(groups, factor * case.lr), data, None, case.epochs, case.batch_size)
        return model.weight, model.bias

    return side_by_side([partial(train, *setting) for setting in SETTINGS])


def jax_sweep(case: Case, mapped: bool, transposed: bool) -> Callable[[], Weights]:
    """One compiled epoch serves every setting. Under `vmap` all of them share each batch and its matrix products."""
    import jax
    import jax.numpy as jnp
    import optax

    rule = {"SGDM": partial(optax.sgd, momentum=0.9), "Adam": optax.adam}[case.rule]
    data = jnp.asarray(case.X.numpy()), jnp.asarray(case.targets.numpy())
    shape = (case.X.shape[1], case.outputs) if transposed else (case.outputs, case.X.shape[1])

    def optimizer(setting: Any) -> Any:
        return optax.chain(optax.add_decayed_weights(setting[1], mask=(True, False)), rule(setting[0] * case.lr))

    def loss(params: Any, X: Any, targets: Any) -> Any:
        scores = X @ (params[0] if transposed else params[0].T) + params[1]
        if case.loss == "softmax":
            return optax.softmax_cross_entropy_with_integer_labels(scores, targets).mean()
        return jax.nn.relu(1 - targets * scores).sum() / len(X)

    def start(setting: Any) -> Any:
        params = jnp.zeros(shape, jnp.float32), jnp.zeros(case.outputs, jnp.float32)
        return params, optimizer(setting).init(params)

    def epoch(carry: Any, setting: Any, data: Any, order: Any) -> Any:
        def step(carry: Any, rows: Any) -> Any:
            gradient = jax.grad(loss)(carry[0], *(array.at[rows].get(mode="promise_in_bounds") for array in data))
            updates, state = optimizer(setting).update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        whole = len(order) // case.batch_size * case.batch_size
        carry, _ = jax.lax.scan(step, carry, order[:whole].reshape(-1, case.batch_size))
        return step(carry, order[whole:])[0] if whole < len(order) else carry

    settings = jnp.array(SETTINGS, jnp.float32)
    compiled = jax.jit(jax.vmap(epoch, (0, 0, None, None)) if mapped else epoch)
    first = jax.jit(jax.vmap(start) if mapped else start)

    def train() -> Weights:
        found: Weights = []
        orders = [order.int().numpy() for order in case.orders()]
        for setting in [settings] if mapped else settings:
            carry = first(setting)
            for order in orders:
                carry = compiled(carry, setting, data, order)
            weight, bias = (torch.from_dlpack(array) for array in jax.block_until_ready(carry[0]))
            weight = weight.mT if transposed else weight
            found += zip(weight, bias, strict=True) if mapped else [(weight, bias)]
        return found

    return train


def measure(loss: str, rule: str, lr: float) -> dict[str, Result]:
    X, y = (tensor[: sized(len(tensor))] for tensor in load_mnist().train)
    case, found = Case(X, y, 10, loss, rule, lr, 64, 1 if SMOKE else 10), {}
    sweeps: dict[str, Callable[[], Weights]] = {
        OURS: partial(ours, case),
        "JAX vmap": jax_sweep(case, mapped=True, transposed=False),
        "JAX vmap, transposed": jax_sweep(case, mapped=True, transposed=True),
        "a JAX loop": jax_sweep(case, mapped=False, transposed=True),
    }

    def keep(name: str) -> None:
        found[name] = sweeps[name]()

    def best_objective(name: str) -> float:
        case.final = {str(place): weights for place, weights in enumerate(found[name])}
        return min(map(case.objective, case.final))

    seconds = race({name: partial(partial, keep, name) for name in sweeps}, rounds=3, settle=0.2, budget=4)
    return {name: Result(time, f"best objective {best_objective(name):.4f}") for name, time in seconds.items()}


def rows() -> Iterator[Row]:
    for loss, rule, lr in (("hinge", "SGDM", 0.01), ("softmax", "Adam", 0.001)):
        yield Row("fit", f"16 settings on MNIST: {loss}, {rule}, batch 64, 10 epochs", partial(measure, loss, rule, lr))
