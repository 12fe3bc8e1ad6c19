"""One case against one target, inside the worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernelfuzz._case import MOST_FAR_ROWS, PACKED, Args, Layouts, elements, tensors
from kernelfuzz._errors import Failure
from kernelfuzz._execute.addresses import Interpreter, Watch
from kernelfuzz._execute.devices import synchronize
from kernelfuzz._execute.exceptions import explain
from kernelfuzz._execute.memory import DirtyAllocations, Placed, check_untouched, place
from kernelfuzz._operation import Operation, outside
from kernelfuzz._targets import Target

# A call that shows no sign of life for this long, compiling aside, is taken for a hang. A CPU
# gets a second more for this many elements, which a loop in Python still manages.
HANG_SECONDS = 5.0
CPU_ELEMENTS_PER_SECOND = 2**19

# What a study may use at effort 1: a few tenths of a second, or two in the interpreter.
_ELEMENTS = {"cpu": 2**22, "cuda": 2**28}
_CALLS = 400
_INTERPRETED_STEPS = 20_000
_KEPT_OUTPUTS = 2000  # a study's are small, but there may be very many


@dataclass(frozen=True)
class Bench:
    """What stays the same for a worker's whole life."""

    op: Operation
    target: Target
    device: torch.device
    pulse: np.ndarray
    interpreter: Interpreter | None


@dataclass
class Trial:
    bench: Bench
    layouts: Layouts
    alpha: float
    effort: float
    patience: float  # scales the time limit
    spent: float = 0.0
    steps: int = 0
    outputs: list[Any] | None = None  # of the calls so far, if they are to be kept
    contract: Any = field(init=False)

    def __post_init__(self) -> None:
        self.contract = self.bench.target.contract

    def call(self, args: Args, layouts: Layouts | None = None) -> Any:
        """Lay the arguments out, call the target, and check the memory around them."""
        with self.laid_out(args, self.layouts if layouts is None else layouts) as placed:
            with self.guarded(args, placed):
                output = self.bind(self.bench.target.function, args, placed)()
            for argument in placed:
                check_untouched(argument)
            # The output may be a view of memory that is about to be unmapped.
            output = self.fetched(output, placed) if placed else output
        if self.outputs is not None and len(self.outputs) < _KEPT_OUTPUTS:
            self.outputs.append(output)
        return output

    def fetched(self, output: Any, placed: list[Placed]) -> Any:
        """A copy of the output, on the device where the case is judged."""

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device != self.bench.device:
                message = f"an output is on {tensor.device}, but should be on {self.bench.device}"
                raise Failure("invalid", "returns a tensor on another device", message)
            home = placed[0].before.device
            return tensor.detach().to(home, copy=True, memory_format=torch.contiguous_format)

        return tree_map_only(torch.Tensor, copy, output)

    def why_outside(self, args: Args) -> str | None:
        reason = outside(self.bench.op, self.contract, args, self.layouts)
        if reason or (accepts := self.bench.target.accepts) is None:
            return reason
        with self.laid_out(args, self.layouts) as placed:
            return None if self.bind(accepts, args, placed)() else "`accepts` declines the input"

    def takes(self, args: Args) -> bool:
        return self.why_outside(args) is None

    def bind(
        self, function: Callable[..., Any], args: Args, placed: list[Placed]
    ) -> Callable[[], Any]:
        # Fresh aliases, as a target may resize or transpose what it is given.
        given = {**args, **{argument.name: argument.view.detach() for argument in placed}}
        arguments = self.bench.op.arguments
        positional = [given[a.name] for a in arguments if not a.keyword]
        keywords = {a.name: given[a.name] for a in arguments if a.keyword and a.name in given}
        return lambda: function(*positional, **keywords)

    @contextmanager
    def laid_out(self, args: Args, layouts: Layouts) -> Iterator[list[Placed]]:
        writable = {a.name for a in self.bench.op.arguments if a.overwritten}
        with ExitStack() as cleanup:
            placed = []
            for name, tensor in tensors(args).items():
                layout = layouts.get(name, PACKED)
                if layout.reach and len(tensor) > MOST_FAR_ROWS:
                    layout = replace(layout, reach=0)
                placed.append(
                    place(name, tensor, layout, name in writable, cleanup, self.bench.device)
                )
            yield placed

    @contextmanager
    def guarded(self, args: Args, placed: list[Placed]) -> Iterator[None]:
        """Whatever goes wrong in here is the target's doing."""
        bench, size = self.bench, elements(args)
        seconds = HANG_SECONDS
        if bench.interpreter:
            seconds += size / CPU_ELEMENTS_PER_SECOND
            bench.interpreter.watch = self._watch(args, placed)
        self._beat()
        bench.pulse["limit"] = seconds * self.patience
        try:
            with DirtyAllocations():
                yield
            synchronize(bench.device)
        except (Exception, SystemExit) as error:
            raise explain(error, bench.device) from None
        finally:
            bench.pulse["limit"] = 0
            steps = 0
            if bench.interpreter:
                steps, bench.interpreter.watch = bench.interpreter.watch.steps, Watch()
            self.steps += steps
            self.spent += size / _ELEMENTS[bench.device.type]
            self.spent += 1 / _CALLS + steps / _INTERPRETED_STEPS

    def _watch(self, args: Args, placed: list[Placed]) -> Watch:
        shapes = [argument.view.shape for argument in placed] or [torch.Size([1])]
        return Watch(
            placed=placed,
            windows=self.bench.op.readable(args),
            reads_padding=self.contract.reads_padding,
            on_progress=self._beat,
            launches_left=64 + 8 * shapes[0][0],
            accesses_per_program=int(self.patience * (64 + max(map(max, shapes)) // 4)),
        )

    def _beat(self) -> None:
        self.bench.pulse["beats"] += 1
