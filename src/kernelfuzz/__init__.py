"""A differential fuzzer for the GPU kernels of LLM inference.

Public are the names below and `kernelfuzz.kernels.<op>.<op>`; everything else may change. Each is
imported when it is first used, because the pytest plugin is part of every run in an environment
and must not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelfuzz._core import roles as roles
    from kernelfuzz._core.contract import Contract as Contract
    from kernelfuzz._core.errors import Failure as Failure
    from kernelfuzz._core.verdict import Range as Range
    from kernelfuzz._core.verdict import Verdict as Verdict
    from kernelfuzz._engine.corpus.folders import saved_cases as saved_cases
    from kernelfuzz._ops.arguments import scalar as scalar
    from kernelfuzz._ops.arguments import tensor as tensor
    from kernelfuzz._ops.declare import target as target
    from kernelfuzz._ops.define import operation as operation
    from kernelfuzz._tools.capture import capture as capture

_MODULES = {
    "Contract": "_core.contract",
    "Failure": "_core.errors",
    "Range": "_core.verdict",
    "Verdict": "_core.verdict",
    "capture": "_tools.capture",
    "operation": "_ops.define",
    "roles": "_core.roles",
    "saved_cases": "_engine.corpus.folders",
    "scalar": "_ops.arguments",
    "target": "_ops.declare",
    "tensor": "_ops.arguments",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'kernelfuzz' has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    return module if name == "roles" else getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
