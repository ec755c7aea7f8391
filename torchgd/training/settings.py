"""A fit's settings by name, to tell what differs between two fits."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchgd.history import Run
from torchgd.training.criterion import bare_function, has_hooks
from torchgd.training.snapshots import trained_parameters
from torchgd.training.stopping import Patient

PROGRESS = ("last_epoch", "_step_count", "_last_lr")  # where a scheduler has got to, which is no setting
SHOWN = 3  # differences in a message
_SAME_AS_FUNCTIONS = (nn.CrossEntropyLoss, nn.BCEWithLogitsLoss, nn.MSELoss)  # checkpoints name these by their function


def _leaves(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(f"{name} {key}".strip(), part)
    elif isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield from _leaves(name, dict(enumerate(value)))
    elif value is not None:
        value = value.tolist() if isinstance(value, Tensor) else value
        if isinstance(value, float):
            value = repr(float(value)).removesuffix(".0")  # 0.0 is the same setting as 0
        yield name, str(value)


def by_name(settings: Mapping[str, object]) -> dict[str, str]:
    """A nest of settings as one level of names and text."""
    return dict(_leaves("", settings))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def _public_attributes(loss: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(loss).items() if not name.startswith("_")}


def _has_default_options(loss: nn.Module) -> bool:
    defaults = _public_attributes(type(loss)())
    del defaults["training"]
    return not loss.state_dict() and all(getattr(loss, name) == value for name, value in defaults.items())


def _loss_setting(loss: object) -> object:
    if isinstance(loss, nn.Module):
        if type(loss) in _SAME_AS_FUNCTIONS and not has_hooks(loss) and _has_default_options(loss):
            return _loss_setting(bare_function(loss))
        return _described(loss, _public_attributes(loss) | loss.state_dict())
    return loss and _without_addresses(repr(loss))


def fit_settings(run: Run, loss: object) -> dict[str, object]:
    """The model, the loss and our stopping rules."""
    layers = {
        name: _without_addresses(f"{type(layer).__name__}({layer.extra_repr()})")
        for name, layer in run.model.named_modules()
    }
    parameters = {
        name: f"{list(p.shape)} of {p.dtype}" + ("" if p.requires_grad else ", frozen")
        for name, p in run.model.named_parameters()
    }
    rules = [_described(rule, asdict(rule)) for rule in run.callbacks if isinstance(rule, Patient)]
    return {"loss": _loss_setting(loss), "model": layers, "parameter": parameters, "stopping rule": rules or None}


def _described(instance: object, own: Mapping[str, object]) -> dict[str, object]:
    return {"": type(instance).__name__} | {name: value for name, value in own.items() if name not in PROGRESS}


def _group_settings(group: Mapping[str, Any]) -> dict[str, object]:
    """A scheduler notes the values that it began from, and those in use are then only where it has got to."""
    driven = {"momentum": None, "betas": None} if "max_momentum" in group else {}
    rates = {"lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
    return {**group, "params": [list(p.shape) for p in group["params"]], **rates, **driven}


def optimizer_settings(optimizer: Optimizer, scheduler: LRScheduler | None) -> dict[str, object]:
    return {
        "optimizer": type(optimizer).__name__,
        "optimizer group": list(map(_group_settings, optimizer.param_groups)),
        "scheduler": scheduler and _described(scheduler, scheduler.state_dict()),
    }


def differences(ours: Mapping[str, str], *theirs: Mapping[str, str]) -> str:
    """Where our settings match none of theirs, in words; empty if nowhere."""
    names = [name for name in {**theirs[0], **ours} if all(ours.get(name) != other.get(name) for other in theirs)]
    # What only one side has follows from a difference in something that both have, where there is one.
    names = [name for name in names if name in ours and name in theirs[0]] or names
    told = [f"{name} is {ours.get(name)} here and {theirs[0].get(name)} there" for name in names[:SHOWN]]
    return "; ".join(told) + (f"; and {len(names) - SHOWN} more" if len(names) > SHOWN else "")


def require_agreement(run: Run, optimizer: Optimizer, settings: Mapping[str, object]) -> None:
    """Ranks that differed in these would wait for each other for ever, or average what does not belong together."""
    trained = set(trained_parameters(optimizer))
    trained_names = [name for name, p in run.model.named_parameters() if p in trained]
    more = {
        "epochs": run.epochs,
        "validation": run.validation is not None,
        "optimizer": (type(optimizer).__name__, trained_names),
    }
    first, *others = run.ranks.gather(by_name({**settings, **more}))
    for rank, own in enumerate(others, 1):
        if differing := differences(first, own):
            raise ValueError(f"Rank 0 (here) and rank {rank} (there) were given different fits: {differing}")
