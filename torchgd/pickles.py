"""Open what release 0.1.0 pickled, such as a scikit-learn pipeline that joblib saved.

A pickle names the module of each class in it. Some classes have moved since, so their old modules lead to them.
"""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


class DiscardedState:
    """Takes the place of the optimizer of a `partial_fit`. As after `load`, the next call makes a new one."""


# Each old module, with the classes that it held and where they are found now.
MOVED: dict[str, dict[str, str | None]] = {
    "torchgd.estimators.kernel_svm": {"KernelSVMClassifier": "torchgd.estimators"},
    "torchgd.estimators.linear_svm": {"LinearSVMClassifier": "torchgd.estimators"},
    "torchgd.estimators.linear_svm_cv": {"LinearSVMClassifierCV": "torchgd.estimators"},
    "torchgd.training.history": {"History": "torchgd", "Callback": "torchgd", "Run": "torchgd"},
    "torchgd.solvers.gradient": {"GradientDescent": None},
    "torchgd.solvers.scaling": {"ColumnFacts": None, "Scaling": None},
}


def _moved_class(module: str, name: str) -> type:
    if name not in MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home = MOVED[module][name]
    return getattr(import_module(home), name) if home else DiscardedState


def register_old_modules() -> None:
    """They are plain modules, because cloudpickle may take one along with a function, and refuses a subclass."""
    for name in MOVED:
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None))
        vars(module)["__getattr__"] = partial(_moved_class, name)
