"""References in the style of the inference libraries' tests, each with a maker of arguments.

A maker takes `draw`, which gives a tensor of a shape, a number of rows and an even width.
"""

import math

import torch
import torch.nn.functional as F

FP8 = torch.float8_e4m3fn
REFERENCES = {}


def reference(maker):
    def register(function):
        REFERENCES[function.__name__] = function, maker
        return function

    return register


def one(draw, rows, width):
    return (draw(rows, width),)


def weighted(draw, rows, width):
    return draw(rows, width), draw(width)


def affine(draw, rows, width):
    return draw(rows, width), draw(width), draw(width)


def gated(draw, rows, width):
    return (draw(rows, 2 * width),)


def heads(draw, rows, width):
    return draw(1, 2, rows, 32), draw(1, 2, width, 32), draw(1, 2, width, 32)


def rotations(draw, rows, width):
    x = draw(rows, 2, width)
    angles = torch.arange(64.0)[:, None] * 1e4 ** -(torch.arange(0, width, 2) / width)
    table = torch.cat([angles.cos(), angles.sin()], -1).to(x)
    return x, torch.arange(rows, device=x.device) * 7 % 64, table


def labelled(draw, rows, width):
    logits = draw(rows, width)
    return logits, torch.arange(rows, device=logits.device) * 5 % width


@reference(weighted)
def rms_norm(x, weight, eps=1e-6):
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    return wide.to(x.dtype) * weight


@reference(lambda draw, rows, width: (draw(rows, width), draw(rows, width), draw(width)))
def add_rms_norm(x, residual, weight):
    wide = x.float() + residual.float()
    residual.copy_(wide)
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
    return (wide * (1 + weight.float())).to(x.dtype)


@reference(affine)
def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@reference(weighted)
def fused_rms_norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


@reference(lambda draw, rows, width: (draw(rows, 4, width), draw(4), draw(4)))
def group_norm(x, weight, bias):
    return F.group_norm(x.float(), 2, weight.float(), bias.float()).to(x.dtype)


@reference(one)
def l2_norm(x):
    return F.normalize(x.float(), dim=-1, eps=1e-6).to(x.dtype)


@reference(gated)
def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@reference(gated)
def geglu(x):
    gate, up = x.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up, F.gelu(gate) * up


@reference(gated)
def clamped_swiglu(x):
    gate, up = x[:, ::2].clamp(max=7.0), x[:, 1::2].clamp(-7.0, 7.0)
    return (up + 1) * (gate * torch.sigmoid(gate * 1.702))


@reference(weighted)
def decay_gate(x, log_rate):
    return -log_rate.float().clamp(max=5).exp() * F.softplus(x.float())


@reference(one)
def soft_cap(x):
    return torch.tanh(x / 30.0) * 30.0


@reference(one)
def softmax(x):
    return x.softmax(-1)


@reference(one)
def written_out_softmax(x):
    scores = x.float() * 0.3
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True), scores.logsumexp(-1)


@reference(labelled)
def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, ignore_index=0, reduction="none")


@reference(lambda draw, rows, width: (draw(rows, width), draw(rows, width)))
def kl_divergence(student, teacher):
    logs = [each.float().log_softmax(-1) for each in (student, teacher)]
    return F.kl_div(*logs, log_target=True, reduction="batchmean")


@reference(rotations)
def rope(x, positions, table):
    cos, sin = table.index_select(0, positions).unsqueeze(1).chunk(2, -1)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@reference(rotations)
def complex_rope(x, positions, table):
    width = x.shape[-1]
    rates = 1.0 / 1e4 ** (torch.arange(0, width, 2, device=x.device).float() / width)
    angles = torch.outer(positions.float(), rates)
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(2).type_as(x)


@reference(one)
def quantise_fp8(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


@reference(one)
def quantise_ue8m0(x):
    peak = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-4)
    scale = torch.exp2(torch.ceil(torch.log2(peak / 448)))
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


@reference(weighted)
def rms_norm_int8(x, weight):
    normed = rms_norm(x, weight).float()
    scale = normed.abs().max(-1, keepdim=True).values.clamp(min=1e-10) / 127
    return (normed / scale).round().clamp(-128, 127).to(torch.int8), scale


@reference(lambda draw, rows, width: (draw(rows, width), draw(24, width), draw(24)))
def linear(x, weight, bias):
    return F.linear(x, weight, bias)


@reference(lambda draw, rows, width: (draw(rows, width), draw(width, 24)))
def gemm(a, b):
    return a @ b


@reference(heads)
def attention(query, key, value):
    scores = torch.einsum("bhqd,bhkd->bhqk", query, key).float() * query.shape[-1] ** -0.5
    rows, columns = scores.shape[-2:]
    hidden = torch.ones(rows, columns, device=query.device).triu(max(columns - rows, 0) + 1)
    weights = scores.masked_fill(hidden.bool(), -math.inf).softmax(-1)
    return weights.to(value.dtype) @ value


@reference(heads)
def fused_attention(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@reference(lambda draw, rows, width: (draw(rows, 6, width), draw(6, 4), draw(6)))
def causal_conv(x, weight, bias):
    mixed = F.conv1d(x, weight.unsqueeze(1), bias, padding=3, groups=6)
    return F.silu(mixed[..., : x.shape[-1]])


@reference(one)
def route(logits):
    weights, experts = logits.float().softmax(-1).topk(2)
    return weights / weights.sum(-1, keepdim=True), experts, logits.argmax(-1)


@reference(one)
def running_sum(x):
    return x.float().cumsum(-1), x.float().var(-1), x.sum(-1), x.cumsum(-1), x.cumsum(0)
