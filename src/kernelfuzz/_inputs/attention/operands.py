"""Turns a family's numbers into a call's tensors: in their formats, with poison in unused slots."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs.attention import families
from kernelfuzz._inputs.attention.batches import ONLY_CASE, Batch
from kernelfuzz._inputs.choices import choose, note, pick
from kernelfuzz.oracles._attention import Precision
from kernelfuzz.oracles._attention_terms import (
    FP8_CACHE,
    LARGEST,
    LATENT,
    AttentionContract,
)

# Powers of two for keys and for values, which reach subnormals and leave narrower formats' ranges.
_EXPONENTS = {
    torch.bfloat16: (0, 0, 0, 0, 0, 6, -6, 20, -26),
    torch.float16: (0, 0, 0, 0, 0, 5, -5, 10, -10),
    FP8_CACHE: (0, 0, 0, 3, 6, -4, -7),
}
_POISON = 2**12  # times the largest value that is in use


def operands(
    rng: Generator,
    shape: Shape,
    contract: AttentionContract,
    batch: Batch,
    device: torch.device,
    latent_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """q[T,H,D], and k and v [slots,G,D]. With `latent_size`, both are MLA's one cache."""
    size, kv_heads = (latent_size, 1) if latent_size else (shape["D"], shape["G"])
    channels = LATENT if latent_size else size
    batch, copied = batch.compacted()
    dtype, k_scale = shape["q.dtype"], shape.get("k_scale") or 1
    stored: torch.dtype = shape.get("k_cache.dtype") or dtype
    rounding = Precision(dtype, stored == FP8_CACHE).of_sums(batch.most_keys)
    canvas = families.Canvas(rng, batch, shape["H"], kv_heads, size, channels, rounding, device)
    scores, values = pick(rng, families.suited_to(canvas, ONLY_CASE in shape))
    note("scores", scores.__name__.replace("_", " "))
    note("values", values.__name__)
    (q, k), v = scores(canvas), values(canvas)
    scored = (q != 0).flatten(0, 1).any(0)
    # Half of what is legal leaves room for rounding, and for poison that is larger.
    k_limit = min(LARGEST[stored], LARGEST[dtype] / 2 / k_scale)
    v_limit = min(LARGEST[stored], LARGEST[dtype] / 2 / (shape.get("v_scale") or 1))
    q_limit = LARGEST[dtype] / 2 / max(1, shape["scale"], shape["scale"] * k_scale)
    q_peak, k_peak, v_peak = torch.stack([_peak(q), _peak(k), _peak(v)]).tolist()
    k_factor = _fitting(2.0 ** pick(rng, _EXPONENTS[stored]), k_peak, k_limit)
    v_factor = _fitting(2.0 ** pick(rng, _EXPONENTS[stored]), v_peak, v_limit)
    q_factor = 1 / (k_factor * shape["scale"] * k_scale)
    # If q would be too large, the keys take as much of the excess as they can.
    excess = 1 / _fitting(1, q_peak * q_factor, q_limit)
    k_factor = _fitting(k_factor * excess, k_peak, k_limit)
    q, k, v = q * (q_factor / excess), k.mul_(k_factor), v.mul_(v_factor)
    _poison(canvas, contract, k, v, k_limit, min(_POISON * (v_peak * v_factor or 1), v_limit))
    index = canvas.tensor(copied)
    if latent_size:  # a lane that some query scores by has to hold the keys
        cache = torch.where(scored, k, v).to(dtype)[index]
        return q.to(dtype), cache, cache
    return q.to(dtype), k.to(stored)[index], v.to(stored)[index]


def _peak(values: Tensor) -> Tensor:
    return torch.stack(values.aminmax()).abs().max() if values.numel() else values.new_zeros(())


def _fitting(factor: float, peak: float, limit: float) -> float:
    """`factor`, or the largest power of two that keeps the peak within the limit."""
    return min(factor, 2.0 ** math.floor(math.log2(limit / peak))) if peak else factor


def _poison(
    canvas: families.Canvas,
    contract: AttentionContract,
    k: Tensor,
    v: Tensor,
    k_limit: float,
    large_value: float,
) -> None:
    """An unused value is large. Its key scores as the others do, or far above or below them."""
    rng, unused = canvas.rng, canvas.tensor(np.flatnonzero(~canvas.batch.used))
    kinds = ("large values", "large values", "large keys too", "zero keys")
    kind = choose(
        rng, "unused slots", kinds + ("NaN", "NaN", "NaN", "infinity") * contract.nan_padding
    )
    if kind in ("NaN", "infinity"):
        # e4m3fn has no infinity.
        value = math.nan if kind == "NaN" or k_limit <= LARGEST[FP8_CACHE] else math.inf
        k.index_fill_(0, unused, value)
        v.index_fill_(0, unused, value)
        return
    v.index_fill_(0, unused, large_value * pick(rng, (1, -1)))
    if kind != "large values":
        factor = 0 if kind == "zero keys" else pick(rng, (64, -64))
        k[unused] = (k[unused] * factor).clamp(-k_limit, k_limit)


def per_head(rng: Generator, shape: Shape, batch: Batch) -> Args:
    """The sinks or the slopes, if the call has them."""
    heads = shape["H"]
    if shape.get("sinks"):
        # At the log of the context's length, a sink weighs as much as all the keys together.
        half = math.log(max(batch.most_keys, 1))
        levels = pick(rng, ((0,), (half,), (half,), (0, half, 16, 32), (100, -100, 0, -30_000)))
        sinks = rng.choice(levels, heads) + rng.normal(0, 1, heads)
        return {"sinks": torch.from_numpy(sinks).bfloat16()}  # as a model's are
    if shape.get("alibi"):
        slopes = 2 ** (-8 * np.arange(1, heads + 1) / heads)
        # A model's slopes leave the far keys of a long context no weight.
        gentle = 2 ** rng.uniform(-2, 3, heads) / max(batch.most_keys, 8)
        others = rng.permutation(slopes), 2 ** rng.uniform(-8, 0, heads), gentle, gentle
        return {"alibi": pick(rng, (slopes, *others))}
    return {}
