"""Follows the commonest calls without a trip through torch's dispatch mode.

On a GPU, that trip takes longer than most steps of a reference. Each call here is one operator,
whose rule covers all real floats. Any other use of it goes the long way, to the same bound.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelfuzz._core.bounds.tracer import Tracer

_aten = torch.ops.aten
_VIEWS = (
    Tensor.view, Tensor.expand, Tensor.unsqueeze, Tensor.squeeze, Tensor.transpose, Tensor.permute,
    Tensor.chunk, Tensor.unbind,
)  # fmt: skip
_CAST = _aten._to_copy.default
# A view has no operator, since there is nothing to follow.
OPERATORS: dict[Any, Any] = {
    **dict.fromkeys(_VIEWS),
    Tensor.float: _CAST,
    Tensor.to: _CAST,
    Tensor.add: _aten.add.Tensor,
    Tensor.sub: _aten.sub.Tensor,
    Tensor.mul: _aten.mul.Tensor,
    Tensor.div: _aten.div.Tensor,
    Tensor.pow: _aten.pow.Tensor_Scalar,
    Tensor.abs: _aten.abs.default,
    Tensor.clamp: _aten.clamp.default,
    Tensor.amax: _aten.amax.default,
    Tensor.mean: _aten.mean.dim,
    Tensor.softmax: _aten._softmax.default,
    Tensor.matmul: _aten.matmul.default,
    torch.matmul: _aten.matmul.default,
    torch.rsqrt: _aten.rsqrt.default,
}
_KEYWORDS = {"dim", "keepdim", "min", "max"}  # which the operators know by the same names


def has_shortcut(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Autograd and autocast stand between a call and its operator, and add steps of their own."""
    if func not in OPERATORS or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return False
    for each in (*args, *kwargs.values()):
        if type(each) is Tensor:
            if not each.is_floating_point() or each.is_neg():
                return False
        elif type(each) not in (int, float, bool, torch.dtype):
            return False
    # A third argument may mean something else to the operator, as in x.add(alpha, y).
    in_order = len(args) <= 2 or func is Tensor.clamp or OPERATORS[func] is None
    return in_order and _KEYWORDS.issuperset(kwargs)


def take_shortcut(
    tracer: Tracer, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    operator = OPERATORS[func]
    with torch._C._DisableTorchDispatch():
        result = func(*args, **kwargs)
        if operator is not None and result is not args[0]:
            with torch._C._AutoDispatchBelowADInplaceOrView():  # as under the mode, and quicker
                tracer.follow(operator, args[:1] if operator is _CAST else args, kwargs, result)
    return result
