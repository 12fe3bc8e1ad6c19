"""Runs each operator as torch would, and works out the ball of its result beside it."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from kernelfuzz._core.bounds import bits, choices, moves, ranks  # noqa: F401 (for their rules)
from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.attention import attention
from kernelfuzz._core.bounds.ball import Ball, largest
from kernelfuzz._core.bounds.blocks import Part, in_blocks
from kernelfuzz._core.bounds.bound import Bound, bound_of
from kernelfuzz._core.bounds.calls import COMPLEX, INTEGERS, Call, current_line, schema_of, tensors
from kernelfuzz._core.bounds.casts import within_fp8
from kernelfuzz._core.bounds.complex_numbers import COMPLEX_RULES
from kernelfuzz._core.bounds.correlated import correlate, may_correlate
from kernelfuzz._core.bounds.factories import FACTORIES, made
from kernelfuzz._core.bounds.operands import Operands
from kernelfuzz._core.bounds.rounding import Step
from kernelfuzz._core.bounds.rules import RULES, Rule
from kernelfuzz._core.bounds.shadows import Shadows, exact
from kernelfuzz._core.bounds.writes import Writes
from kernelfuzz._core.errors import SetupError

_COPIES = ("_to_copy", "clone", "copy", "lift_fresh_copy")


def _numbers_are_exact(step: Step, call: Call) -> bool:
    return all(step.ball(each).radius is None for each in call.args if isinstance(each, float))


class Tracer:
    mode: AbstractContextManager[Any]  # under which the parts of an operator are traced in turn
    function_mode: AbstractContextManager[Any]

    def __init__(self, allowances: Allowances) -> None:
        self.allowances = allowances
        self.shadows = Shadows()
        self.operands = Operands(self.shadows, allowances)
        self.writes = Writes()
        self.failure: Exception | None = None  # ours, as opposed to the reference's
        self.doubt: str | None = None
        self._decomposing: list[Any] = []

    def bound(self, tensor: Tensor, written: Tensor | None = None) -> Bound:
        if ball := self.shadows.unrounded(tensor):  # bound_of rounds the ends to FP8 anyway
            ball = within_fp8(tensor.dtype, ball, ball)
        elif tensor in self.shadows:
            ball = self.shadows.read(tensor, borrow=True)
        if self.doubt is not None:
            value = exact(tensor).value
            ball = Ball(value, value * math.nan)
        return bound_of(tensor.detach() if tensor.requires_grad else tensor, ball, written)

    def is_certain(self, tensor: Tensor) -> bool:
        if self.shadows.is_exact(tensor):
            return True
        return largest(self.shadows.read(tensor, borrow=True).settled().spread.abs()) == 0

    def escapes(self, values: Any) -> None:
        """Python sees one of the values that are right, and may act on it in any way."""
        if self.doubt is None and not all(map(self.is_certain, tensors(values))):
            self.doubt = f"a value that depends on rounding leaves torch at {current_line()}"

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = schema_of(func)
        if schema.composite:  # it arrives whole in inference mode, and from a decomposition
            with self.mode:
                return func.decompose(*args, **kwargs)
        if schema.in_python:
            on_gpu = any(each.is_cuda for each in tensors((*args, *kwargs.values())))
            backend = torch.DispatchKey.CUDA if on_gpu else torch.DispatchKey.CPU
            with self.function_mode, self.mode:
                return func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        if schema.passive:
            return func(*args, **kwargs)
        if schema.random:
            raise self.no_rule(func)
        call = Call(func, schema, args, kwargs)
        if schema.written:
            return self._run_in_place(call)
        result = func(*args, **kwargs)
        self._guarded(self._follow, call, result)
        return result

    def follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Of an operator that has run already, and has written to none of its arguments."""
        self._guarded(self._follow, Call(func, schema_of(func), args, kwargs), result)

    def attend(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        result: Tensor = func(*args, **kwargs)
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if arguments.pop("dropout_p", 0):
            raise self.no_rule("attention with dropout")
        step = Step(result.dtype, result.device, self.allowances, result)
        autocast = arguments["query"].dtype != result.dtype
        read = functools.partial(self.operands.read, step=step, promoted=autocast)
        self._guarded(lambda: self.shadows.write(result, attention(step, read, **arguments)))
        return result

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def no_rule(self, func: Any) -> Exception:
        self.failure = self.failure or SetupError(
            f"no error bound can be derived for {(*self._decomposing, func)[0]}, which the "
            f"reference calls at {current_line()}; write that step with other operators, or pass "
            "tolerance="
        )
        return self.failure

    def _run_in_place(self, call: Call) -> Any:
        """Traces the operator's functional form, and copies its result to where this one writes."""
        written = call.schema.written
        targets = tensors([call.arguments[each] for each in written])
        if call.name == "copy":
            sources = [call.args[1]]
        elif moves.is_exact(call, self.shadows) and written == ("self",):
            sources = targets
        elif call.func.namespace == "aten" and hasattr(torch.ops.aten, call.name):
            inputs = {key: each for key, each in call.kwargs.items() if key not in written}
            with self.mode:
                sources = tensors(getattr(torch.ops.aten, call.name)(*call.args, **inputs))
        else:
            raise self.no_rule(call.func)
        result = call.func(*call.args, **call.kwargs)
        for target, source in zip(targets, sources, strict=True):
            self.operands.overwritten(target)
            if target is not source:
                self._guarded(self.operands.copy, target, source)
            self._guarded(self.writes.record, call, target)
        return result

    def _follow(self, call: Call, result: Any) -> None:
        outputs, name = tensors(result), call.name
        if not outputs or (call.schema.dynamic_shape and name not in moves.MOVES):
            self.escapes(call.inputs)  # as in nonzero, where even the shape may be in doubt
            return
        first = outputs[0]
        if not first.numel() and name not in moves.MOVES:
            return
        if name in _COPIES or (name == "fill" and len(call.inputs) == 2):
            self.operands.copy(first, call.inputs[-1])
            return
        step = Step(first.dtype.to_real(), first.device, self.allowances, result)
        if name in FACTORIES:
            self.shadows.write(first, made(step, call, first))
        elif name in moves.MOVES:
            self.escapes(moves.masks(call))
            self._record(call, outputs, moves.moved(step, call, self.shadows))
        else:
            self._compute(step, call, outputs)

    def _record(self, call: Call, outputs: list[Tensor], balls: Any) -> None:
        if balls is NotImplemented:
            self._decompose(call, outputs)
        elif type(balls) is tuple:
            for output, ball in zip(outputs, balls, strict=True):
                self.shadows.write(output, ball)
        else:
            (output,) = outputs
            self.shadows.write(output, balls)

    def _compute(self, step: Step, call: Call, outputs: list[Tensor]) -> None:
        dtypes = {each.dtype for each in (*call.inputs, *outputs)}
        is_complex = not dtypes.isdisjoint(COMPLEX)
        rule = (COMPLEX_RULES if is_complex else RULES).get(call.name)
        integers = dtypes <= INTEGERS and call.func.namespace == "aten"
        selects = rule is not None and rule.selects and _numbers_are_exact(step, call)
        if (integers or selects) and all(map(self.shadows.is_exact, call.inputs)):
            return
        balls = NotImplemented if rule is None else self._apply(rule, step, call, outputs)
        if balls is NotImplemented and integers:
            doubts = [self.shadows.read(each).spread != 0 for each in call.inputs]
            if not call.schema.pointwise:
                doubts = [each.any() for each in doubts]
            doubt = functools.reduce(torch.logical_or, doubts)
            balls = tuple(exact(output).unknown_at(doubt) for output in outputs)
        elif balls is not NotImplemented and not is_complex and may_correlate(step, call):
            first, *others = balls if type(balls) is tuple else [balls]
            balls = (correlate(step, call, self.operands.peek, first), *others)
        self._record(call, outputs, balls)

    def _apply(self, rule: Rule, step: Step, call: Call, outputs: list[Tensor]) -> Any:
        if call.name in choices.COMPARISONS:
            step = Step(torch.result_type(*call.args), step.device, step.allowances)

        def compute(part: Part) -> Any:
            balls: dict[int, Ball] = {}  # one for each tensor, as x * x is a square
            for each in call.inputs:
                if id(each) not in balls:
                    balls[id(each)] = self.operands.read(
                        part(each), step, promoted=rule.elementwise
                    )
            args = [balls.get(id(each), each) for each in call.args]
            kwargs = {key: balls.get(id(each), each) for key, each in call.kwargs.items()}
            return rule.apply(step, *args, **kwargs)

        if rule.elementwise:
            return in_blocks(compute, outputs[0], outputs[0], outputs[0].dim())
        whole, dims, free = call.inputs[0], call.arguments.get("dim"), 0
        if rule.by_rows and dims not in (None, []) and whole.dim():
            free = min(each % whole.dim() for each in (dims if isinstance(dims, list) else [dims]))
        return in_blocks(compute, whole, outputs[0], free)

    def _decompose(self, call: Call, outputs: list[Tensor]) -> None:
        simpler = decomposition_table.get(call.func) or getattr(call.func, "impl_aten", None)
        if simpler is None or call.func in self._decomposing:  # it may lead back to itself
            raise self.no_rule(call.func)
        self._decomposing.append(call.func)
        with self.mode:
            pieces = simpler(*call.args, **call.kwargs)
        if pieces is NotImplemented:
            raise self.no_rule(call.func)
        self._decomposing.pop()
        for output, piece in zip(outputs, tensors(pieces), strict=True):
            if output.numel() == piece.numel():
                self.operands.copy(output, piece)
