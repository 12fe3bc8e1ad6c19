"""Traces the first call of each case: the lines that it reaches, and the sizes that it compares."""

import functools
import sys
from collections import ChainMap, Counter
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from kernelfuzz._core.trace import Trace
from kernelfuzz._engine.execute.frames import innermost_own
from kernelfuzz._engine.execute.interpreter_syntax import REACHED
from kernelfuzz._engine.execute.trace.evaluation import UNKNOWN, constants_in, note_comparisons
from kernelfuzz._engine.execute.trace.launches import read_launch
from kernelfuzz._engine.execute.trace.source import Function, Statement, function_of
from kernelfuzz.kernels._interpreter_hooks import around

_PACKAGE, _TRITON = (f"{folder}/" for folder in (Path(__file__).parents[3], *triton.__path__))
# Beyond these counts in one call, tracing would slow a loop in Python down to a hang.
_MOST_EVENTS, _MOST_LAUNCHES = 20_000, 16
_VISITS = 8  # of one line, as by a loop over a table of limits

Callback = Callable[[FrameType, str, Any], Any]


class Tracer:
    """Make one per process. It takes `trace`, once that is set, from the next call of `traced`."""

    def __init__(self) -> None:
        self.trace: Trace | None = None
        self._active: Trace | None = None
        self._running: set[Function] = set()
        self._visits: Counter[Statement] = Counter()
        self._events = self._launches = 0
        self._importing = False
        around(JITFunction, "run", functools.partial(self._launch, False))
        around(InterpretedFunction, "run", functools.partial(self._launch, True))

    def traced(self, target: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.trace is None:
                return target(*args, **kwargs)
            self._active, self._running, self._visits = self.trace, set(), Counter()
            self._events, self._launches, self._importing = 0, 0, False
            REACHED.clear()
            other = sys.gettrace()
            sys.settrace(self._on_call)
            try:
                returned = target(*args, **kwargs)
            finally:
                sys.settrace(other)
                self._active.reached |= REACHED
                self._active = None
            self.trace = None  # a call that raises may be followed by one with another layout
            return returned

        return call

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callback | None:
        if self._importing or self._active is None:
            return None
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._importing = True
            return self._on_import
        self._events += 1
        # torch.compile would take this function for a part of the target.
        if code.co_name == "compile_wrapper" or self._events > _MOST_EVENTS:
            self._give_up()
            return None
        if not _is_the_targets(code.co_filename) or not (function := function_of(code)):
            return None
        if function not in self._running:
            self._running.add(function)
            self._active.constants |= _constants(function, None, frame)
            if "-packages/" not in function.path:  # nobody here wrote a library's wrappers
                self._active.statements |= function.lines
        return self._following(function, self._active)

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Callback:
        self._importing = event != "return"
        return self._on_import

    def _following(self, function: Function, trace: Trace) -> Callback:
        last = None

        def on_line(frame: FrameType, event: str, argument: Any) -> Callback | None:
            nonlocal last
            self._events += 1
            if self._events > _MOST_EVENTS:
                self._give_up()
                return None
            statement = function.by_line.get(frame.f_lineno)
            if event == "line" and statement and statement is not last:
                last = statement
                self._note(trace, function, statement, frame)
            return on_line

        return on_line

    def _note(self, trace: Trace, function: Function, one: Statement, frame: FrameType) -> None:
        visit = self._visits[one] = self._visits[one] + 1
        if visit == 1:
            trace.reached.add((function.path, one.node.lineno))
            trace.constants |= _constants(function, one, frame)
        if visit <= _VISITS and one.pairs:
            names = ChainMap(frame.f_locals, frame.f_globals)
            note_comparisons(trace, f"{function.path}:{one.node.lineno}/{visit}", one, names)

    def _give_up(self) -> None:
        """From here on, any line of the functions that were met may run unseen."""
        sys.settrace(None)
        if self._active:
            self._active.reached.update(*(function.lines for function in self._running))

    def _launch(
        self, interpreted: bool, original: Any, kernel: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (trace := self._active) is None:
            return original(kernel, *args, **kwargs)
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            self._launches += 1
            given = (args, kwargs) if self._launches <= _MOST_LAUNCHES else ((), {})
            read = read_launch(kernel.fn, *given)
            trace.comparisons = read.comparisons | trace.comparisons
            trace.constants |= read.constants
            trace.statements |= read.statements
            trace.reached |= set() if interpreted else read.reached
            return original(kernel, *args, **kwargs)
        finally:
            sys.settrace(tracer)


@functools.cache
def _is_the_targets(path: str) -> bool:
    others = path.startswith((_PACKAGE, _TRITON)) and not path.startswith(f"{_PACKAGE}kernels/")
    return not others and bool(innermost_own([(path, 0)]))


_known: dict[object, frozenset[int]] = {}


def _constants(function: Function, statement: Statement | None, frame: FrameType) -> frozenset[int]:
    """Those of a statement, or else of the function's defaults."""
    if (key := statement or function) not in _known:
        names = ChainMap(dict.fromkeys(frame.f_code.co_varnames, UNKNOWN), frame.f_globals)
        nodes = statement.expressions if statement else (function.tree.args,)
        _known[key] = frozenset(size for node in nodes for size in constants_in(node, names))
    return _known[key]
