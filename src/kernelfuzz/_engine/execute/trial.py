"""One case against one target, inside the worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernelfuzz._core.case import PACKED, Args, Layouts, elements, tensors
from kernelfuzz._core.errors import Failure
from kernelfuzz._core.operation import Operation, outside, sizes
from kernelfuzz._engine.execute.addresses import Interpreter, Watch
from kernelfuzz._engine.execute.devices import synchronize
from kernelfuzz._engine.execute.exceptions import explain
from kernelfuzz._engine.execute.fences import NoRoom
from kernelfuzz._engine.execute.huge_batch import SLOWER, after_filler, if_affordable, own_rows
from kernelfuzz._engine.execute.memory import DirtyAllocations, Placed, check_untouched, place
from kernelfuzz._engine.execute.targets import Target

# A call that shows no sign of life for this long, compiling aside, is taken for a hang. A CPU
# gets a second more for this many elements, which a loop in Python still manages.
HANG_SECONDS = 5.0
CPU_ELEMENTS_PER_SECOND = 2**19

# What a study may use at effort 1: a few tenths of a second, or two in the interpreter.
_ELEMENTS = {"cpu": 2**22, "cuda": 2**29}
_CALLS = 400
_INTERPRETED_STEPS = 20_000
_KEPT_OUTPUTS = 2000  # a study's are small, but there may be very many
_DECLINED = "`accepts` declines the input"


@dataclass(frozen=True)
class Bench:
    """What stays the same for a worker's whole life."""

    op: Operation
    target: Target
    device: torch.device
    heartbeat: np.ndarray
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
        layouts = self.layouts if layouts is None else layouts
        if filler := self.filler(layouts):
            call = partial(self._call_after, args)
            output = if_affordable(call, filler, self.bench.device, self.patience)
        else:
            with self.laid_out(args, layouts) as placed:
                output = self.call_placed(args, placed)
        if self.outputs is not None and len(self.outputs) < _KEPT_OUTPUTS:
            self.outputs.append(output)
        return output

    def filler(self, layouts: Layouts) -> int:
        return layouts.get(self.bench.op.arguments[0].name, PACKED).preceded

    def call_placed(self, args: Args, placed: list[Placed]) -> Any:
        with self.guarded(args, placed):
            output = self.bind(self.bench.target.function, args, placed)()
        for argument in placed:
            check_untouched(argument)
        # The output may be a view of memory that is about to be unmapped.
        return self.fetched(output, args) if placed else output

    def _call_after(self, args: Args, filler: int) -> Any:
        """There is no room for a copy to compare with, so this batch has no poison around it."""
        op, accepts = self.bench.op, self.bench.target.accepts
        rows = sizes(op, args)[op.rows]
        filler = self.contract.nearest(op.rows, filler + rows) - rows
        batch = after_filler(op, args, filler, self.bench.device)
        if accepts and not self.bind(accepts, batch, [])():
            raise NoRoom(_DECLINED)
        with self.guarded(batch, [], SLOWER):
            output = self.bind(self.bench.target.function, batch, [])()
        return self.fetched(own_rows(op, args, filler, output), args)

    def fetched(self, output: Any, args: Args) -> Any:
        """A copy of the output, on the device where the case is judged."""
        home = next(iter(tensors(args).values())).device

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device != self.bench.device:
                message = f"an output is on {tensor.device}, but should be on {self.bench.device}"
                raise Failure("invalid", "returns a tensor on another device", message)
            return tensor.detach().to(home, copy=True, memory_format=torch.contiguous_format)

        return tree_map_only(torch.Tensor, copy, output)

    def why_outside(self, args: Args) -> str | None:
        reason = outside(self.bench.op, self.contract, args, self.layouts)
        if reason or (accepts := self.bench.target.accepts) is None:
            return reason
        with self.laid_out(args, self.layouts) as placed:
            return None if self.bind(accepts, args, placed)() else _DECLINED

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
                placed.append(
                    place(name, tensor, layout, name in writable, cleanup, self.bench.device)
                )
            yield placed

    @contextmanager
    def guarded(self, args: Args, placed: list[Placed], slower: float = 1) -> Iterator[None]:
        """Whatever goes wrong in here is the target's doing."""
        bench, size = self.bench, elements(args)
        seconds = HANG_SECONDS * slower
        if bench.interpreter:
            seconds += size / CPU_ELEMENTS_PER_SECOND
            bench.interpreter.watch = self._watch(args, placed)
        self._beat()
        bench.heartbeat["limit"] = seconds * self.patience
        try:
            with DirtyAllocations(high=bool(placed) and placed[0].fill == "high"):
                yield
            synchronize(bench.device)
        except (Exception, SystemExit) as error:
            raise explain(error, bench.device) from None
        finally:
            bench.heartbeat["limit"] = 0
            steps = 0
            if bench.interpreter:
                steps, bench.interpreter.watch = bench.interpreter.watch.steps, Watch()
            self.steps += steps
            self.spent += size / _ELEMENTS[bench.device.type]
            self.spent += 1 / _CALLS + steps / _INTERPRETED_STEPS

    def _watch(self, args: Args, placed: list[Placed]) -> Watch:
        shapes = [tensor.shape for tensor in tensors(args).values()] or [torch.Size([1])]
        return Watch(
            placed=placed,
            windows=self.bench.op.readable(args) if placed else {},
            reads_padding=self.contract.reads_padding,
            on_progress=self._beat,
            launches_left=64 + 8 * shapes[0][0],
            accesses_per_program=int(self.patience * (64 + max(map(max, shapes)) // 4)),
        )

    def _beat(self) -> None:
        self.bench.heartbeat["beats"] += 1
