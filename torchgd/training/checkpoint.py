"""Save a fit between its epochs, and take it up again. docs/large-data.md says what the file holds."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

from torchgd.history import StoppingRule
from torchgd.runtime import storage
from torchgd.training.randomness import random_state, set_random_state
from torchgd.training.rows import TensorRows
from torchgd.training.settings import by_name, differences, optimizer_settings
from torchgd.training.snapshots import Average, assign, held_parameters
from torchgd.training.sources.base import checksums
from torchgd.training.trainer import Trainer

KIND = "checkpoint"
Content: TypeAlias = dict[str, Any]  # a file's, or one rank's part of it: see `Checkpoint.save`


def _with_counters(saved: Any, own: Any) -> Any:
    """A file holds plain dicts, and MultiStepLR needs its Counter back, however deep it lies in other schedulers."""
    if isinstance(own, Counter):
        return Counter(saved)
    if isinstance(own, dict) and isinstance(saved, dict):
        return {key: _with_counters(part, own.get(key)) for key, part in saved.items()}
    if isinstance(own, list) and len(own) == len(saved):
        return list(map(_with_counters, saved, own))
    return saved


def _numbered_names(callbacks: Iterable[object]) -> list[str]:
    """Each one's class, and how many of that class come before it."""
    seen: Counter[str] = Counter()
    names = []
    for callback in callbacks:
        kind = type(callback).__name__
        names.append(f"{kind} {seen[kind]}")
        seen[kind] += 1
    return names


class Checkpoint:
    """A fit's file. With `resume`, making this puts the fit back as the file has it. Rank 0 alone touches the file.

    Args:
        settings: those of the fit that must stay the same, besides the data and the optimizer's.

    Attributes:
        callback_states: what each callback had saved, or None.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        resume: bool,
        trainer: Trainer,
        scheduler: LRScheduler | None,
        settings: Mapping[str, object],
    ) -> None:
        run = trainer.run
        ranks = run.ranks
        self._path = Path(path).expanduser()
        self._trainer = trainer
        self._run = run
        self._optimizer = trainer.engine.task.optimizer
        self._scheduler = scheduler
        self._callback_names = _numbered_names(run.callbacks)
        self._reason: str | None = None  # the stopping rule's that ended the saved fit
        self.callback_states: list[object] = []
        self._random = None
        with ranks.together():
            saved = self._read(resume) if ranks.rank == 0 else None
        with ranks.together():
            validation = run.validation and checksums([TensorRows(*run.validation)])
            data = {"data's": trainer.source.fingerprint(), "validation data's": validation}
        self._fixed = {"number of ranks": ranks.size, **settings, **data}
        self._settings = self._settings_now()
        if saved := ranks.first(saved):
            with ranks.together():
                self._require_same_fit(saved)
                with storage.blaming(self._path):
                    self._restore_weights(saved)
                    self._restore_optimizer(saved)
                    self._restore_progress(saved)

    def _read(self, resume: bool) -> Content | None:
        if self._path.is_dir():
            raise IsADirectoryError(f"{self._path} is a folder, and a checkpoint is a file")
        exists = self._path.exists()
        if exists and not resume:
            raise FileExistsError(f"{self._path} exists. Resume from it, or delete it to start afresh")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        storage.discard_drafts(self._path)
        return storage.read(self._path, KIND) if exists else None

    def _settings_now(self) -> dict[str, str]:
        return by_name(self._fixed | optimizer_settings(self._optimizer, self._scheduler))

    def _outside_the_model(self) -> list[Tensor]:
        own = set(self._run.model.parameters())
        return [p.detach() for p in held_parameters(self._optimizer) if p not in own]

    def _counters(self) -> list[Tensor]:
        """The buffers that ranks do not average. Rank 0's are saved with the model."""
        if self._run.rank == 0:
            return []
        return [buffer for buffer in self._run.model.buffers() if not buffer.is_floating_point()]

    def _generators(self) -> list[torch.Generator]:
        return [generator for generator in (self._trainer.generator, *self._trainer.source.generators()) if generator]

    def begin(self) -> str | None:
        """Call once the callbacks have started. Returns the reason that still ends the saved fit, if there is one."""
        run = self._run
        reason = self._reason
        if reason == StoppingRule.reason:  # the user's own, such as a limit on time, which may no longer hold
            with self._trainer.averaged():
                reason = run.reason_to_stop([rule for rule in run.callbacks if getattr(rule, "reason", None) == reason])
        if self._random:  # only now, since callbacks may draw random numbers as they start
            set_random_state(self._random, run.X.device)
        self.save(reason)  # what cannot be saved is refused now, and not after an epoch's work
        return reason

    def _own_optimizer_state(self) -> dict[str, Any]:
        """Other ranks leave out what is averaged, since that is the same as rank 0's."""
        optimizer = self._optimizer.state_dict()
        exchange = self._trainer.exchange
        if self._run.rank > 0 and exchange:
            shared = set(exchange.shared)
            optimizer["state"] = {
                number: {name: value for name, value in own.items() if (number, name) not in shared}
                for number, own in optimizer["state"].items()
            }
        return optimizer

    def save(self, reason: str | None) -> None:
        """Write what the ranks have in common, and under "ranks" what each has of its own."""
        run = self._run
        trainer = self._trainer
        held = held_parameters(self._optimizer)
        average = trainer.engine.average
        own = {
            "settings": [self._settings, self._settings_now()],
            "history": asdict(run.history),
            "optimizer": self._own_optimizer_state(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "averaged": average.count if average else None,
            "counters": self._counters(),
            "step_losses": run.step_losses if reason else run.step_losses[:0],  # a stopping rule is asked again
            "generators": [generator.get_state() for generator in self._generators()],
            "random": random_state(run.X.device),
            "callbacks": {name: each.state() for name, each in zip(self._callback_names, run.callbacks, strict=True)},
        }
        content = {
            "model": run.model.state_dict(),
            "other_parameters": self._outside_the_model(),
            "average": average and [average.means.get(p) for p in held],
            "trained": [p.requires_grad for p in held],
            "interval": trainer.exchange and trainer.exchange.interval,
            "reference": trainer.divergence.reference,
            "reason": reason,
            "ranks": run.ranks.gather(tree_map_only(Tensor, Tensor.cpu, own)),  # or each would load on its own GPU
        }
        with run.ranks.together():
            if run.ranks.rank == 0:
                storage.write(self._path, KIND, content)

    def _own_part(self, saved: Content) -> Content:
        """A file from fewer ranks still gives one, so that its settings can show the difference."""
        return saved["ranks"][min(self._run.rank, len(saved["ranks"]) - 1)]

    def _require_same_fit(self, saved: Content) -> None:
        with storage.blaming(self._path):
            own = self._own_part(saved)
            # The objects of a fit that was interrupted in this process have moved on with it, and may be used again.
            differing = differences(self._settings, *own["settings"])
            done = len(own["history"]["loss"])
        if differing:
            raise ValueError(f"{self._path} is the checkpoint of another fit: {differing}. To start afresh, delete it")
        if len(own["optimizer"]["param_groups"]) != len(self._optimizer.param_groups):
            raise ValueError(f"The fit in {self._path} gained a parameter group as it ran. Add it before resuming")
        if done > self._run.epochs:
            raise ValueError(f"{self._path} has {done} epochs behind it, more than the {self._run.epochs} asked for")

    def _restore_weights(self, saved: Content) -> None:
        """And which of them are trained, and their running mean."""
        own = self._own_part(saved)
        held = held_parameters(self._optimizer)
        self._run.model.load_state_dict(saved["model"])
        assign(self._outside_the_model(), saved["other_parameters"])
        assign(self._counters(), own["counters"])
        for p, trained in zip(held, saved["trained"], strict=True):
            p.requires_grad_(trained)  # a callback may have changed it
        if saved["average"] is not None:
            means = {p: mean for p, mean in zip(held, saved["average"], strict=True) if mean is not None}
            average = Average(list(means))
            average.count = own["averaged"]
            assign(list(average.means.values()), list(means.values()))
            self._trainer.engine.average = average

    def _restore_optimizer(self, saved: Content) -> None:
        """And its scheduler. Rank 0's state fills in what the others left out."""
        own = self._own_part(saved)
        first_ranks = saved["ranks"][0]["optimizer"]["state"]
        state = {number: first_ranks.get(number, {}) | entries for number, entries in own["optimizer"]["state"].items()}
        self._optimizer.load_state_dict(own["optimizer"] | {"state": state})
        if self._scheduler:
            self._scheduler.load_state_dict(_with_counters(own["scheduler"], self._scheduler.state_dict()))

    def _restore_progress(self, saved: Content) -> None:
        """The history, the generators and the callbacks' states."""
        run = self._run
        trainer = self._trainer
        own = self._own_part(saved)
        for generator, position in zip(self._generators(), own["generators"], strict=False):
            generator.set_state(position)
        if trainer.exchange:
            trainer.exchange.interval = saved["interval"]
        trainer.divergence.reference = saved["reference"]
        run.step_losses = own["step_losses"]
        vars(run.history).update(own["history"], engine=trainer.engine.name, engine_reason=trainer.engine.reason)
        self._settings = own["settings"][0]  # as the first fit began
        self._random = own["random"]
        self._reason = saved["reason"]
        self.callback_states = [own["callbacks"].get(name) for name in self._callback_names]
