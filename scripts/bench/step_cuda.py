"""Time `step()` on a GPU beside each mode of torch.optim: python scripts/bench/step_cuda.py [--compiled]

With --compiled the peer is torch.compile instead, on fewer models, because compiling takes long.
"""

import sys
from itertools import product

import torch
from optimizers import MODELS, RULES, step
from table import COLUMNS, cells
from timing import print_header, print_row


def main() -> None:
    models = {name: MODELS[name] for name in ("MLP 784-256-128-10", "300 tensors of 1,000", "ResNet-18")}
    models["256 million"] = lambda: list(torch.randn(4, 8192, 8192, device="cuda"))
    modes = ["foreach", "fused"]  # on CUDA the default is foreach
    if "--compiled" in sys.argv:
        models, modes = {"ResNet-18": models["ResNet-18"]}, ["compiled"]
    print(f"One float32 step on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_header(*COLUMNS)
    for (name, gradients), rule in product(models.items(), RULES):
        try:
            results = step(gradients, rule, modes, "cuda")
        except RuntimeError as error:
            if "`fused=True` requires" not in str(error):  # some versions have no fused Adagrad on CUDA
                raise
            results = step(gradients, rule, ["foreach"], "cuda")
        print_row(*cells("optimizer", f"{rule} step: {name}", results))


if __name__ == "__main__":
    main()
