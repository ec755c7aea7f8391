"""A fit's settings by name, to tell what differs between two fits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchgd.training.history import Callback
from torchgd.training.stopping import Patient, StoppingRule

PROGRESS = ("last_epoch", "_step_count", "_last_lr")  # where a scheduler has got to, which is no setting
SHOWN = 3  # differences in a message


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(f"{name} {key}".strip(), part)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield from _leaves(name, dict(enumerate(value)))
    else:
        value = value.tolist() if isinstance(value, Tensor) else value
        text = repr(float(value)) if isinstance(value, float) else str(value)
        yield name, re.sub(r"\.0\b| at 0x\w+", "", text)  # 0 is 0.0, and an address is no setting


def by_name(settings: Mapping[str, Any]) -> dict[str, str]:
    """A nest of settings as one level of names and text."""
    return dict(_leaves("", settings))


def model_settings(model: nn.Module) -> dict[str, Any]:
    layers = {name: f"{type(layer).__name__}({layer.extra_repr()})" for name, layer in model.named_modules()}
    parameters = {
        name: f"{list(p.shape)} of {p.dtype}" + ", frozen" * (not p.requires_grad)
        for name, p in model.named_parameters()
    }
    return {"model": layers, "parameter": parameters}


def _described(instance: object, own: Mapping[str, Any]) -> dict[str, Any]:
    return {"": type(instance).__name__} | {name: value for name, value in own.items() if name not in PROGRESS}


def training_settings(
    optimizer: Optimizer, scheduler: LRScheduler | None, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    """Those of the optimizer, the scheduler and the stopping rules, as they stand."""
    groups = [
        # A scheduler notes the rate that it began from, and `lr` is then only where it has got to.
        {**group, "params": len(group["params"]), "lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
        for group in optimizer.param_groups
    ]
    rules = [
        _described(rule, asdict(rule) if isinstance(rule, Patient) else {})
        for rule in callbacks
        if isinstance(rule, StoppingRule)
    ]
    return {
        "optimizer": type(optimizer).__name__,
        "optimizer group": groups,
        "scheduler": scheduler and _described(scheduler, scheduler.state_dict()),
        "stopping rule": rules or None,
    }


def differences(ours: Mapping[str, str], *theirs: Mapping[str, str]) -> str:
    """Where our settings match none of theirs, in words; empty if nowhere."""
    names = [name for name in {**theirs[0], **ours} if all(ours.get(name) != other.get(name) for other in theirs)]
    # What only one side has follows from a difference in something that both have, where there is one.
    names = [name for name in names if name in ours and name in theirs[0]] or names
    told = [f"{name} is {ours.get(name)} here and {theirs[0].get(name)} there" for name in names[:SHOWN]]
    return "; ".join(told) + (f"; and {len(names) - SHOWN} more" if len(names) > SHOWN else "")
