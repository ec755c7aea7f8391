"""Pick the quickest engine that takes the same steps as autograd would."""

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer

from torchgd.backends.memory import is_plain, overlapping
from torchgd.backends.selection import compiled_back_end
from torchgd.nn import LinearModel
from torchgd.optim.base import RuleOptimizer, has_step_hooks
from torchgd.training.engine import AutogradEngine, EagerEngine, Engine
from torchgd.training.fused import FusedEngine, problem_of
from torchgd.training.task import Task

ENGINES = ("auto", "fused", "eager", "autograd")
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _overridden(instance: object, base: type, names: tuple[str, ...]) -> str | None:
    for name in names:
        own = vars(instance).get(name)
        # A scheduler wraps the optimizer's step, only to note that it was called.
        patched = own is not None and not (
            hasattr(own, "_wrapped_by_lr_sched") and getattr(own, "__wrapped__", None) is getattr(base, name)
        )
        if patched or getattr(type(instance), name) is not getattr(base, name):
            return f"{type(instance).__name__} overrides {name}"
    return None


def _against_closed_form(model: nn.Module) -> str | None:
    """Why the closed-form gradient might not be autograd's, if there is a reason."""
    if not isinstance(model, LinearModel):
        return f"{type(model).__name__} is not one of torchgd's linear models"
    if [name for name, _ in model.named_parameters()] != ["weight", "bias"]:
        return "the model has parameters other than its weight and bias"
    if any(getattr(model, hooks) or getattr(torch_module, f"_global{hooks}") for hooks in _MODULE_HOOKS):
        return "the model has hooks"
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()):
        return "a parameter has hooks"
    weight, bias = model.weight, model.bias
    if weight.shape != (model.out_features, model.in_features) or bias.shape != (model.out_features,):
        return "the weight or the bias has been given another shape"
    if weight.dtype not in (torch.float32, torch.float64) or (bias.dtype, bias.device) != (weight.dtype, weight.device):
        return "the parameters are not both float32 or both float64, on one device"
    if torch.amp.is_autocast_available(weight.device.type) and torch.is_autocast_enabled(weight.device.type):
        return "autocast is on"
    return _overridden(model, LinearModel, ("forward", "features", "loss", "__call__"))


def _against_fusing(task: Task) -> str | None:
    """Why compiled code cannot stand in for the optimizer's own step, if there is a reason."""
    optimizer: Optimizer = task.optimizer
    if not isinstance(optimizer, RuleOptimizer):
        return f"{type(optimizer).__module__}.{type(optimizer).__name__} is not one of torchgd's optimizers"
    if has_step_hooks(optimizer):
        return "the optimizer has hooks"
    if optimizer.defaults["differentiable"]:
        return "the optimizer is differentiable"
    listed = [p for group in optimizer.param_groups for p in group["params"]]
    if len(set(listed)) < len(listed):
        return "the optimizer lists a parameter twice"
    own = list(task.model.parameters())
    if not all(map(is_plain, own)) or overlapping(dict(enumerate([p] for p in own))):
        return "the parameters are not plain tensors with memory of their own"
    if not all(is_plain(tensor) or tensor.is_sparse_csr for tensor in (task.rows.X, task.rows.y)):
        return "the data is a tensor subclass"
    return _overridden(optimizer, RuleOptimizer, ("step", "zero_grad"))


def fused_refusal(task: Task) -> str | None:
    """Why the fused engine cannot run the task, if there is a reason."""
    return _against_closed_form(task.model) or _against_fusing(task)


def _compiled_or_eager(task: Task, fused: bool | None) -> Engine:
    """Compiled loops where the device has them and the shape suits them, and otherwise matrix products."""
    back_end, problem = compiled_back_end("epoch", task.rows.X.device, fused), problem_of(task)
    if back_end and back_end.suits(problem, task.batch_size):
        return FusedEngine(task, back_end.Epoch(problem, task.batch_size, task.passes, task.workspaces))
    return EagerEngine(task)


def kept_faithful(engine: Engine) -> Engine:
    """The engine, or autograd in its place if a callback has since added a hook or the like."""
    task = engine.task
    if type(engine) is AutogradEngine or not (
        _against_closed_form(task.model) if isinstance(engine, EagerEngine) else fused_refusal(task)
    ):
        return engine
    return AutogradEngine(task).following(engine)


def choose_engine(task: Task, name: str) -> Engine:
    """The engine of that name, or for "auto" the quickest that is faithful."""
    if name not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {name!r}.")
    if name == "autograd":
        return AutogradEngine(task)
    reason = _against_closed_form(task.model) if name == "eager" else fused_refusal(task)
    if name == "auto":
        wishes = {group.get("fused") for group in task.optimizer.param_groups}
        fused = False if False in wishes else True if True in wishes else None
        return AutogradEngine(task) if reason else _compiled_or_eager(task, fused)
    if reason:
        raise ValueError(f"The {name} engine cannot run this fit: {reason}. Use engine='auto'.")
    return EagerEngine(task) if name == "eager" else _compiled_or_eager(task, fused=True)
