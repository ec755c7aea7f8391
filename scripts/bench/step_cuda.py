"""Time `step()` on a GPU beside each mode of torch.optim: python scripts/bench/step_cuda.py [--no-compile]"""

import sys
from itertools import product

import torch
from optimizers import MODELS, MODES, RULES, UNCOMPILED, of_shapes, step
from table import COLUMNS, cells
from timing import print_header, print_row


def main() -> None:
    models = {name: MODELS[name] for name in ("300 tensors of 1,000", "ResNet-18")}
    models["256 million"] = of_shapes(*[(8192, 8192)] * 4)
    modes = UNCOMPILED if "--no-compile" in sys.argv else tuple(MODES)
    print(f"One float32 step on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_header(*COLUMNS)
    for (name, gradients), rule in product(models.items(), RULES):
        try:
            results = step(gradients, rule, modes, "cuda")
        except RuntimeError as error:  # some versions have no fused Adagrad on CUDA
            print(f"Trying again without torch's fused mode: {error}", file=sys.stderr)
            results = step(gradients, rule, [mode for mode in modes if mode != "fused"], "cuda")
        print_row(*cells("optimizer", f"{rule} step: {name}", results))


if __name__ == "__main__":
    main()
