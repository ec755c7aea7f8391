"""Open what release 0.1.0 pickled, such as a scikit-learn pipeline that joblib saved.

A pickle names the module of each class in it. Some classes have moved since, so their old modules lead to them.
"""

import sys
from importlib import import_module
from types import ModuleType


class DiscardedState:
    """Takes the place of the optimizer of a `partial_fit`. As after `load`, the next call makes a new one."""


# Each old module, with the classes that it held and where they are found now.
MOVED: dict[str, dict[str, str | None]] = {
    "torchgd.estimators.kernel_svm": {"KernelSVMClassifier": "torchgd.estimators"},
    "torchgd.estimators.linear_svm": {"LinearSVMClassifier": "torchgd.estimators"},
    "torchgd.estimators.linear_svm_cv": {"LinearSVMClassifierCV": "torchgd.estimators"},
    "torchgd.training.history": {"History": "torchgd"},
    "torchgd.solvers.gradient": {"GradientDescent": None},
    "torchgd.solvers.scaling": {"ColumnFacts": None, "Scaling": None},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> type:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home = MOVED[self.__name__][name]
        return getattr(import_module(home), name) if home else DiscardedState


def register_old_modules() -> None:
    sys.modules.update({name: _OldModule(name) for name in MOVED})
