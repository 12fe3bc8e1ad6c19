"""The worker's side: puts marks and a mutant into the code that Triton's interpreter runs.

The interpreter rebuilds each function from a syntax tree, and is handed ours. No file changes, and
the compiler never sees a mutant, so an endless one cannot get to a GPU.
"""

import ast
import copy
import functools
import pickle
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kernelfuzz._core.case import Args, Sanitizer
from kernelfuzz._core.errors import Failure, one_line
from kernelfuzz._core.layout import Layouts
from kernelfuzz._core.trace import Configs
from kernelfuzz._engine.execute.messages import Source
from kernelfuzz._engine.execute.trace.source import definition
from kernelfuzz._tools.mutation.edits import NARROWER
from kernelfuzz._tools.mutation.kernels import Kernel
from kernelfuzz._tools.mutation.marks import Marks, Trace, add_marks
from kernelfuzz._tools.mutation.mutants import Mutant


@dataclass(frozen=True)
class _Planted:
    """A source that readies the worker's kernels as it is expanded there."""

    source: Source

    @property
    def layouts(self) -> Layouts:
        return self.source.layouts

    @property
    def size(self) -> int:
        return self.source.size

    @property
    def shared(self) -> bool:
        return self.source.shared

    @property
    def configs(self) -> Configs | int:
        return self.source.configs

    @property
    def sanitizer(self) -> Sanitizer:
        return self.source.sanitizer

    def expand(self, device: torch.device) -> Args:
        _planter().begin(self)
        return self.source.expand(device)


@dataclass(frozen=True)
class Traced(_Planted):
    """A case for the kernels as they are."""

    file: Path  # where its trace is left


@dataclass(frozen=True)
class Mutated(_Planted):
    """A case for a mutant."""

    mutant: Mutant
    unmutated: Trace


class _Planter:
    def __init__(self) -> None:
        import triton
        from triton.runtime import interpreter

        from kernelfuzz.kernels._interpreter_hooks import around

        self._library = Path(triton.__file__).resolve().parent
        self._built = interpreter.InterpretedFunction.rewritten_fn
        self._built.clear()  # importing the target may have run a kernel
        self._marks = Marks()
        self._mutant: Mutant | None = None
        around(interpreter.FunctionRewriter, "_transform_ast", self._rewrite)
        around(interpreter.GridExecutor, "__call__", self._launch)

    def begin(self, job: _Planted) -> None:
        self._job, self._started = job, time.process_time()
        old, new = self._mutant, job.mutant if isinstance(job, Mutated) else None
        if (old and old.id) != (new and new.id):
            stale = {mutant.kernel.tree.name for mutant in (old, new) if mutant}
            for function in [f for f in self._built if f.__name__ in stale]:
                del self._built[function]
        self._mutant, self._marks.trace = new, Trace()
        self._marks.unmutated = job.unmutated if isinstance(job, Mutated) else None

    def _rewrite(self, original: Any, rewriter: Any, source: str) -> Any:
        kernel = self._kernel_of(rewriter.fn.__code__)
        if kernel is None:
            return original(rewriter, source)
        if self._mutant and self._mutant.kernel.entry == kernel.entry:
            tree = self._mutant.tree()
        else:
            tree = copy.deepcopy(kernel.tree)
        tree.decorator_list = []
        add_marks(Kernel(kernel.path, ast.fix_missing_locations(tree)), self._marks)
        rewriter.fn.__globals__["_kernelfuzz"] = self._marks
        rewriter.fn.__globals__.setdefault("_narrowed", _narrowed)
        body: list[ast.stmt] = [tree]
        module = ast.Module(body, [])
        return ast.fix_missing_locations(rewriter.ast_transformer.visit(module))

    def _kernel_of(self, code: Any) -> Kernel | None:
        path = Path(code.co_filename).resolve()
        if path.is_relative_to(self._library) or not path.is_file():
            return None
        return Kernel(path, tree) if (tree := definition(code)) else None

    def _launch(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ and not isinstance(cause, Failure):
                cause = cause.__cause__
            if isinstance(cause, Failure) or self._mutant is None:
                raise
            # As a set-up error, this would cost the process.
            raise Failure("error", "does not run", one_line(cause)) from None
        if isinstance(self._job, Traced):
            self._marks.trace.seconds = time.process_time() - self._started
            self._job.file.write_bytes(pickle.dumps(self._marks.trace))


_planter = functools.cache(_Planter)


def _narrowed(value: Any) -> Any:
    """The same type, with only as many bits as the next narrower one keeps."""
    import triton.language as tl

    for wide, narrow in NARROWER.items():
        if value.dtype == getattr(tl, wide):
            return value.to(getattr(tl, narrow)).to(value.dtype)
    return value
