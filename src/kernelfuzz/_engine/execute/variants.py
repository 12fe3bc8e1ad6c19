"""Notes the compiled variants of Triton kernels that a case launches."""

from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.jit import JITFunction

from kernelfuzz.kernels._interpreter_hooks import around


class Variants:
    """Make one per process.

    Compiling takes about as long as the code is large. Unlike that time, the size is the same on
    every run, whatever Triton's cache holds.
    """

    def __init__(self) -> None:
        self._launched: dict[str, int] = {}
        around(JITFunction, "run", self._run)

    def take(self) -> dict[str, int]:
        """Those since the last time, by their hashes, with the bytes of their code."""
        launched, self._launched = self._launched, {}
        return launched

    def _run(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(variant := original(*args, **kwargs), CompiledKernel):
            self._launched[variant.hash] = len(variant.kernel)
        return variant
