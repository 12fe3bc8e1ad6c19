"""vLLM's tests of its quantisers, its norm, its activations and its RoPE."""

from itertools import product

import torch
from scoring.upstream.bench import close

from targets.activations import gated
from targets.norms import normalised
from targets.quantisers import quantised
from targets.rotations import rotate

_HALVES = (torch.float16, torch.bfloat16)


def quantize(bench):
    """Every input is positive."""
    for tokens, width in bench.shapes((1, 7, 83, 4096), (16, 67, 768, 5137, 8193)):
        x = torch.rand(tokens, width, dtype=torch.bfloat16) * 1000
        static = torch.tensor([[[0.1]], [[2.1]]]) if "scale" in bench.contract.options else ()
        for group, options in [(width, {}), *((None, {"scale": scale}) for scale in static)]:
            due, due_scales = quantised(x, group, torch.int8, **options)
            q, scales = bench.target(x, group, torch.int8, **options)
            close(q, due, 0, 1)
            close(scales, due_scales, 1.3e-6, 1e-5)
    for (tokens, width), group in product(bench.shapes((7, 2050), (512, 4096)), (64, 128, 512)):
        args = torch.rand(tokens, width, dtype=torch.bfloat16), group, torch.float8_e4m3fn
        (due, due_scales), (q, scales) = quantised(*args), bench.target(*args)
        close(q, due, 0.15, 1e-8)
        close(scales, due_scales, 1e-5, 1e-8)


def rms_norm(bench):
    sizes = bench.shapes((7, 83, 4096), (8, 768, 769, 5120, 5125, 8192), weight=4)
    for (tokens, width), dtype, stride in product(sizes, _HALVES, (1, 2)):
        weight = torch.normal(1, 0.1, (width,)).to(dtype)
        both = (torch.randn(2, tokens, stride * width) / (2 * width)).to(dtype)
        x, residual = both[..., :width]
        close(bench.target(x.clone(), weight, 1e-6), normalised(x, weight, 1e-6), 1e-2, 1e-2)
        if "residual" in bench.contract.options:
            dues = normalised(x, weight, 1e-6, residual.clone())
            for pair in zip(bench.target(x, weight, 1e-6, residual=residual), dues, strict=True):
                close(*pair, 1e-2, 1e-2)
    if "weight_offset" in bench.contract.options:
        args = torch.randn(32, 1024).bfloat16(), (torch.randn(1024) / 10).bfloat16(), 1e-6
        due = normalised(*args, weight_offset=1.0)
        close(bench.target(*args, weight_offset=1.0), due, 1e-2, 1e-2)


def act_and_mul(bench):
    """vLLM asks for the very bits of torch's plain activations, which a more exact kernel lacks.
    So those get the tolerance of its clamped ones."""
    calls = [(name, {}, 1) for name in ("silu", "gelu", "gelu_tanh")]
    if "limit" in bench.contract.options:
        calls.append(("silu", {"limit": 7.0, "alpha": 1.702, "beta": 1.0, "interleaved": True}, 1))
        calls += [("silu", {"limit": limit}, 2 * limit) for limit in (3.0, 7.0, 15.0)]
    sizes = bench.shapes((7, 83, 2048), (512, 13824), weight=4)
    for (tokens, width), (dtype, rtol) in product(sizes, zip(_HALVES, (2e-3, 2e-2), strict=True)):
        for activation, options, spread in calls:
            x = torch.randn(tokens, 2 * width, dtype=dtype) * spread
            due = gated(x, activation, **options)
            close(bench.target(x, activation, **options), due, rtol, 1e-3)


def rope(bench):
    kinds = product((64, 80, 112, 120, 256), (None, 32), (True, False))
    for (size, part, neox), (dtype, rtol) in product(
        kinds, zip(_HALVES, (1e-3, 1.6e-2), strict=True)
    ):
        half = (part or size) // 2
        angles = torch.arange(8192)[:, None] * 1e4 ** -(torch.arange(half) / half)
        table = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
        for tokens, _ in bench.shapes((55, 40960), (17 * size,), weight=4):
            heads = torch.randn(2, tokens, 17, size, dtype=dtype)
            dues, rest = heads.clone(), (torch.randint(8192, (tokens,)), table, neox)
            rotate(*dues, *rest)
            bench.target(*heads, *rest)
            close(heads, dues, rtol, 1e-3)
