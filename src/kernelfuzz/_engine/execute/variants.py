"""Counts the variants of Triton kernels that this process has compiled or taken from disk."""

from typing import Any


class Variants:
    """Unlike the time spent compiling, the count is the same whatever Triton's cache holds."""

    def __init__(self) -> None:
        from triton import knobs

        self.count = 0
        self._other = knobs.compilation.listener
        knobs.compilation.listener = self._hear

    def _hear(self, **news: Any) -> None:
        self.count += 1
        if self._other:
            self._other(**news)
