"""A differential fuzzer for the GPU kernels of LLM inference.

Public are the names below and `kernelfuzz.kernels.<op>.<op>`; everything else may change.
Importing this loads no torch, because the pytest plugin is part of every run in an environment.
"""

from kernelfuzz._engine.corpus.folders import saved_cases
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.define import operation, tensor
from kernelfuzz._tools.real.capture import capture

__all__ = ["capture", "operation", "saved_cases", "target", "tensor"]
