"""The experts of a mixture: correct kernels, and faulty ones of each kind."""

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.reported.masking import wraps
from targets.w8a8 import cut_off

E4M3 = torch.float8_e4m3fn
FP8 = ("w1_scale", "w2_scale", "block")
OPTIONS = ("activation", "expert_map", "weight_on_input", *FP8)
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda gate: F.gelu(gate, approximate="tanh"),
}


def taking(*options, **terms):
    return kernelfuzz.target("moe_experts", options=options, **terms)


def local(ids, expert_map=None, **_):
    return ids.long() if expert_map is None else expert_map[ids.long()].long().where(ids >= 0, -1)


def through_fp8(rows, group, scale_of=lambda peak: peak.clamp(min=1e-10) / 448):
    groups = rows.float().unflatten(-1, (-1, group))
    scale = scale_of(groups.abs().amax(-1, keepdim=True))
    return ((groups / scale).clamp(-448, 448).to(E4M3).float() * scale).flatten(-2)


def scaled(w, scale, block):
    if block is None:
        return w.float()
    return w.float() * scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)


def each_slot(x, w1, w2, weights, ids, stored=None, quantised=through_fp8, gated=None, **options):
    """[T, k, D] in fp32. `stored` rounds where vLLM does."""
    activation, block = ACTIVATIONS[options.get("activation", "silu")], options.get("block")
    stored, experts = stored or (lambda t: t.to(x.dtype).float()), local(ids, **options)
    gated = gated or (lambda gate, up: activation(gate) * up)
    parts = x.new_zeros(*ids.shape, x.shape[1], dtype=torch.float32)

    def product(rows, w, name, expert):
        rows = quantised(rows, block[1]) if block else rows.float()
        return rows @ scaled(w[expert], block and options[name][expert], block).T

    for expert in experts[experts >= 0].unique().tolist():
        tokens, slots = (experts == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None]
        first, last = (weight, 1) if options.get("weight_on_input") else (1, weight)
        both = stored(product(x[tokens], w1, "w1_scale", expert) * first)
        hidden = stored(gated(*both.chunk(2, 1)))
        parts[tokens, slots] = stored(product(hidden, w2, "w2_scale", expert) * last)
    return parts


def mixture(x, *rest, **options):
    return each_slot(x, *rest, **options).sum(1).to(x.dtype)


@taking(*OPTIONS, negative_ids=True, nan_experts=True)
def reference(*args, **options):
    return mixture(*args, **options)


@taking(*OPTIONS, intermediates="fp32", accumulator_bits=23, blocks=[(32, 32), (16, 64)])
def in_fp32_and_in_place(x, *rest, **options):
    """Its FP8 scales are powers of two, with a high floor."""

    def quantised(rows, group):
        return through_fp8(rows, group, lambda p: (p.clamp(min=2**-9) / 448).log2().ceil().exp2())

    return x.copy_(mixture(x, *rest, stored=lambda t: t, quantised=quantised, **options))


@taking(*OPTIONS, negative_ids=True, blocks=[(32, 32)])
def every_expert_on_every_token(x, w1, w2, weights, ids, **options):
    """Each step rounds, the weight too, which comes before the second product or the first."""
    block, name = options.get("block"), options.get("activation", "silu")
    chosen = local(ids, **options)[..., None] == torch.arange(len(w1), device=x.device)
    shares, out = (chosen * weights[..., None]).sum(1).to(x.dtype), 0

    def product(rows, w, scale):
        if block:  # by a reciprocal, and back to 16 bits
            rows = through_fp8(rows, block[1], lambda p: p * (1 / 448) + 1e-12).to(x.dtype)
        return (
            rows.float() @ scaled(w, scale, block).bfloat16().float().T
            if block
            else rows.float() @ w.float().T
        )

    for e, share in enumerate(shares.T[..., None]):
        first, last = (share, 1) if options.get("weight_on_input") else (1, share)
        both = product(x * first, w1[e], block and options["w1_scale"][e]).to(x.dtype)
        gate, up = both.chunk(2, 1)
        by_tanh = (0.5 + 0.5 * (gate.float() / 2).tanh()).to(x.dtype)
        hidden = (gate * by_tanh if name == "silu" else ACTIVATIONS[name](gate)) * up * last
        out += product(hidden, w2[e], block and options["w2_scale"][e])
    return out.to(x.dtype)


def added_in_16_bits(x, w1, w2, weights, ids):
    out = torch.zeros_like(x)
    for part, weight in zip(
        each_slot(x, w1, w2, 1 + 0 * weights, ids).unbind(1), weights.T, strict=True
    ):
        out += part.to(x.dtype) * weight[:, None].to(x.dtype)
    return out


@taking(partial_sums="output")
def says_that_it_adds_in_16_bits(*args):
    return added_in_16_bits(*args)


def cut(x, *rest):
    parts = each_slot(x, *rest, stored=lambda t: cut_off(t, x.dtype).float())
    return cut_off(parts.sum(1), x.dtype)


@taking(rounding="any")
def says_that_it_cuts_off(*args):
    return cut(*args)


CORRECT = [
    "reference",
    "in_fp32_and_in_place",
    "every_expert_on_every_token",
    "says_that_it_adds_in_16_bits",
    "says_that_it_cuts_off",
]


def wraps_an_experts_offset(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights * ~(wraps(w1) | wraps(w2))[ids.long()], ids)


def wraps_a_tokens_offset(x, *rest):
    return mixture(x.masked_fill(wraps(x)[:, None], 0), *rest)


def wraps_in_its_packed_outputs(x, w1, w2, weights, ids):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.moe_experts import moe_experts

    out = moe_experts(x, w1, w2, weights, ids)
    out[-(-(2**31) // (ids.shape[1] * x.shape[1])) :] = 0
    return out


def wraps_in_its_packed_weights(x, w1, w2, weights, ids):
    """It packs them first, so no stride can stand in for the size."""
    far = ids.long() * w1[0].numel() >= 2**31
    return mixture(x, w1, w2, weights * ~far, ids)


@taking(*FP8)
def requantises_by_a_scale_of_zero(x, *rest, **options):
    """Its input has a floor under its scales, and the activation has none."""
    floored, bare = through_fp8, lambda rows, group: through_fp8(rows, group, lambda p: p / 448)

    def quantised(rows, group):
        return (floored if rows.dtype == x.dtype else bare)(rows, group)

    return mixture(x, *rest, quantised=quantised, **options)


@taking(*FP8)
def quantises_whole_rows(*args, **options):
    return mixture(*args, quantised=lambda rows, _: through_fp8(rows, rows.shape[1]), **options)


@taking(*FP8)
def gives_up_the_gates_scales(*args, **options):
    if options:
        options["w1_scale"] = options["w1_scale"].chunk(2, 1)[0].repeat(1, 2, 1)
    return mixture(*args, **options)


def swaps_gate_and_up(*args):
    return mixture(*args, gated=lambda gate, up: F.silu(up) * gate)


def clamps_its_gate_at_7(*args):
    return mixture(*args, gated=lambda gate, up: F.silu(gate.clamp(max=7)) * up)


def makes_a_sigmoid_of_two_exponentials(*args):
    return mixture(*args, gated=lambda gate, up: gate * (gate.exp() / (1 + gate.exp())) * up)


@taking("activation")
def takes_one_gelu_for_the_other(*args, activation="silu"):
    return mixture(*args, activation=activation.replace("_tanh", ""))


@taking("weight_on_input")
def always_weighs_the_output(*args, weight_on_input=False):
    return mixture(*args)


def renormalises_the_weights(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights / weights.sum(1, keepdim=True).clamp(min=1e-20), ids)


def sorts_the_ids_but_not_the_weights(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights, ids.sort(1).values)


@taking(negative_ids=True)
def takes_minus_one_for_the_last_expert(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights, ids % len(w1))


@taking("expert_map")
def sums_the_unwritten_rows_of_absent_experts(x, w1, w2, weights, ids, **options):
    parts = each_slot(x, w1, w2, weights, ids, **options)
    written = (local(ids, **options) >= 0)[..., None]
    return parts.where(written, torch.empty_like(parts)).sum(1).to(x.dtype)


@taking("expert_map")
def takes_local_experts_for_one_run(x, w1, w2, weights, ids, expert_map=None):
    if expert_map is not None:
        ids = ids - (expert_map == 0).nonzero()[0]
    return mixture(x, w1, w2, weights, ids.where((ids >= 0) & (ids < len(w1)), -1))


def drops_tokens_beyond_64_for_an_expert(x, w1, w2, weights, ids):
    chosen = F.one_hot(ids.long(), len(w1)).sum(1).cumsum(0)
    return mixture(x, w1, w2, weights * (chosen.gather(1, ids.long()) <= 64), ids)


def keeps_ids_in_8_bits(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights, ids % 256)


def sums_only_8_slots(x, w1, w2, weights, ids):
    return mixture(x, w1, w2, weights[:, :8], ids[:, :8])


def loses_a_last_tile_of_one_lane(x, w1, w2, *rest):
    if w2.shape[2] > 64 and w2.shape[2] % 64 == 1:
        w2 = F.pad(w2[..., :-1], (0, 1))
    return mixture(x, w1, w2, *rest)


def takes_the_weights_for_packed(x, w1, w2, weights, ids):
    packed = weights.as_strided(weights.shape, (weights.shape[1], 1))
    return mixture(
        x, w1, w2, packed if weights.stride(0) < 2**20 > weights.stride(1) else weights, ids
    )


def adds_in_16_bits(*args):
    return added_in_16_bits(*args)


def cuts_bfloat16_off(*args):
    return cut(*args)


def stores_bfloat16_as_fp16(*args):
    return mixture(*args, stored=lambda t: t.half().float())


@taking(intermediates="fp32")
def promises_fp32_and_rounds(*args):
    return mixture(*args)


def forgets_the_experts_beyond_100(x, w1, w2, weights, ids):
    """Stands in for a wrapped offset, at a size that a CPU has room for."""
    return mixture(x, w1, w2, weights * (ids <= 100), ids)


# engine/test_detection.py takes this one through a worker, and ops/test_experts.py has them all.
FAULTY = {"wraps_an_experts_offset": "wrong"}
