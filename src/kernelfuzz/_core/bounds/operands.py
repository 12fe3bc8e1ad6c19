"""Reads tensors as arithmetic may see them, and follows them through copies and casts."""

import math
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.linalg import vector_norm

from kernelfuzz._core.bounds.allowances import Allowances
from kernelfuzz._core.bounds.ball import Ball
from kernelfuzz._core.bounds.blocks import Part, in_blocks
from kernelfuzz._core.bounds.calls import COMPLEX, INTEGERS
from kernelfuzz._core.bounds.casts import cast, holds
from kernelfuzz._core.bounds.rounding import HALVES, TINY, Step
from kernelfuzz._core.bounds.shadows import Shadows

_WITH_SUBNORMALS = (torch.bfloat16, torch.float32, torch.float64)  # fp16's are normal in fp32


def _cast_in_blocks(step: Step, ball: Ball) -> Ball:
    whole = ball.value
    return in_blocks(lambda part: cast(step, ball.moved(part)), whole, whole, whole.dim())


class Operands:
    def __init__(self, shadows: Shadows, allowances: Allowances) -> None:
        self._shadows = shadows
        self._allowances = allowances
        # A kernel that stores a value in 16 bits, such as a residual, may go on with that.
        self._stored_as: WeakKeyDictionary[UntypedStorage, torch.dtype] = WeakKeyDictionary()
        self._subnormals = False  # whether any argument has one, which a kernel may read as 0

    def inspect(self, argument: Tensor) -> None:
        if argument.dtype not in _WITH_SUBNORMALS or not argument.numel():
            return
        # The norm is one launch on a GPU, and slow on a CPU.
        least = argument.abs().amin() if argument.is_cpu else vector_norm(argument, -math.inf)
        if not least.item() >= TINY:
            size = argument.abs().nan_to_num_(0.0).clamp_(max=TINY).div_(TINY)
            self._subnormals |= size.frac_().amax().item() > 0  # 0 and normal numbers are whole

    def overwritten(self, tensor: Tensor) -> None:
        self._stored_as.pop(tensor.untyped_storage(), None)

    def peek(self, tensor: object) -> Ball | None:
        if not isinstance(tensor, Tensor) or tensor.untyped_storage() in self._stored_as:
            return None
        return self._shadows.whole(tensor)

    def read(self, tensor: Tensor, step: Step, *, promoted: bool = False) -> Ball:
        """A `promoted` operand is first converted to the dtype of the step."""
        ball = self._read_on(tensor, step.device)
        own = tensor.dtype
        if own in COMPLEX:
            return ball
        roundings = []
        if own == torch.float64 and ball.radius is None:
            roundings.append(torch.float32)
        if promoted and step.dtype.is_floating_point and not holds(step.dtype, own):
            roundings.append(step.dtype)
        if ball.radius is None:
            if self._allowances.intermediates and own.is_floating_point:
                roundings.append(self._allowances.intermediates)
        elif stored_as := self._stored_as.get(tensor.untyped_storage()):
            roundings.append(stored_as)
        for dtype in roundings:
            ball = cast(Step(dtype, step.device, self._allowances), ball)
        if self._subnormals and tensor.is_floating_point():
            size = ball.value.abs()
            ball = ball.widened(size.where(size < TINY, 0))
        return ball

    def _read_on(self, tensor: Tensor, device: torch.device) -> Ball:
        ball = self._shadows.read(tensor)
        return ball if tensor.device == device else ball.moved(lambda part: part.to(device))

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Follows a copy that torch has made, with any cast and broadcast."""
        lossless = holds(target.dtype, source.dtype) or target.is_complex()
        certain = target.dtype == torch.bool or {source.dtype, target.dtype} <= INTEGERS
        if (lossless or certain) and self._shadows.is_exact(source):
            self._shadows.write(target, None)
            return
        step = Step(target.dtype, target.device, self._allowances)
        to_fp8 = target.is_floating_point() and target.itemsize == 1 and not lossless
        if to_fp8 and source.is_floating_point() and source in self._shadows:
            ball = self._read_on(source, target.device).settled()
            self._shadows.write_unrounded(target, ball, partial(_cast_in_blocks, step))
            return

        def converted(part: Part) -> Ball:
            ball = self._read_on(part(source), target.device)
            return cast(step, ball.moved(torch.real) if source.is_complex() else ball)

        if lossless:
            ball = self._read_on(source, target.device)
            if target.is_complex() and not source.is_complex():
                ball = ball.moved(lambda part: part.to(torch.complex128))
        else:
            free = target.dim() if source.dim() <= target.dim() else 0
            ball = in_blocks(converted, target, target, free, self._kept(target, source))
            if target.dtype in HALVES and source.itemsize > 2 and source in self._shadows:
                self._stored_as[source.untyped_storage()] = target.dtype
        self._shadows.write(target, ball)

    def _kept(self, target: Tensor, source: Tensor) -> Tensor | None:
        """A cast to 16 or 32 bits changes only the radius."""
        if target.dtype not in (*HALVES, torch.float32) or source.dtype not in (
            torch.float32,
            torch.float64,
        ):
            return None
        ball = self._shadows.whole(source)
        same = ball and ball.value.shape == target.shape and source.device == target.device
        return ball.value if ball and same else None
