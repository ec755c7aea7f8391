"""Time epochs of MNIST's shape on a GPU beside torch and JAX: fit_cuda.py [hinge|softmax|sweep]"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from fit_peers import DECAY, Case, jax_scan, ours, torch_loop
from timing import Contender, print_header, print_row, race

from torchgd import fit
from torchgd.backends.cuda.streams import on_own_stream
from torchgd.optim import Adagrad
from torchgd.training.sweeps import side_by_side

WATCHED = "torchgd, with a callback"
GRAPH_STEPS = 67  # in one CUDA graph; with 60,032 rows an epoch is 14 replays, and has no short batch


def plain_steps(case: Case, name: str) -> tuple[Callable[[torch.Tensor], None], list[torch.Tensor]]:
    """Adagrad steps on a matrix of row numbers, written for capture and compiling; and the tensors that they change."""
    model = case.model().requires_grad_(False)
    sums = [torch.zeros_like(p) for p in model.parameters()]
    classes = torch.arange(case.outputs, device="cuda")
    case.final[name] = (model.weight, model.bias)

    def steps(batches: torch.Tensor) -> None:
        for rows in batches:
            X, targets = case.X[rows], case.targets[rows]
            scores = torch.addmm(model.bias, X, model.weight.T)
            if case.loss == "softmax":
                slopes = (scores.softmax(1) - (targets[:, None] == classes).float()) / len(X)
            else:
                slopes = torch.where(targets * scores < 1, targets, 0) / -len(X)
            gradients = torch.addmm(model.weight, slopes.T, X, beta=DECAY), slopes.sum(0)
            for p, g, s in zip(model.parameters(), gradients, sums, strict=True):
                p.addcdiv_(g, s.addcmul_(g, g).sqrt().add_(1e-10), value=-case.lr)

    return steps, [*model.parameters(), *sums]


def graphed(case: Case, name: str, compiled: bool) -> Contender:
    steps, tensors = plain_steps(case, name)
    torch.compiler.reset()
    step = torch.compile(steps) if compiled else steps
    batches = torch.zeros(GRAPH_STEPS, 1, case.batch_size, dtype=torch.int64, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for batch in batches:
            step(batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for batch in batches:
            step(batch)

    def train(kept: object = step) -> None:  # the graph reads tensors that only `step` keeps alive
        torch._foreach_zero_(tensors)
        for order in case.orders():
            for chunk in order.cuda().view(-1, *batches.shape):
                batches.copy_(chunk)
                graph.replay()

    return lambda: train


def watched(case: Case) -> Callable[[], object]:
    """With a callback, the host takes a turn after every epoch."""
    model = case.model()
    optimizer, case.final[WATCHED] = Adagrad(case.groups(model), case.lr), (model.weight, model.bias)
    return lambda: fit(model, optimizer, case.X, case.y, case.epochs, case.batch_size, callbacks=[lambda run: None])


def waited(contender: Contender) -> Callable[[], object]:
    work = contender()
    torch.cuda.synchronize()

    def work_and_wait() -> None:
        work()
        torch.cuda.synchronize()

    return work_and_wait


def mnist_like(loss: str, epochs: int, batch_size: int = 64) -> Case:
    torch.manual_seed(0)
    values, kept = torch.rand(2, 14 * GRAPH_STEPS * 64, 784, device="cuda")
    X = values * (kept < 0.2)
    y = ((X - X.mean()) @ torch.randn(784, 10, device="cuda")).argmax(1)
    return Case(X, y, 10, loss, "Adagrad", lr=0.03, batch_size=batch_size, epochs=epochs)


def compare(loss: str) -> None:
    case = mnist_like(loss, epochs=10)
    contenders: dict[str, Contender] = {
        "torchgd": partial(ours, case),
        WATCHED: partial(watched, case),
        "CUDA graph": graphed(case, "CUDA graph", compiled=False),
        "torch.compile in a CUDA graph": graphed(case, "torch.compile in a CUDA graph", compiled=True),
    }
    if find_spec("jax") and import_module("jax").default_backend() == "gpu":
        contenders |= {name: jax_scan(case, True, name, unroll) for name, unroll in (("JAX", 1), ("JAX, unrolled", 14))}
    else:
        print("JAX is left out: no build of it for this GPU is installed.")
    seconds = race({name: partial(waited, contender) for name, contender in contenders.items()}, rounds=5)
    print(f"\n{len(case.X):,} × 784 → 10, {loss}, Adagrad, batch 64 on {torch.cuda.get_device_name()}\n")
    print_header("Way", "Epoch (ms)", "Times torchgd's", "Objective")
    for name, time in seconds.items():
        ratio = time / seconds["torchgd"]
        print_row(name, f"{1e3 * time / case.epochs:.2f}", f"{ratio:.2f}", f"{case.objective(name):.4g}")

    case.epochs = 1
    slow = {"torchgd, eager engine": partial(ours, case, "eager"), "torch's usual loop": partial(torch_loop, case)}
    for name, time in race({name: partial(waited, contender) for name, contender in slow.items()}, rounds=1).items():
        print_row(name, f"{1e3 * time:.0f}", f"{time * 10 / seconds['torchgd']:.0f}", "")


def sweep() -> None:
    case = mnist_like("hinge", epochs=10)

    def jobs() -> list[Callable[[], object]]:
        return [ours(replace(case, rule=rule)) for rule in ("SGD", "SGDM", "Adagrad") * 2]

    def in_turn() -> Callable[[], object]:
        return partial(lambda jobs: [job() for job in jobs], jobs())

    def together() -> Callable[[], object]:
        return partial(side_by_side, [on_own_stream(job, case.X.device) for job in jobs()])

    print("\nSix runs of ten epochs, with three optimizers\n")
    print_header("Way", "Time (ms)")
    ways = {"one after another": in_turn, "a stream for each": together}
    for name, time in race({name: partial(waited, way) for name, way in ways.items()}, rounds=3).items():
        print_row(name, f"{1e3 * time:.0f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("hinge", "softmax", "sweep"):
        sweep() if part == "sweep" else compare(part)
