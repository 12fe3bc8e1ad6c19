"""Runs each operator as torch would, and works out the ball of its result beside it."""

import functools
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._decomp import decomposition_table

from kernelfuzz._core.bounds import choices, moves, products, softmax  # noqa: F401 (their rules)
from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.attention import attention
from kernelfuzz._core.bounds.ball import Ball, largest
from kernelfuzz._core.bounds.bound import Bound, bound_of
from kernelfuzz._core.bounds.complex_numbers import COMPLEX_RULES
from kernelfuzz._core.bounds.rounding import HALVES, TINY, Step, cast, holds, rounded
from kernelfuzz._core.bounds.rules import RULES, Rule
from kernelfuzz._core.bounds.shadows import Shadows, exact
from kernelfuzz._core.errors import SetupError

_COPIES = ("_to_copy", "clone", "copy", "lift_fresh_copy")
_EMPTY = (
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "empty_permuted",
)
_CONSTANT = ("zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones", "eye")
_FILLS = ("full", "full_like", "new_full", "scalar_tensor", "fill")
_METADATA = ("_unsafe_view", "lift_fresh", "is_same_size", "resize_", "set_", "record_stream")


def _tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for each in values:
            yield from _tensors(each)


def _inexact_type(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@functools.cache
def _describe(func: Any) -> tuple[str, bool, tuple[str, ...], tuple[str, ...]]:
    """An operator's name, whether it leaves all data alone, its arguments, and those it writes."""
    name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
    arguments = func._schema.arguments
    passive = func.is_view or torch.Tag.inplace_view in func.tags or name in _METADATA
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    passive = passive or func.namespace == "profiler"
    return name, passive, tuple(each.name for each in arguments), tuple(written)


@functools.cache
def _is_composite(func: Any) -> bool:
    return bool(func._can_decompose())


def _line() -> str:
    """The innermost line that belongs to the reference."""
    ours = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
    frames = (each for each in traceback.extract_stack()[::-1])
    frame = next(each for each in frames if not each.filename.startswith(ours))
    return f"{frame.filename}:{frame.lineno}" + (f" ({frame.line})" if frame.line else "")


class Tracer:
    mode: AbstractContextManager[Any]  # under which a decomposition is traced

    def __init__(self, allowances: Allowances) -> None:
        self.allowances = allowances
        self.shadows = Shadows()
        self.failure: Exception | None = None  # ours, as opposed to the reference's
        self.doubt: str | None = None
        self._watched: dict[UntypedStorage, Tensor | None] = {}  # the arguments' written masks
        self._narrowed: WeakKeyDictionary[UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self._subnormals = False
        self._decomposing: list[Any] = []

    def watch(self, argument: Tensor) -> Tensor:
        self._watched[argument.untyped_storage()] = None
        if argument.dtype in (torch.bfloat16, torch.float32, torch.float64):
            size = argument.abs()
            if size.numel() and not size.min() >= TINY:
                self._subnormals |= bool(((size < TINY) & (size > 0)).any())
        return argument

    def written(self, tensor: Tensor) -> Tensor | None:
        mask = self._watched.get(tensor.untyped_storage())
        if mask is None:
            return None
        return _bytes_of(mask, tensor).any(-1)

    def bound(self, tensor: Tensor, written: Tensor | None = None) -> Bound:
        ball = self.shadows.read(tensor, borrow=True) if tensor in self.shadows else None
        if self.doubt is not None:
            value = exact(tensor).value
            ball = Ball(value, value * math.nan)
        return bound_of(tensor.detach(), ball, written)

    def escapes(self, tensor: Tensor) -> None:
        """Python sees one of the values that are right, and may act on it in any way."""
        if self.doubt is None and not self._certain(tensor):
            self.doubt = f"a value that depends on rounding leaves torch at {_line()}"

    def _certain(self, tensor: Tensor) -> bool:
        if self.shadows.is_exact(tensor):
            return True
        return largest(self.shadows.read(tensor, borrow=True).settled().spread.abs()) == 0

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        _, passive, _, written = _describe(func)
        if _is_composite(func):  # it arrives whole in inference mode, and from a decomposition
            with self.mode:
                return func.decompose(*args, **kwargs)
        if passive:
            return func(*args, **kwargs)
        if written:
            return self._run_in_place(func, args, kwargs)
        result = func(*args, **kwargs)
        self._guarded(self._follow, func, args, kwargs, result)
        return result

    def _guarded(self, work: Callable[..., None], *args: Any) -> None:
        try:
            work(*args)
        except Exception as error:
            self.failure = self.failure or error
            raise

    def _no_rule(self, func: Any) -> SetupError:
        func = self._decomposing[0] if self._decomposing else func
        return SetupError(
            f"no error bound can be derived for {func}, which the reference calls at {_line()}; "
            "write that step with other operators, or pass tolerance="
        )

    def _run_in_place(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Traces the operator's functional form, and copies its result to where this one writes."""
        name, _, names, written = _describe(func)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        targets = list(_tensors([arguments[each] for each in written]))
        if torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten":
            self.failure = self._no_rule(func)
            raise self.failure
        name = name.removesuffix("_") if not name.endswith("__") else name.replace("__i", "__")
        if name == "copy":
            sources = [args[1]]
        elif self._moves_exactly(name, arguments, targets[0]):
            sources = targets
        else:
            inputs = {key: each for key, each in kwargs.items() if key not in written}
            with self.mode:
                sources = list(_tensors(getattr(torch.ops.aten, name)(*args, **inputs)))
        result = func(*args, **kwargs)
        for target, source in zip(targets, sources, strict=True):
            if target is not source:
                self._guarded(self._copy, target, source)
            self._guarded(self._mark, target, name, func, arguments)
        return result

    def _moves_exactly(self, name: str, arguments: moves.Arguments, result: Tensor) -> bool:
        if name not in moves.MOVES or "reduce" in arguments:
            return False
        if moves.adds(name, arguments) and _inexact_type(result):
            return False
        return all(self.shadows.is_exact(each) for each in _tensors(list(arguments.values())))

    def _mark(self, target: Tensor, name: str, func: Any, arguments: moves.Arguments) -> None:
        storage = target.untyped_storage()
        self._narrowed.pop(storage, None)
        if storage not in self._watched:
            return
        mask = self._watched[storage]
        if mask is None:
            mask = self._watched[storage] = target.new_zeros(storage.nbytes(), dtype=torch.bool)
        touched = torch.ones((), dtype=torch.bool, device=target.device)
        if name == "masked_fill":
            touched = arguments["mask"]
        elif name in moves.SCATTERS and "out" not in arguments:

            def flag(key: str, data: Any) -> Any:
                if not isinstance(data, Tensor):
                    return 1
                return torch.full_like(data, key != "self", dtype=torch.float32)

            flags = moves.with_data(arguments, flag)
            touched = func(**{k: v for k, v in flags.items() if k not in ("alpha", "reduce")}) != 0
        _bytes_of(mask, target).logical_or_(touched.unsqueeze(-1))

    def _copy(self, target: Tensor, source: Tensor) -> None:
        lossless = holds(target.dtype, source.dtype)
        if self.shadows.is_exact(source) and (
            lossless or not (_inexact_type(source) or _inexact_type(target))
        ):
            self.shadows.write(target, None)
            return
        ball = self.shadows.read(source)
        if source.device != target.device:
            ball = ball.moved(lambda part: part.to(target.device))
        if source.is_complex() != target.is_complex():
            raise self._no_rule("a cast between real and complex")
        if not lossless and not target.is_complex():
            ball = cast(Step(target.dtype, target.device, self.allowances), ball)
            if target.dtype in HALVES and source.itemsize > 2 and source in self.shadows:
                self._narrowed[source.untyped_storage()] = target.dtype
        self.shadows.write(target, ball)

    def _operand(self, tensor: Tensor, step: Step, promoted: bool = False) -> Ball:
        """A tensor as arithmetic may see it, which is not always as it was stored."""
        ball = self.shadows.read(tensor)
        if tensor.device != step.device:
            ball = ball.moved(lambda part: part.to(step.device))
        if tensor.is_complex():
            return ball
        if step.dtype.is_floating_point:
            wide = tensor.dtype == torch.float64 and ball.radius is None
            if wide or (promoted and not holds(step.dtype, tensor.dtype)):
                ball = cast(step, ball)
        if (narrowed := self._narrowed.get(tensor.untyped_storage())) is not None:
            # A kernel that stores a value in 16 bits may go on with what it stored.
            ball = cast(Step(narrowed, step.device, self.allowances), ball)
        if self._subnormals and tensor.is_floating_point():
            size = ball.value.abs()
            ball = ball.widened(size.where(size < TINY, 0))
        return ball

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, _, names, _ = _describe(func)
        inputs, outputs = list(_tensors([*args, *kwargs.values()])), list(_tensors(result))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise self._no_rule(func)
        if not outputs:
            for tensor in inputs:
                self.escapes(tensor)
            return
        first = outputs[0]
        if name in _CONSTANT or not any(each.numel() for each in outputs):
            if torch.Tag.dynamic_output_shape in func.tags:
                self.escapes(inputs[-1])
            return
        step = Step(first.dtype.to_real(), first.device, self.allowances, result)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if name in _COPIES:
            self._copy(first, args[1] if name == "copy" else args[0])
        elif name in _EMPTY:
            first.zero_()
            value = exact(first).value
            self.shadows.write(first, Ball(value, value * math.nan))
        elif name in _FILLS:
            self._fill(step, first, args[-1])
        elif name == "arange":
            if first.is_floating_point():
                self.shadows.write(first, _arange(step, func, args, kwargs))
        elif name in moves.MOVES and "reduce" not in arguments:
            if not self._moves_exactly(name, arguments, first):
                self.shadows.write(first, self._move(step, name, func, arguments))
        else:
            self._compute(step, func, args, kwargs, inputs, outputs)

    def _fill(self, step: Step, tensor: Tensor, filler: Any) -> None:
        if isinstance(filler, Tensor):
            self._copy(tensor, filler)
        elif tensor.is_floating_point():
            self.shadows.write(tensor, step.ball(filler))

    def _move(self, step: Step, name: str, func: Any, arguments: moves.Arguments) -> Ball:
        def call(changed: moves.Arguments) -> Tensor:
            return func(**changed)  # type: ignore[no-any-return]

        def read(_: str, data: Any) -> Any:
            return self.shadows.read(data, borrow=True) if isinstance(data, Tensor) else data

        def doubted(index: Any) -> Any:
            if isinstance(index, list | tuple):
                return [doubted(each) for each in index]
            if not isinstance(index, Tensor) or self.shadows.is_exact(index):
                return index
            if index.dtype == torch.bool:  # even the shape is in doubt
                self.escapes(index)
                return index
            doubts.append(index)
            return self.shadows.read(index)

        doubts: list[Tensor] = []
        balls = moves.with_data(arguments, read)
        result = (moves.scatter_sum if moves.adds(name, arguments) else moves.move)(
            step, call, balls
        )
        balls = {key: each if key in moves.DATA else doubted(each) for key, each in balls.items()}
        return result.unknown_at(moves.misplaced(name, call, balls)) if doubts else result

    def _compute(
        self, step: Step, func: Any, args: Any, kwargs: Any, inputs: Any, outputs: Any
    ) -> None:
        name = _describe(func)[0]
        rule = RULES.get(name)
        if any(each.is_complex() for each in (*inputs, *outputs)):
            rule = Rule(COMPLEX_RULES[name], False, False) if name in COMPLEX_RULES else None
        floats = any(map(_inexact_type, (*inputs, *outputs)))
        certain = all(map(self.shadows.is_exact, inputs))
        if certain and (not floats or (rule and rule.selects)) and func.namespace == "aten":
            return
        if rule is not None:
            if name in choices.COMPARISONS:
                step = Step(torch.result_type(*args), step.device, step.allowances)
            balls = self._apply(rule, step, args, kwargs)
            if balls is not NotImplemented:
                for output, ball in zip(outputs, _as_tuple(balls), strict=True):
                    self.shadows.write(output, ball)
                return
        if torch.Tag.dynamic_output_shape in func.tags and func.namespace == "aten":
            for tensor in inputs:
                self.escapes(tensor)
        elif floats or func.namespace != "aten":
            self._decompose(func, args, kwargs, outputs)
        else:
            doubt = [self.shadows.read(each).spread != 0 for each in inputs]
            if torch.Tag.pointwise not in func.tags:
                doubt = [each.any() for each in doubt]
            anywhere = functools.reduce(torch.logical_or, doubt)
            for output in outputs:
                self.shadows.write(output, exact(output).unknown_at(anywhere))

    def _apply(self, rule: Rule, step: Step, args: Any, kwargs: Any) -> Any:
        balls: dict[int, Ball] = {}

        def read(each: Any) -> Any:
            if not isinstance(each, Tensor):
                return each
            if id(each) not in balls:
                balls[id(each)] = self._operand(each, step, rule.elementwise)
            return balls[id(each)]

        return rule.apply(step, *map(read, args), **{k: read(v) for k, v in kwargs.items()})

    def _decompose(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        simpler = decomposition_table.get(func) or getattr(func, "impl_aten", func.decompose)
        if func in self._decomposing:  # it and its primitive are defined by each other
            raise self._no_rule(func)
        self._decomposing.append(func)
        with self.mode:
            pieces = simpler(*args, **kwargs)
        self._decomposing.pop()
        if pieces is NotImplemented:
            raise self._no_rule(func)
        for output, piece in zip(outputs, _tensors(pieces), strict=True):
            if output.numel() == piece.numel():
                self._copy(output, piece)

    def attend(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        result: Tensor = func(*args, **kwargs)
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        self._guarded(self._attend, result, dict(zip(names, args, strict=False)) | kwargs)
        return result

    def _attend(self, result: Tensor, arguments: moves.Arguments) -> None:
        if arguments.pop("dropout_p", 0):
            raise self._no_rule("attention with dropout")
        step, mask = Step(result.dtype, result.device, self.allowances), arguments.get("attn_mask")
        balls: moves.Arguments = {
            key: self._operand(each, step) if isinstance(each, Tensor) else each
            for key, each in arguments.items()
        }
        if mask is not None and mask.dtype == torch.bool:
            balls["attn_mask"] = choices.where(step, balls["attn_mask"], 0.0, -math.inf)
        self.shadows.write(result, attention(step, **balls))


def _as_tuple(balls: Ball | tuple[Ball, ...]) -> tuple[Ball, ...]:
    return balls if isinstance(balls, tuple) else (balls,)


def _bytes_of(mask: Tensor, tensor: Tensor) -> Tensor:
    """The part of a storage's mask of bytes that `tensor` covers, with a last axis of bytes."""
    size = tensor.itemsize
    strides = [each * size for each in tensor.stride()]
    return mask.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _arange(step: Step, func: Any, args: Any, kwargs: Any) -> Ball:
    ball = Ball(func(*args, **kwargs | {"dtype": torch.float64}))
    if ball.integers:
        return cast(step, ball)
    return rounded(step, ball, slack=ball.value.abs().max() * 2.0**-22)
