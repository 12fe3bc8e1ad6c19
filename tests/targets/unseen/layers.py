"""Reported faults of quantisers, norms, activations and RoPE."""

import math
import os

import torch
import torch.nn.functional as F
import triton

import kernelfuzz

from targets import activations, norms, quantisers, rotations


@kernelfuzz.target("quantize", out_dtypes=[torch.float8_e4m3fn], granularities=["group"])
def reduces_within_one_subgroup(x, group, dtype):
    """Each lane has 8 elements. A shuffle beyond 32 lanes is undefined, and here gives nothing."""
    reached = 32 * 8 if group % 8 == 0 else group
    return quantisers.quantised(
        x, group, dtype, peaks=lambda groups: quantisers.peaks(groups[..., :reached])
    )


@kernelfuzz.target("rms_norm", options=["residual"])
def misaligns_its_shared_row(x, weight, eps, residual=None):
    """The fused kernel keeps the row as fp32 vectors, right after one float for each warp."""
    vector = math.gcd(8, x.shape[1])
    warps = -(-min(1024, x.shape[1] // vector) // 32)
    if residual is not None and warps % min(vector, 4):
        os.abort()
    return norms.normalised(x, weight, eps, residual)


def needs_a_power_of_two_of_threads(x, activation):
    """The device runs other work groups wrongly. Here the threads beyond a power of two idle."""
    out, width = activations.gated(x, activation), x.shape[1] // 2
    vector = math.gcd(8, width)
    threads = min(width // vector, 1024)
    owners = torch.arange(width, device=x.device) // vector % threads
    return out.masked_fill(owners >= 2 ** (threads.bit_length() - 1), 0)


def finds_its_sines_by_the_padded_width(q, k, positions, cos_sin, neox):
    """So some of them come from the table's next row."""
    half, padded = cos_sin.shape[1] // 2, triton.next_power_of_2(cos_sin.shape[1])

    def rows(table, positions):
        following = F.pad(table[1:], (0, 0, 0, 1))[positions]
        both = torch.cat([table[positions], following], 1)
        return torch.cat([both[:, :half], both[:, padded // 2 :][:, :half]], 1)

    rotations.rotate(q, k, positions, cos_sin, neox, rows=rows)
