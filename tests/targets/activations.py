"""Gated activations: correct kernels, and faulty ones of each kind."""

import functools
import math

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.norms import truncated
from targets.reported.masking import wraps

takes_all = functools.partial(
    kernelfuzz.target, "act_and_mul", options=["limit", "alpha", "beta", "interleaved"]
)


def cubic(gate, coefficient=0.044715):
    return math.sqrt(2 / math.pi) * (gate + coefficient * gate * gate * gate)


def clamped(gate, up, limit):
    return gate.clamp(max=limit), up.clamp(-limit, limit)


FUNCTIONS = {
    "silu": lambda gate, alpha: gate * torch.sigmoid(alpha * gate),
    "gelu": lambda gate, alpha: 0.5 * gate * (1 + torch.erf(gate / math.sqrt(2))),
    "gelu_tanh": lambda gate, alpha: 0.5 * gate * (1 + torch.tanh(cubic(gate))),
}


def gated(
    x,
    activation,
    limit=math.inf,
    alpha=1.0,
    beta=0.0,
    interleaved=False,
    *,
    clamp=clamped,
    combine=lambda activated, up, beta, dtype: (activated * (up + beta)).to(dtype),
    **functions,
):
    gate, up = (x[:, 0::2], x[:, 1::2]) if interleaved else x.chunk(2, dim=1)
    gate, up = clamp(gate.float(), up.float(), limit)
    return combine((FUNCTIONS | functions)[activation](gate, alpha), up, beta, x.dtype)


def variant(terms=None, **steps):
    return takes_all(**terms or {})(lambda *args, **options: gated(*args, **options, **steps))


reference = variant({"intermediates": "fp32"})
# As kernels write them, with both factors rounded.
through_exp2 = variant(
    silu=lambda gate, alpha: gate / (1 + torch.exp2(gate * (-alpha * math.log2(math.e)))),
    gelu=lambda gate, alpha: 0.5 * gate * torch.erfc(gate * -math.sqrt(0.5)),
    gelu_tanh=lambda gate, alpha: 0.5 * gate * (1 + (2 * torch.sigmoid(2 * cubic(gate)) - 1)),
    combine=lambda activated, up, beta, dtype: activated.to(dtype) * (up.to(dtype) + beta),
)
through_tanh = variant(
    silu=lambda gate, alpha: gate / 2 + gate / 2 * torch.tanh(alpha * gate / 2),
    gelu=lambda gate, alpha: F.gelu(gate.contiguous()),
    gelu_tanh=lambda gate, alpha: F.gelu(gate, approximate="tanh"),
    combine=lambda activated, up, beta, dtype: (activated * up + activated * beta).to(dtype),
)

CORRECT = ["reference", "through_exp2", "through_tanh"]


def _tanh_by_exp(gate, alpha):
    power = torch.exp(2 * cubic(gate))
    return 0.5 * gate * (1 + (power - 1) / (power + 1))


takes_one_gelu_for_the_other = variant(gelu=FUNCTIONS["gelu_tanh"])
overflows_in_tanh = variant(gelu_tanh=_tanh_by_exp)
overflows_in_the_sigmoid = variant(silu=lambda g, a: g * (a * g).exp() / (1 + (a * g).exp()))
has_a_short_coefficient = variant(gelu_tanh=lambda g, _: g * torch.sigmoid(2 * cubic(g, 0.0447)))
has_its_sigmoid_in_bf16 = variant(silu=lambda g, a: g * torch.sigmoid((a * g).bfloat16()))
drops_gates_below_minus_10 = variant(silu=lambda g, a: FUNCTIONS["silu"](g, a) * (g > -10))
ignores_alpha = variant(silu=lambda gate, alpha: F.silu(gate))
clamps_the_gate_from_below = variant(clamp=lambda g, up, n: (g.clamp(-n, n), up.clamp(-n, n)))
clamps_up_from_above_only = variant(clamp=lambda g, up, n: (g.clamp(max=n), up.clamp(max=n)))
swaps_gate_and_up = variant(clamp=lambda gate, up, limit: clamped(up, gate, limit))
adds_beta_last = variant(combine=lambda act, up, beta, dtype: (act * up + beta).to(dtype))
truncates_its_output = variant(combine=lambda a, up, beta, dtype: truncated(a * (up + beta), dtype))
multiplies_in_fp16 = variant(combine=lambda a, up, b, dtype: (a * (up + b)).half().to(dtype))


@takes_all()
def ignores_interleaving(x, activation, interleaved=False, **options):
    return gated(x, activation, **options)


def checks_alignment_by_the_whole_row(x, activation):
    if x.shape[1] % 8 == 0 and x.shape[1] // 2 % 8:
        raise RuntimeError("misaligned address")
    return gated(x, activation)


def skips_a_partial_vector(x, activation):
    out = gated(x, activation)
    out[:, out.shape[1] // 8 * 8 or 8 :] = 0
    return out


def wraps_a_rows_offset(x, activation):
    return gated(x.masked_fill(wraps(x)[:, None], 0), activation)


def wraps_in_a_packed_batch(x, activation):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.act_and_mul import act_and_mul

    out = act_and_mul(x, activation)
    out[-(-(2**31) // x.stride(0)) :] = 0
    return out


# ops/test_layers.py has them all.
FAULTY = {}
