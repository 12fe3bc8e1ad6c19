"""The gated activations of an MLP: SwiGLU and GeGLU, with gpt-oss's clamps and offsets."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

__all__ = ["act_and_mul"]

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_TILE = 1024


@triton.jit
def _activate(gate: tl.tensor, alpha: float, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        share = tl.sigmoid(alpha * gate)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2·√(2/π)
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    return gate * share


@triton.jit
def _act_and_mul(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    strides: tl.tuple,
    size: int,
    limit: float,
    alpha: float,
    beta: float,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    offset, inside = token * strides[0] + column * strides[1], column < size
    gate = tl.load(gate_ptr + offset, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + offset, inside, 0.0).to(tl.float32)
    gate, up = tl.minimum(gate, limit), tl.maximum(tl.minimum(up, limit), -limit)
    out = _activate(gate, alpha, ACTIVATION) * (up + beta)
    tl.store(out_ptr + token * size + column, out, inside)


def act_and_mul(
    x: torch.Tensor,
    activation: str,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    interleaved: bool = False,
) -> torch.Tensor:
    """activation(gate) · (up + beta), as [T, D], packed. It works in fp32 and rounds once.

    Args:
        x: [T, 2D] bfloat16 or float16, with any strides. The gates are its first half.
        activation: "silu", which is gate · sigmoid(alpha · gate), "gelu" or "gelu_tanh".
        limit: Before anything else, gates are capped at it, and up is clamped to ±limit.
        interleaved: The gates are the even columns instead.
    """
    _runtime.require("x", x, (None, None), [torch.bfloat16, torch.float16], x.device)
    if x.shape[1] % 2:
        raise ValueError(f"x has {x.shape[1]} columns, but should have an even number")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but should be one of {_ACTIVATIONS}")
    if alpha != 1 and activation != "silu":
        raise ValueError('alpha goes with the activation "silu"')
    tokens, size = len(x), x.shape[1] // 2
    gate, up = (x[:, 0::2], x[:, 1::2]) if interleaved else (x[:, :size], x[:, size:])
    out, columns = x.new_empty(tokens, size), min(_runtime.power_of_2(size), _TILE)
    if out.numel():
        with _runtime.launching_on(x.device):
            _act_and_mul[tokens, _runtime.cdiv(size, columns)](
                *(gate, up, out, gate.stride(), size),
                *(torch.inf if limit is None else float(limit), float(alpha), float(beta)),
                ACTIVATION=activation,
                COLUMNS=columns,
                num_warps=max(columns // 256, 1),
            )
    return out
