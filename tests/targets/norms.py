"""RMSNorm: correct kernels, and faulty ones of each kind."""

import functools

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.reported.masking import wraps

takes_all = functools.partial(kernelfuzz.target, "rms_norm", options=["residual", "weight_offset"])


def truncated(values, dtype):
    """Towards zero."""
    near = values.to(dtype)
    return torch.where(near.abs() > values.abs(), near.nextafter(torch.zeros_like(near)), near)


def mean_square(s):
    return s.square().mean(1, keepdim=True)


def normalised(
    x,
    weight,
    eps,
    residual=None,
    weight_offset=0.0,
    *,
    mean=mean_square,
    factor=lambda mean, eps: (mean + eps).rsqrt(),
    gain=lambda weight, offset: weight.float() + offset,
    keep=torch.Tensor.to,
    store=torch.Tensor.to,
):
    s = x.float() if residual is None else x.float() + residual
    out = s * factor(mean(s), eps)
    out = store(out if weight is None else out * gain(weight, weight_offset), x.dtype)
    return out if residual is None else (out, residual.copy_(keep(s, x.dtype)))


def variant(terms=None, **steps):
    return takes_all(**terms or {})(lambda *args, **options: normalised(*args, **options, **steps))


reference = variant({"intermediates": "fp32"})


@takes_all()
def rounds_every_intermediate(x, weight, eps, residual=None, weight_offset=0.0):
    """As Llama's reference does. With a residual it works in place."""
    s = x if residual is None else residual.add_(x)
    out = F.rms_norm(s.float(), s.shape[1:], eps=eps).to(x.dtype)
    if weight is not None:
        out = (out.float() * weight + out.float() * weight_offset).to(x.dtype)
    return out if residual is None else (x.copy_(out), residual)


@takes_all()
def scales_the_stored_sum(x, weight, eps, residual=None, weight_offset=0.0):
    """Its mean is of the unrounded sum, in order. It applies the weight first, and divides."""
    s = x.float() if residual is None else x.float() + residual
    root = ((s * s).cumsum(1)[:, -1:] * (1 / x.shape[1]) + eps).sqrt()
    stored = x if residual is None else residual.copy_(s)
    out = (stored.float() * (1 if weight is None else weight.float() + weight_offset) / root).to(x)
    return out if residual is None else (out, residual)


CORRECT = ["reference", "rounds_every_intermediate", "scales_the_stored_sum"]


def _mean_of(columns, count=lambda width: width):
    return lambda s: columns(s).square().sum(1, keepdim=True) / count(s.shape[1])


has_eps_outside_the_root = variant(factor=lambda mean, eps: 1 / (mean.sqrt() + eps))
takes_the_larger_of_mean_and_eps = variant(factor=lambda mean, eps: mean.clamp(min=eps).rsqrt())
has_a_fixed_eps = variant(factor=lambda mean, eps: (mean + 1e-6).rsqrt())
rounds_its_factor = variant(factor=lambda mean, eps: (mean + eps).rsqrt().bfloat16())
squares_in_fp16 = variant(mean=lambda s: s.half().square().float().mean(1, keepdim=True))
loses_a_wide_rows_last_square = variant(mean=_mean_of(lambda s: s[:, : max(s.shape[1] - 1, 1024)]))
sums_whole_vectors_only = variant(mean=_mean_of(lambda s: s[:, : s.shape[1] // 8 * 8 or 8]))
divides_by_the_tile = variant(mean=_mean_of(torch.clone, lambda width: width + -width % 16))
divides_a_wide_row_by_one_less = variant(mean=_mean_of(torch.clone, lambda n: n - (n > 256)))
adds_the_offset_in_16_bits = variant(gain=torch.add)
ignores_the_offset = variant(gain=lambda weight, offset: weight)
truncates_the_residual = variant(keep=truncated)
truncates_its_output = variant(store=truncated)


@takes_all()
def returns_a_new_residual(x, weight, eps, residual=None, **options):
    return normalised(x, weight, eps, None if residual is None else residual.clone(), **options)


@takes_all()
def keeps_a_stale_register(x, weight, eps, residual=None, **options):
    """The last lanes of a wide row's residual get what was stored one vector before."""
    returned = normalised(x, weight, eps, residual, **options)
    if residual is not None and x.shape[1] > 512:
        residual[:, -2:] = residual[:, -10:-8].clone()
    return returned


def works_in_place_without_a_residual(x, weight, eps):
    return x.copy_(normalised(x, weight, eps))


def wraps_a_rows_offset(x, weight, eps):
    return normalised(x.masked_fill(wraps(x)[:, None], 0), weight, eps)


def wraps_in_a_packed_batch(x, weight, eps):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.rms_norm import rms_norm

    out = rms_norm(x, weight, eps)
    out[-(-(2**31) // out.stride(0)) :] = 0
    return out


# ops/test_layers.py has them all.
FAULTY = {}
