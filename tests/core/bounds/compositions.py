"""Random programs, each evaluated as a reference would and in ways that kernels do.

A step is written twice: as a reference has it, and in fp32 as a kernel might, with another order
of summation, fast functions and fused products.
"""

import math
import random

import torch
import torch.nn.functional as F
from core.bounds.hostile import DTYPES, drawer

from kernelfuzz._core.bounds.derive import derive

LOG2E = math.log2(math.e)
FP8 = torch.float8_e4m3fn


def flush(x):
    return x.where(~(x.abs() < 2.0**-126), 0)


def off(x, ulps=1):
    """The result of an approximate instruction."""
    return x * (1 + ulps * 2.0**-23)


def fma(a, b, c):
    return (a.double() * b + c).float()


def exp(x):
    return flush(off(torch.exp2(x * LOG2E)))


def log(x):
    return torch.log2(x) * math.log(2) + 2.0**-22


def divide(a, b):
    """The approximate reciprocal is exact for a power of two."""
    return a * flush(torch.where(b.frexp().mantissa.abs() == 0.5, 1 / b, off(1 / b, -1)))


def sigmoid(x):
    return divide(1, 1 + exp(-x))


def tanh(x):
    return 2 * sigmoid(2 * x) - 1


def total(x):
    """One term after another, from the last."""
    result = torch.zeros_like(x[..., :1])
    for term in reversed(x.split(1, -1)):
        result = flush(result + term)
    return result


def dot(a, b):
    """As a tensor core: exact products, and a running sum that is truncated."""
    result = a.new_zeros(a.shape[0], b.shape[1])
    for k in range(a.shape[1]):
        wide = result.double() + a[:, k, None].double() * b[k]
        result = (wide.view(torch.int64) & -(2**29)).view(torch.float64).float()
    return result


def online(x):
    """The maximum and the sum of weights, from blocks of three scores, in base 2."""
    peak, weight = torch.full_like(x[:, :1], -math.inf), 0
    for block in x.split(3, -1):
        new = torch.maximum(peak, block.amax(-1, keepdim=True) * LOG2E)
        weight = weight * off(torch.exp2(peak - new)) + total(torch.exp2(fma(block, LOG2E, -new)))
        peak = new
    return peak, weight


def softmax(x):
    peak, weight = online(x)
    return divide(flush(torch.exp2(x * LOG2E - peak)), weight)


def logsumexp(x):
    peak, weight = online(x)
    return peak * math.log(2) + log(weight)


def welford(x):
    mean = squares = 0
    for count, term in enumerate(x.split(1, -1), 1):
        step = term - mean
        mean = mean + step / count
        squares = squares + step * (term - mean)
    return mean, squares / x.shape[-1]


def layer_norm(x, weight):
    mean, variance = welford(x)
    scale = off(torch.rsqrt(variance + 1e-5), 2)
    return fma(x, scale, -mean * scale) * weight[0]


def written_out_softmax(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def causal(x):
    return x.masked_fill(torch.ones_like(x).triu(1).bool(), -math.inf)


def peak(x):
    return x.abs().amax(-1, keepdim=True).clamp(min=0.125)


def turn(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def overwrite(x, y):
    x = x.clone()
    x[:, ::2] = y[:, 1::2]
    return x


def rows(x):
    return torch.arange(len(x)) // 2


def same(function):
    return function, function


STEPS = {
    "add": same(lambda x, y: x + y),
    "sub": same(lambda x, y: x - y),
    "mul": same(lambda x, y: x * y),
    "fma": (lambda x, y: x * y + x, lambda x, y: fma(x, y, x)),
    "div": (lambda x, y: x / y, divide),
    "scale": (lambda x, y: x / 3, lambda x, y: x * (1 / 3)),
    "half": same(lambda x, y: x * 0.5),
    "shift": same(lambda x, y: x + 0.1),
    "cube": (lambda x, y: x**3, lambda x, y: x * x * x),
    "exp": (lambda x, y: x.exp(), lambda x, y: exp(x)),
    "log": (lambda x, y: x.abs().log(), lambda x, y: log(x.abs())),
    "sqrt": (lambda x, y: x.abs().sqrt(), lambda x, y: off(x.abs().sqrt(), 2)),
    "rsqrt": (lambda x, y: x.abs().rsqrt(), lambda x, y: divide(1, x.abs().sqrt())),
    "sin": (lambda x, y: x.sin(), lambda x, y: ((x / math.tau).double() * math.tau).sin().float()),
    "tanh": (lambda x, y: x.tanh(), lambda x, y: tanh(x)),
    "sigmoid": (lambda x, y: x.sigmoid(), lambda x, y: sigmoid(x)),
    "silu": (lambda x, y: F.silu(x), lambda x, y: divide(x, 1 + exp(-x))),
    "gelu": (lambda x, y: F.gelu(x), lambda x, y: x / 2 * (1 + torch.erf(x * 0.5**0.5))),
    "gelu_tanh": (
        lambda x, y: F.gelu(x, approximate="tanh"),
        lambda x, y: x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)),
    ),
    "softplus": (lambda x, y: F.softplus(x), lambda x, y: x.where(x > 20, log(1 + exp(x)))),
    "relu": same(lambda x, y: x.relu()),
    "clamp": same(lambda x, y: x.clamp(-0.7, 3)),
    "where": same(lambda x, y: torch.where(x > y, x, -y)),
    "round": same(lambda x, y: x.round()),
    "floor": same(lambda x, y: x.floor()),
    "fp8": same(lambda x, y: x.clamp(-448, 448).to(FP8).to(x.dtype)),
    "int8": same(lambda x, y: x.clamp(-128, 127).to(torch.int8).to(x.dtype)),
    "by_peak": (lambda x, y: x / peak(x), lambda x, y: divide(x, peak(x))),
    "minus_max": same(lambda x, y: x - x.amax(-1, keepdim=True)),
    "sort": same(lambda x, y: x.sort().values),
    "at_argmax": same(lambda x, y: y.gather(1, x.argmax(1, keepdim=True)).expand_as(x)),
    "turn": same(lambda x, y: turn(x)),
    "overwrite": same(overwrite),
    "sum": (lambda x, y: x.sum(-1, keepdim=True) * y, lambda x, y: total(x) * y),
    "centre": (lambda x, y: x - x.mean(-1, True), lambda x, y: x - total(x / x.shape[-1])),
    "cumsum": same(lambda x, y: x.cumsum(-1)),
    "index_add": (
        lambda x, y: x.index_add(0, rows(x), y),
        lambda x, y: x.index_add(0, rows(x).flip(0), y.flip(0)),
    ),
    "softmax": (lambda x, y: x.softmax(-1), lambda x, y: softmax(x)),
    "masked_softmax": (lambda x, y: causal(x).softmax(-1), lambda x, y: softmax(causal(x))),
    "written_out_softmax": (lambda x, y: written_out_softmax(x), lambda x, y: softmax(x)),
    "log_softmax": (lambda x, y: x.log_softmax(-1), lambda x, y: x - logsumexp(x)),
    "logsumexp": (lambda x, y: x.logsumexp(-1, True) + y, lambda x, y: logsumexp(x) + y),
    "rms_norm": (
        lambda x, y: F.rms_norm(x, x.shape[-1:], y[0], 1e-6),
        lambda x, y: x * divide(y[0], (total(x * x) / x.shape[-1] + 1e-6).sqrt()),
    ),
    "layer_norm": (lambda x, y: F.layer_norm(x, x.shape[-1:], y[0]), layer_norm),
    "matmul": (lambda x, y: x @ y.T @ y, lambda x, y: dot(dot(x, y.T), y)),
    "attention": (
        lambda x, y: F.scaled_dot_product_attention(x[None], y[None], y[None], scale=0.3)[0],
        lambda x, y: dot(softmax(dot(x * 0.3, y.T)), y),
    ),
    "regroup": (lambda x, y: x + y - x.flip(1) + 1, lambda x, y: x + 1 + (y - x.flip(1))),
}


def program(chance, dtype):
    """Each step has a name, the positions of its two operands, and the dtype that it works in."""
    return [
        (
            chance.choice(list(STEPS)),
            count + 1 if chance.random() < 0.8 else chance.randrange(count + 2),
            chance.randrange(count + 2),
            chance.choice([dtype, dtype, torch.float32, torch.float64]),
        )
        for count in range(chance.randint(1, 6))
    ]


def as_written(steps, x, y):
    values = [x, y]
    for name, first, second, dtype in steps:
        values.append(STEPS[name][0](values[first].to(dtype), values[second].to(dtype)))
    return values[-1].to(x.dtype)


def in_float64(steps, x, y):
    return as_written([(*step[:3], torch.float64) for step in steps], x, y)


def as_kernel(steps, x, y, way, rounds):
    """In fp32, with the reference's roundings where `rounds()` says so."""

    def stored(value, dtype):
        return value.to(dtype).float() if rounds() else value

    values = [x.float(), y.float()]
    for name, first, second, dtype in steps:
        result = STEPS[name][way](stored(values[first], dtype), stored(values[second], dtype))
        values.append(stored(result, dtype))
    return values[-1].to(x.dtype)


def check(seed):
    """The bound of one random program, and a line for each evaluation that falls outside it."""
    chance = random.Random(seed)
    dtype = DTYPES[seed % len(DTYPES)]
    draw, shape = drawer(chance, dtype), (chance.choice([1, 3, 5]), chance.choice([2, 6, 20]))
    steps, x, y = program(chance, dtype), draw(*shape), draw(*shape)
    bound = derive(as_written, (steps, x, y), {}).returned
    outputs = {
        "as written": as_written(steps, x, y),
        "in float64": in_float64(steps, x, y),
        "fused": as_kernel(steps, x, y, 0, lambda: False),
        "reordered": as_kernel(steps, x, y, 1, lambda: True),
        "reordered and partly fused": as_kernel(steps, x, y, 1, lambda: chance.random() < 0.5),
    }
    alarms = [
        f"seed {seed}, {dtype}, {way}: {output[wrong][0].item()} is outside "
        f"[{bound.low[wrong][0].item()}, {bound.high[wrong][0].item()}] after {steps}"
        for way, output in outputs.items()
        if (wrong := bound.outside(output)).any()
    ]
    return bound, alarms
