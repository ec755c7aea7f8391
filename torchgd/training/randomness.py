"""The state of the global random generators, which dropout and a dataset's transforms draw from."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, object]:
    """In a form that a checkpoint can hold."""
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextmanager
def repeatable_draws() -> Iterator[None]:
    """Within this the CPU's generators always give the same numbers. Afterwards they go on from where they were."""
    cpu = torch.device("cpu")
    before = random_state(cpu)
    try:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield
    finally:
        set_random_state(before, cpu)
