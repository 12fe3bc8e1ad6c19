"""A differential fuzzer for the GPU kernels of LLM inference.

Public are the names below and `kernelfuzz.kernels.<op>.<op>`; everything else may change.
Importing this loads no torch, because the pytest plugin is part of every run in an environment.
"""

from kernelfuzz._corpus.folders import saved_cases
from kernelfuzz._declare import target
from kernelfuzz._define import operation, tensor
from kernelfuzz._real.capture import capture

__all__ = ["capture", "operation", "saved_cases", "target", "tensor"]
