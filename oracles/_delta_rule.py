"""The gated delta rule over a whole sequence, and how far rounding can move it.

Let γ_i be the decay from the start to token i, and Γ_ij that from token j to token i. Unrolled,

    S_i = γ_i·S_0 + Σ_{j≤i} Γ_ij·u_j·k_jᵀ,

so the corrections u solve (I + A)·u = beta·(v - γ·S_0·k), where A_ij = beta_i·Γ_ij·k_i·k_j for
j < i. A chunked kernel inverts the diagonal blocks of I + A, and those are the diagonal blocks of
T = (I + A)⁻¹. A recurrent kernel has blocks of one token. So one bound serves for any blocks.
It is a running error analysis, in which a hat means that every term is taken by its magnitude:

1. A step errs by ε: one rounding to the narrowest format that is allowed, and a sum in fp32.
2. On its way from the token that writes it to the token that reads it, a term takes at most eight
   steps, such as normalising, weighting and decaying each key. It takes two more for every 16
   tokens between, where a chunk hands its state on. Its decay is the exponential of a difference
   of running sums of g in fp32. In all, a term that is n tokens old is off by the share η(n).
3. A kernel that multiplies by its rounded T also errs in u_j itself, which later tokens may not
   see. That is at most d = η(0)·|T|·(m + Â·|T|·m / 2). Here m bounds the right-hand side of any
   block, and the second part pays for an inverse that is put together from smaller blocks.
4. So a read of the state with a vector x errs by at most e(x), which adds up η times the magnitude
   of each term, and each d. In a token's own equation that is a residual r = beta·(η·|v| + e(k)).
5. Residuals move u by exactly T·r. With P_ij = Γ_ij·x_i·k_j, a read thus errs by e(x) + |P·T|·r.
   The outputs are reads with q, and the final state is read with each unit vector.
6. That is to first order in ε. For what is left where its terms all vanish, every element of the
   state gets η(0)² of the largest magnitude in its row, and what underflow can cost.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from kernelfuzz.oracles.formats import ROUNDOFF

_STEPS = 8
_TOKENS_PER_STEP = 8
_SCAN_STEPS = 16  # of fp32 in two running sums that are taken as trees


class Tokens(NamedTuple):
    """Of N sequences with one head each. q has its scale."""

    q: Tensor  # [N, L, K]
    k: Tensor
    v: Tensor  # [N, L, V]
    g: Tensor  # [N, L, 1], or [N, L, K]
    beta: Tensor  # [N, L, 1]


@dataclass(frozen=True)
class Precision:
    """Of the narrowest format that a kernel may round to."""

    roundoff: float  # 0 for fp32, whose roundings count with the sums
    underflow: float
    overflow: float


def _products(x: Tensor, k: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
    """Γ_ij·x_i·k_j for j ≤ i, and the same of magnitudes. `total` is the running sum of g."""
    if total.shape[-1] == 1:
        decay = (total - total.mT).clamp_(max=0).exp_().tril_()
        return x @ k.mT * decay, x.abs() @ k.abs().mT * decay
    signed, sizes = x.new_zeros(2, *x.shape[:2], x.shape[1])
    for start in range(0, x.shape[1], 8):  # a few rows at a time, as each has L·K terms
        rows, seen = slice(start, start + 8), slice(start + 8)
        terms = (total[:, rows, None] - total[:, None, seen]).clamp_(max=0).exp_()
        terms *= x[:, rows, None] * k[:, None, seen]
        signed[:, rows, seen], sizes[:, rows, seen] = terms.sum(-1), terms.abs_().sum(-1)
    return signed.tril_(), sizes.tril_()


def solve(tokens: Tokens, state: Tensor, precision: Precision) -> tuple[Tensor, ...]:
    """The outputs and their bounds, and then the final [N, V, K] state and its bounds."""
    q, k, v, g, beta = tokens
    (_, length, width), total = k.shape, g.cumsum(1)
    (kk, kk_hat), (qk, qk_hat) = _products(k, k, total), _products(q, k, total)
    a, a_hat = beta * kk.tril(-1), beta * kk_hat.tril(-1)
    eye = torch.eye(length, dtype=a.dtype, device=a.device).expand_as(a)
    t = torch.linalg.solve_triangular(a, eye, upper=False, unitriangular=True)
    from_start, last_decay = total.exp(), total[:, -1:].exp()
    k_at_end = k * (total[:, -1:] - total).exp()
    u = t @ (beta * (v - (k * from_start) @ state.mT))
    out = (q * from_start) @ state.mT + qk @ u
    final = state * last_decay + u.mT @ k_at_end

    step = precision.roundoff + (width + length + 16) * ROUNDOFF
    all_decay = total[:, -1:].abs().amax(-1, keepdim=True)

    def eta(age: Tensor | int) -> Tensor:
        exponent = (_SCAN_STEPS + 2 * age) * ROUNDOFF * all_decay
        return torch.expm1(exponent + (_STEPS + age / _TOKENS_PER_STEP) * step)

    age = torch.arange(length, dtype=a.dtype, device=a.device)[:, None]  # that of S_0
    eta_new, eta_pairs, eta_start = eta(0), eta((age - age.T).clamp(min=0)), eta(age + 1)
    t_size, u_size, state_size = t.abs(), u.abs(), state.abs()
    k_reads, q_reads = ((x.abs() * from_start) @ state_size.mT for x in (k, q))
    m = beta * (v.abs() + k_reads) + a_hat @ u_size
    u_hat = t_size @ m
    d = eta_new * (u_hat + t_size @ (a_hat @ u_hat) / 2)

    def read_error(of_state: Tensor, weights: Tensor) -> Tensor:
        return torch.baddbmm(eta_start * of_state + weights @ d, weights * eta_pairs, u_size + d)

    r = read_error(beta * k_reads, a_hat) + eta_new * beta * v.abs()
    out_error = read_error(q_reads, qk_hat) + (qk @ t).abs() @ r
    final_error = eta(length) * state_size * last_decay + r.mT @ (t.mT @ k_at_end).abs()
    final_error += (eta(length - age) * (u_size + d) + d).mT @ k_at_end.abs()

    peak = u_hat.amax(1, keepdim=True) + state_size.amax(2)[:, None]  # [N, 1, V]
    underflow = precision.underflow * (width + length) * (1 + peak + v.abs().amax(1, keepdim=True))
    rest = eta_new**2 * peak + underflow
    q_size = q.abs().sum(-1, keepdim=True)
    out_error += q_size * rest + underflow
    final_error += rest.mT
    # A row in which an intermediate may overflow proves nothing.
    reach = peak[:, 0] + (u_size.mT @ k.abs()).amax(2)
    unsafe = reach * q_size.amax(1).clamp(min=1) > precision.overflow / 2
    out_error.masked_fill_(unsafe[:, None], inf)
    return out, out_error, final, final_error.masked_fill_(unsafe[..., None], inf)
