"""Pick the quickest engine that takes the same steps as autograd would."""

from torch.optim import Optimizer

from torchgd.backends.memory import is_plain, overlapping
from torchgd.backends.selection import compiled_back_end
from torchgd.optim.base import RuleOptimizer, has_step_hooks
from torchgd.training.closed_form import against_model
from torchgd.training.criterion import overridden
from torchgd.training.engine import AutogradEngine, EagerEngine, Engine
from torchgd.training.fused import FusedEngine, problem_of
from torchgd.training.task import Task

ENGINES = ("auto", "fused", "eager", "autograd")


def _against_closed_form(task: Task) -> str | None:
    """Why the closed-form gradient might not be autograd's, if there is a reason."""
    unsuited = "the rows are not a matrix with one class, or one target for each output, in each row"
    return against_model(task.criterion) or (None if task.closed_form else unsuited)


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
    return overridden(optimizer, RuleOptimizer, ("step", "zero_grad"))


def fused_refusal(task: Task) -> str | None:
    """Why the fused engine cannot run the task, if there is a reason."""
    return _against_closed_form(task) or _against_fusing(task)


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
        _against_closed_form(task) if isinstance(engine, EagerEngine) else fused_refusal(task)
    ):
        return engine
    return AutogradEngine(task).following(engine)


def choose_engine(task: Task, name: str) -> Engine:
    """The engine of that name, or for "auto" the quickest that is faithful."""
    if name not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {name!r}.")
    if name == "autograd":
        return AutogradEngine(task)
    reason = _against_closed_form(task) if name == "eager" else fused_refusal(task)
    if name == "auto":
        wishes = {group.get("fused") for group in task.optimizer.param_groups}
        fused = False if False in wishes else True if True in wishes else None
        return AutogradEngine(task) if reason else _compiled_or_eager(task, fused)
    if reason:
        raise ValueError(f"The {name} engine cannot run this fit: {reason}. Use engine='auto'.")
    return EagerEngine(task) if name == "eager" else _compiled_or_eager(task, fused=True)
