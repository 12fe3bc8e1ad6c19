"""Keeps a ball beside each storage of the reference, so that its views need no rules.

A storage without a shadow is exact: it holds what every right evaluation would.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from kernelfuzz._core.bounds.ball import Ball, between, largest
from kernelfuzz._core.bounds.calls import COMPLEX, INTEGERS

_WIDE = {torch.float64, *COMPLEX}
_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def _geometry(tensor: Tensor) -> _Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def _covers(tensor: Tensor, storage: UntypedStorage) -> bool:
    return tensor.nbytes == storage.nbytes() and (
        tensor.is_contiguous() or 0 not in tensor.stride()
    )


def exact(tensor: Tensor) -> Ball:
    if tensor.dtype in _WIDE:
        return Ball(tensor.to(torch.promote_types(tensor.dtype, torch.float64), copy=True))
    return Ball(tensor.double())


@dataclass
class _Shadow:
    dtype: torch.dtype
    ball: Ball
    geometry: _Geometry  # of the tensor that `ball` describes
    private: bool = False  # `ball` is flat, and no other refers to its memory, so it may change
    rounding: Callable[[Ball], Ball] | None = None  # still to be applied to `ball`

    def view(self, tensor: Tensor) -> Ball:
        shape, strides, offset = geometry = _geometry(tensor)
        if geometry == self.geometry:
            return self.ball
        return self.ball.moved(
            lambda part: part.as_strided(shape, strides, part.storage_offset() + offset)
        )


class Shadows:
    def __init__(self) -> None:
        self._shadows: WeakKeyDictionary[UntypedStorage, _Shadow] = WeakKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._shadows

    def _get(self, tensor: Tensor) -> _Shadow | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        if shadow is not None and shadow.rounding is not None:
            shadow.ball = _like(shadow.geometry, shadow.rounding(shadow.ball))
            shadow.rounding = None
        return shadow

    def write_unrounded(self, tensor: Tensor, ball: Ball, rounding: Callable[[Ball], Ball]) -> None:
        """Puts off `rounding` until a step reads the tensor. None reads a quantiser's result."""
        whole = ball.value.shape == tensor.shape and _covers(tensor, tensor.untyped_storage())
        if ball.radius is None or not whole:
            self.write(tensor, rounding(ball))
        elif tensor.numel():
            self.write(tensor, ball)
            self._shadows[tensor.untyped_storage()].rounding = rounding

    def unrounded(self, tensor: Tensor) -> Ball | None:
        shadow = self._shadows.get(tensor.untyped_storage())
        waits = shadow and shadow.rounding and shadow.dtype == tensor.dtype and tensor.numel()
        return shadow.view(tensor) if shadow and waits else None

    def is_exact(self, tensor: Tensor) -> bool:
        if tensor not in self:
            return True
        return tensor.dtype in INTEGERS and self.read(tensor, borrow=True).radius is None

    def whole(self, tensor: Tensor) -> Ball | None:
        """The very ball that was stored, if `tensor` shows all of it in the same order."""
        shadow = self._get(tensor)
        if shadow is None or shadow.private or shadow.dtype != tensor.dtype:
            return None
        if shadow.geometry == _geometry(tensor):
            return shadow.ball
        reshaped = tensor.is_contiguous() and shadow.ball.value.is_contiguous()
        return shadow.ball if reshaped and _covers(tensor, tensor.untyped_storage()) else None

    def read(self, tensor: Tensor, *, borrow: bool = False) -> Ball:
        """A borrowed ball may change at the next write."""
        shadow = self._get(tensor)
        if shadow is None:
            return exact(tensor)
        dtype = tensor.dtype
        if dtype in COMPLEX:
            pairs = self.read(torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor))
            ball = pairs.moved(lambda part: torch.view_as_complex(part.contiguous()))
            return Ball(ball.value.conj_physical(), ball.radius) if tensor.is_conj() else ball
        if shadow.dtype != dtype:
            shadow = _reinterpreted(shadow, tensor)
        ball = shadow.view(tensor)
        if dtype in INTEGERS and largest(ball.spread) == 0:
            return exact(tensor)
        return ball.moved(torch.clone) if shadow.private and not borrow else ball

    def write(self, tensor: Tensor, ball: Ball | None) -> None:
        """Records what `tensor` now holds. None says that its own contents are exact."""
        storage = tensor.untyped_storage()
        if ball is not None and ball.radius is None:
            ball = None
        if (ball is None and storage not in self._shadows) or not tensor.numel():
            return
        if tensor.is_complex():
            tensor, ball = torch.view_as_real(tensor), ball and ball.moved(torch.view_as_real)
        if not _covers(tensor, storage):
            ball, target = ball or exact(tensor), self._private(tensor).view(tensor)
            target.value.copy_(ball.value)
            target.spread.copy_(ball.spread)
        elif ball is None:
            del self._shadows[storage]
        else:
            geometry = _geometry(tensor)
            self._shadows[storage] = _Shadow(tensor.dtype, _like(geometry, ball), geometry)

    def _private(self, tensor: Tensor) -> _Shadow:
        shadow = self._get(tensor)
        if shadow is None or not shadow.private or shadow.dtype != tensor.dtype:
            whole = _whole(tensor, tensor.dtype)
            ball = self.read(whole)
            if shadow is not None:
                ball = ball.moved(torch.clone)
            shadow = _Shadow(tensor.dtype, Ball(ball.value, ball.spread), _geometry(whole), True)
            self._shadows[tensor.untyped_storage()] = shadow
        return shadow


def _like(geometry: _Geometry, ball: Ball) -> Ball:
    """The ball with a tensor's shape and strides, which every later view counts on."""
    shape, strides, _ = geometry

    def fits(part: Tensor) -> bool:
        return part.stride() == strides and part.shape == shape

    if fits(ball.value) and (ball.radius is None or fits(ball.radius)):
        return ball

    def laid_out(part: Tensor) -> Tensor:
        part = part.reshape(shape) if part.numel() == math.prod(shape) else part
        axes = zip(shape, strides, part.stride(), strict=False)
        if part.shape == shape and all(length == 1 or one == other for length, one, other in axes):
            return part
        return part.new_empty_strided(shape, strides).copy_(part)

    origin = ball.origin if ball.value.shape == shape else ("",)
    return dataclasses.replace(ball.moved(laid_out), origin=origin)


def _reinterpreted(shadow: _Shadow, tensor: Tensor) -> _Shadow:
    """The storage's bits, read as another dtype. They are known where only one value is right.

    A float's bits rise with its magnitude, so a range of one sign is also a range of integers.
    """
    source, target = _whole(tensor, shadow.dtype), _whole(tensor, tensor.dtype)
    ball = shadow.view(source).settled()
    low, high = ball.low.to(shadow.dtype), ball.high.to(shadow.dtype)
    doubtful = (ball.spread != 0) & ((low.double() != high.double()) | ball.spread.isnan())
    by_byte = doubtful.repeat_interleave(source.itemsize)[: target.nbytes]
    result = exact(target).unknown_at(by_byte.view(-1, target.itemsize).any(1))
    if source.itemsize == target.itemsize < 8 and not target.is_floating_point():
        ends = between(low.view(tensor.dtype).double(), high.view(tensor.dtype).double())
        ranged = doubtful & (ball.value.abs() > ball.spread) & (ball.magnitude() < math.inf)
        result = Ball(
            ends.value.where(ranged, result.value), ends.spread.where(ranged, result.spread)
        )
    return _Shadow(tensor.dtype, result, _geometry(target))
