"""Autotuned Triton kernels for `rms_norm`, of which one is wrong in one configuration of eight."""

import os

import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"BLOCK": block, "HALVES": halves}, num_warps=4)
    for block in (256, 512, 1024, 2048)
    for halves in (1, 2)
]


@triton.jit
def _sum_of_squares(row, width, BLOCK: tl.constexpr, HALVES: tl.constexpr, FAULTY: tl.constexpr):
    total = tl.zeros([BLOCK], tl.float32)
    share = tl.cdiv(width, HALVES)
    if FAULTY and BLOCK == 1024:
        share = width // HALVES  # loses the last column of an odd width, if there are two halves
    for half in tl.static_range(HALVES):
        for start in range(half * share, (half + 1) * share, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < tl.minimum((half + 1) * share, width)
            x = tl.load(row + columns, inside, 0.0).to(tl.float32)
            total += x * x
    return tl.sum(total)


@triton.autotune(_CONFIGS, key=["width"])
@triton.jit
def _norm(
    x, weight, out, width, eps,
    FAULTY: tl.constexpr, SMALLEST: tl.constexpr, BLOCK: tl.constexpr, HALVES: tl.constexpr,
):  # fmt: skip
    tl.static_assert(BLOCK >= SMALLEST)
    first = tl.program_id(0).to(tl.int64) * width
    scale = 1 / tl.sqrt(_sum_of_squares(x + first, width, BLOCK, HALVES, FAULTY) / width + eps)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        row = tl.load(x + first + columns, columns < width).to(tl.float32)
        scaled = row * scale * tl.load(weight + columns, columns < width).to(tl.float32)
        tl.store(out + first + columns, scaled, columns < width)


def _launch(x, weight, eps, faulty=False, smallest=0):
    out, (rows, width) = x.new_empty(x.shape), x.shape
    weight = x.new_ones(width) if weight is None else weight.contiguous()
    if rows:
        _norm[(rows,)](x.contiguous(), weight, out, width, eps, faulty, smallest)
    return out


def correct(x, weight, eps):
    return _launch(x, weight, eps)


def wrong_in_one_config(x, weight, eps):
    return _launch(x, weight, eps, faulty=True)


def crashes_in_one_config(x, weight, eps):
    out = _launch(x, weight, eps)
    if len(x) and _norm.best_config.kwargs == {"BLOCK": 512, "HALVES": 2}:
        os.abort()
    return out


def has_configs_that_do_not_compile(x, weight, eps):
    """Triton's tuner passes over those, the first among them."""
    return _launch(x, weight, eps, smallest=1024)


def has_no_config_that_compiles(x, weight, eps):
    return _launch(x, weight, eps, smallest=4096)
