"""Time epochs of MNIST's shape on a GPU beside torch and JAX loops: python scripts/bench/fit_cuda.py"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from fit_peers import DECAY, Case, jax_scan, ours, torch_loop
from timing import Contender, print_header, print_row, race

GRAPH_STEPS = 67  # in one CUDA graph; with 60,032 rows an epoch is 14 replays, and has no short batch


def plain_steps(case: Case, name: str) -> tuple[Callable[[torch.Tensor], None], list[torch.Tensor]]:
    """Adagrad steps on a matrix of row numbers, written for capture and compiling; and the tensors that they change."""
    model = case.model().requires_grad_(False)
    sums = [torch.zeros_like(p) for p in model.parameters()]
    case.final[name] = (model.weight, model.bias)

    def steps(batches: torch.Tensor) -> None:
        for rows in batches:
            X, targets = case.X[rows], case.targets[rows]
            slopes = torch.where(targets * torch.addmm(model.bias, X, model.weight.T) < 1, targets, 0) / -len(X)
            gradients = torch.addmm(model.weight, slopes.T, X, beta=DECAY), slopes.sum(0)
            for p, g, s in zip(model.parameters(), gradients, sums, strict=True):
                p.addcdiv_(g, s.addcmul_(g, g).sqrt().add_(1e-10), value=-case.lr)

    return steps, [*model.parameters(), *sums]


def graphed(case: Case, name: str, compiled: bool) -> Contender:
    steps, tensors = plain_steps(case, name)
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

    def train() -> None:
        torch._foreach_zero_(tensors)
        for order in case.orders():
            for chunk in order.cuda().view(-1, *batches.shape):
                batches.copy_(chunk)
                graph.replay()

    return lambda: train


def waited(contender: Contender) -> Callable[[], object]:
    work = contender()
    torch.cuda.synchronize()

    def work_and_wait() -> None:
        work()
        torch.cuda.synchronize()

    return work_and_wait


def main() -> None:
    rows = 14 * GRAPH_STEPS * 64
    X = (torch.rand(rows, 784) * (torch.rand(rows, 784) < 0.2)).cuda()
    y = ((X - X.mean()) @ torch.randn(784, 10).cuda()).argmax(1)
    case = Case(X, y, 10, "hinge", "Adagrad", lr=0.03, batch_size=64, epochs=5)
    contenders: dict[str, Contender] = {
        "torchgd": partial(ours, case, "fused"),
        "torchgd, eager engine": partial(ours, case, "eager", "torchgd, eager engine"),
        "torch": partial(torch_loop, case),
        "CUDA graph": graphed(case, "CUDA graph", compiled=False),
        "torch.compile in a CUDA graph": graphed(case, "torch.compile in a CUDA graph", compiled=True),
    }
    if find_spec("jax") and __import__("jax").default_backend() == "gpu":
        contenders["JAX"] = jax_scan(case, transposed=True)
    else:
        print("JAX is left out: no build of it for this GPU is installed.")
    seconds = race({name: partial(waited, contender) for name, contender in contenders.items()}, rounds=3)
    print(f"{rows:,} × 784 → 10, hinge, Adagrad, batch 64 on {torch.cuda.get_device_name()}\n")
    print_header("Way", "Epoch (ms)", "Times torchgd's", "Objective")
    for name, time in seconds.items():
        print_row(
            name, f"{1e3 * time / case.epochs:.2f}", f"{time / seconds['torchgd']:.2f}", f"{case.objective(name):.4g}"
        )


if __name__ == "__main__":
    main()
