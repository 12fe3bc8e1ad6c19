"""The table of trials: real kernels that kernelfuzz does not bundle, and how to fuzz each.

python benchmarks/real_kernels/trials.py        # prints one command for each
"""

import importlib
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
FILES = {"liger": "liger", "vllm": "vllm_kernels", "sglang": "sglang_kernels"}


@dataclass(frozen=True)
class Trial:
    library: str
    name: str

    def __str__(self) -> str:
        return f"{self.library}.{self.name}"

    def functions(self) -> list[Callable]:
        """The reference, the kernel and the example."""
        module = importlib.import_module(FILES[self.library])
        return [getattr(module, self.name + end) for end in ("_reference", "", "_example")]

    def examples(self) -> list[tuple]:
        """The arguments of each example call."""
        made = self.functions()[2]()
        return made if isinstance(made, list) else [made]

    def operation(self):
        from kernelfuzz._tools.like import open_any

        reference, _, _, _, example = self.arguments()
        return open_any(reference, example, ())

    def target(self, bare: bool = False) -> str:
        """A bare one is the same function, without the contract that states its limits."""
        from kernelfuzz._engine.execute.targets import name_of

        kernel = self.functions()[1]
        return name_of(lambda *args: kernel(*args)) if bare else self.arguments()[2]

    def arguments(self) -> list[str]:
        """What follows `kernelfuzz run`."""
        kernel = f"{HERE / FILES[self.library]}.py:{self.name}"
        return [f"{kernel}_reference", "--target", kernel, "--like", f"{kernel}_example"]


TRIALS = [
    Trial(library, name.removesuffix("_example"))
    for library, file in FILES.items()
    for name in vars(importlib.import_module(file))
    if name.endswith("_example")
]

if __name__ == "__main__":
    for trial in TRIALS:
        print(shlex.join(["kernelfuzz", "run", *trial.arguments()]))
