"""One case against one target, inside the worker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kernelfuzz._core import judging, outputs
from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Args, Case, elements, tensors
from kernelfuzz._core.errors import Failure, Skip
from kernelfuzz._core.layout import Layouts, rows_before
from kernelfuzz._core.legality import is_legal, outside
from kernelfuzz._core.operation import Operation, as_call, sizes
from kernelfuzz._core.sharing import allocations
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._engine.execute.addresses import Interpreter
from kernelfuzz._engine.execute.devices import synchronize
from kernelfuzz._engine.execute.exceptions import explain
from kernelfuzz._engine.execute.huge_batch import SLOWER, after_filler, if_affordable, own_rows
from kernelfuzz._engine.execute.memory import Placed, check_untouched, place
from kernelfuzz._engine.execute.poison import DirtyAllocations
from kernelfuzz._engine.execute.schedules import Schedule
from kernelfuzz._engine.execute.suspicions import Suspicions
from kernelfuzz._engine.execute.targets import Target
from kernelfuzz._engine.execute.watch import Watch

# A call that shows no sign of life for this long, compiling aside, is taken for a hang. A CPU
# gets a second more for this many elements, which a loop in Python still manages.
HANG_SECONDS = 5.0
CPU_ELEMENTS_PER_SECOND = 2**19

# What a verdict's calls may use at effort 1: a few tenths of a second, or two in the interpreter.
_ELEMENTS = {"cpu": 2**22, "cuda": 2**29}
_CALLS = 400
_INTERPRETED_STEPS = 20_000
_KEPT_OUTPUTS = 2000  # a distribution test's are small, but there may be very many
_DECLINED = "`accepts` declines the input"


@dataclass(frozen=True)
class Bench:
    """What stays the same for a worker's whole life."""

    op: Operation
    target: Target
    device: torch.device
    heartbeat: np.ndarray
    interpreter: Interpreter | None
    tried: set[str] = field(default_factory=set)  # the checks that are made only once


@dataclass
class Trial:
    bench: Bench
    layouts: Layouts
    alpha: float
    effort: float
    patience: float  # scales the time limit
    shared_input: bool = False  # it is of a family that knows nothing of the operation
    spent: float = 0.0
    steps: int = 0
    calls: list[Outputs] | None = None  # the outputs so far, if they are to be kept
    schedule: Schedule | None = None  # for the interpreter's programs, in place of the grid's order
    longest: int = 0  # the accesses of any one program in the grid's order
    empty_byte: int | None = None  # what `torch.empty` returns, in place of poison
    sanitized: bool = False  # compute-sanitizer watches, and poison would blind it
    suspicions: Suspicions = field(init=False, default_factory=Suspicions)  # about the last call
    contract: Any = field(init=False)

    def __post_init__(self) -> None:
        self.contract = self.bench.target.contract

    def call(self, args: Args, layouts: Layouts | None = None) -> Outputs:
        """Lay the arguments out, call the target, and check the memory around them."""
        layouts = self.layouts if layouts is None else layouts
        if filler := rows_before(layouts):
            call = partial(self._call_after, self.bench.op.as_grown(layouts), args)
            answer = if_affordable(call, filler, self.bench.device, self.patience)
        else:
            with self.laid_out(args, layouts) as placed:
                answer = self.call_placed(args, placed)
        if self.calls is not None and len(self.calls) < _KEPT_OUTPUTS:
            self.calls.append(answer)
        return answer

    def judge(self, args: Args, answer: Outputs) -> judging.Passed:
        op = self.bench.op
        try:
            return judging.judge(op, args, answer, self.contract, shared_input=self.shared_input)
        except Failure as failure:
            for race in [race for race in self.suspicions.races if not race.atomic][:1]:
                message = f"{failure.fault.message}. This may be a race: {race.story}"
                failure.fault = replace(failure.fault, message=message)
            raise

    def call_placed(self, args: Args, placed: list[Placed]) -> Outputs:
        with self.guarded(args, placed):
            returned = self.bind(self.bench.target.function, args, placed)()
        for one in placed:
            check_untouched(one)
        return self.fetched(self.named(args, placed, returned), args)

    def _call_after(self, op: Operation, args: Args, filler: int) -> Outputs:
        """There is no room for a copy to compare with, so this batch has no poison around it."""
        accepts = self.bench.target.accepts
        rows = sizes(op, args)[op.filled_axis]
        filler = self.contract.nearest(op.filled_axis, filler + rows) - rows
        batch = after_filler(op, args, filler, self.bench.device)
        if accepts and not self.bind(accepts, batch, [])():
            raise Skip(_DECLINED)
        with self.guarded(batch, [], SLOWER):
            returned = self.bind(self.bench.target.function, batch, [])()
        return self.fetched(own_rows(op, batch, filler, self.named(batch, [], returned)), args)

    def named(self, args: Args, placed: list[Placed], returned: Any) -> Outputs:
        op, given = self.bench.op, _given(args, placed)
        updated = {a.name: given[a.name] for a in op.updated if given.get(a.name) is not None}
        return {**outputs.named(op, args, returned), **updated}

    def fetched(self, answer: Outputs, args: Args) -> Outputs:
        """A copy on the device where the case is judged, as its memory may soon be unmapped."""
        if not tensors(args):
            return answer
        home = next(iter(tensors(args).values())).device

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device != self.bench.device:
                message = f"an output is on {tensor.device}, but should be on {self.bench.device}"
                raise Failure("invalid", "returns a tensor on another device", message)
            return tensor.detach().to(home, copy=True, memory_format=torch.contiguous_format)

        return {**answer, **{name: copy(tensor) for name, tensor in tensors(answer).items()}}

    def why_outside(self, args: Args) -> str | None:
        reason = outside(self.bench.op, self.contract, args, self.layouts)
        if reason or (accepts := self.bench.target.accepts) is None:
            return reason
        with self.laid_out(args, self.layouts) as placed:
            return None if self.bind(accepts, args, placed)() else _DECLINED

    def takes(self, args: Args) -> bool:
        return self.why_outside(args) is None

    def allows(self, args: Args) -> bool:
        """Like `takes`, for arguments that may not be legal at all."""
        return is_legal(self.bench.op, self.contract, Case(args)) and self.takes(args)

    def bind(
        self, function: Callable[..., Any], args: Args, placed: list[Placed]
    ) -> Callable[[], Any]:
        positional, keywords = as_call(self.bench.op.arguments, _given(args, placed))
        return lambda: function(*positional, **keywords)

    @contextmanager
    def laid_out(self, args: Args, layouts: Layouts) -> Iterator[list[Placed]]:
        op, device = self.bench.op, self.bench.device
        writable = {one.name for one in op.tensors if one.access != "read" and one.applies(args)}
        tight = self.sanitized and not self.contract.reads_padding
        with ExitStack() as cleanup:
            needed = allocations(op, args, layouts)
            yield [place(one, writable, cleanup, device, tight) for one in needed]

    @contextmanager
    def guarded(self, args: Args, placed: list[Placed], slower: float = 1) -> Iterator[None]:
        """Whatever goes wrong in here is the target's doing."""
        bench, size = self.bench, elements(args)
        seconds = HANG_SECONDS * slower
        dirty = DirtyAllocations(bool(placed) and placed[0].fill == "high", self.empty_byte)
        if bench.interpreter:
            seconds += size / CPU_ELEMENTS_PER_SECOND
            bench.interpreter.watch = watch = self._watch(args, placed, dirty)
            self.suspicions = watch.suspicions
        self._beat()
        bench.heartbeat["limit"] = seconds * self.patience
        try:
            with nullcontext() if self.sanitized else dirty:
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

    def _watch(self, args: Args, placed: list[Placed], dirty: DirtyAllocations) -> Watch:
        shapes = [t.shape for t in tensors(args).values() if t.ndim] or [torch.Size([1])]
        windowed = [a for a in self.bench.op.tensors if a.readable and placed]
        # A product of axes, such as a paged context, is longer than any one axis shows.
        op, known = self.bench.op, sizes(self.bench.op, args)
        paged = sum(known.get(label, 0) for label in op.pointed_into if "*" in label)
        # A recurrence makes several accesses for each token of a sequence.
        walked = 4 * shapes[0][0] * any(one.is_cumulative for one in op.tensors)
        accesses = 64 + max(map(max, shapes)) // 4 + 4 * (paged + walked)
        return Watch(
            placed=placed,
            windows={a.name: by_name(a.readable, args) for a in windowed if a.readable},
            reads_padding=self.contract.reads_padding,
            on_progress=self._beat,
            launches_left=64 + 8 * shapes[0][0],
            # A program that waits for another uses up whole turns.
            accesses_per_program=int(self.patience * accesses) + 16 * self.longest,
            poisoned=dirty.filled,
            finds_conflicts=self.steps == 0,  # those of a case's first call are enough
            schedule=self.schedule,
            longest=self.longest,
        )

    def _beat(self) -> None:
        self.bench.heartbeat["beats"] += 1


def _given(args: Args, placed: list[Placed]) -> Args:
    return {**args, **{name: view for one in placed for name, view in one.arguments().items()}}
