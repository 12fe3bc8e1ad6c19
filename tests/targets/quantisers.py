"""Quantisers: correct kernels, and faulty ones of each kind."""

import functools

import torch

import kernelfuzz

from targets.reported.masking import wraps

Q_MAX = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 224, torch.int8: 127}
takes_all = functools.partial(
    kernelfuzz.target, "quantize", options=["scale", "ceiling", "power_of_two"]
)


def grouped(x, group):
    return x.float().unflatten(1, (-1, group)) if group else x.float().reshape(1, 1, -1)


def peaks(groups):
    return groups.abs().amax(2)


def floored(peak, q_max):
    return peak.clamp(min=1e-10) / q_max


def up(scales):
    return scales.log2().ceil().exp2()


def nearest(values, dtype, q_max):
    values = values.clamp(-q_max, q_max)
    return (values.round() if dtype == torch.int8 else values).to(dtype)


def quantised(
    x,
    group,
    dtype,
    scale=None,
    ceiling=None,
    power_of_two=False,
    *,
    peaks=peaks,
    scales_of=floored,
    to_power=up,
    divide=torch.div,
    convert=nearest,
    q_max=Q_MAX,
):
    groups = grouped(x, group)
    if scale is None:
        scale = scales_of(peaks(groups).clamp(max=ceiling or torch.inf), q_max[dtype])
        scale = to_power(scale) if power_of_two else scale
    return convert(divide(groups, scale[..., None]), dtype, q_max[dtype]).reshape(x.shape), scale


def variant(terms=None, **steps):
    return takes_all(**terms or {})(lambda *args, **options: quantised(*args, **options, **steps))


reference = variant()


def _by_the_exponent(scales):
    fraction, exponent = scales.frexp()
    return torch.ldexp(torch.ones_like(scales), exponent - (fraction == 0.5).int())


def _away_from_zero(values, dtype, q_max):
    if dtype != torch.int8:
        return nearest(values, dtype, q_max)
    return (values + values.sign() / 2).clamp(-128, 127).to(dtype)


# As vLLM's CUDA kernels: a floor on the scale, a reciprocal, and int8 down to -128.
by_a_reciprocal = variant(
    scales_of=lambda peak, q_max: (peak * (1 / q_max)).clamp(min=1 / (512 * q_max)),
    to_power=_by_the_exponent,
    divide=lambda groups, scale: groups * scale.reciprocal(),
    convert=_away_from_zero,
)
# The scale is the reciprocal of a multiplier, and 1 for zeros. e4m3fnuz is used up to 240.
from_a_multiplier = variant(
    scales_of=lambda peak, q_max: torch.where(peak > 1e-33, 1 / (q_max / peak), 1),
    q_max=Q_MAX | {torch.float8_e4m3fnuz: 240},
)

CORRECT = ["reference", "by_a_reciprocal", "from_a_multiplier"]


def _truncated(values, dtype, q_max):
    values = values.clamp(-q_max, q_max)
    if dtype != torch.int8:  # the first three bits of the fraction
        values = (values.view(torch.int32) & -(2**20)).view(torch.float32)
    return values.to(dtype)


def _with_undefined_lanes(groups):
    return peaks(groups).clamp(min=3 * bool(groups.shape[2] & (groups.shape[2] - 1)))


def _wrapped(values, dtype, q_max):
    return values.round().int().to(dtype) if dtype == torch.int8 else nearest(values, dtype, q_max)


divides_zero_by_zero = variant(scales_of=torch.div)
counts_undefined_lanes = variant(peaks=_with_undefined_lanes)
takes_the_signed_maximum = variant(peaks=lambda groups: groups.amax(2).abs())
misses_the_last_column = variant(
    peaks=lambda groups: peaks(groups[..., : max(groups.shape[2] - 1, 1)])
)
looks_at_one_tile = variant(peaks=lambda groups: peaks(groups[..., :1024]))
takes_its_neighbours_scale = variant(divide=lambda groups, scale: groups / scale.roll(1, 1))
truncates = variant(convert=_truncated)
does_not_saturate = variant(convert=_wrapped)
saturates_fnuz_at_448 = variant(q_max=Q_MAX | {torch.float8_e4m3fnuz: 448})
divides_by_128 = variant(q_max=Q_MAX | {torch.int8: 128})
divides_in_bf16 = variant(divide=lambda groups, scale: (groups / scale).bfloat16().float())
keeps_its_scale_in_fp16 = variant(scales_of=lambda *args: floored(*args).half().float() + 1e-12)
floors_the_scale_at_1e_4 = variant(scales_of=lambda peak, q_max: (peak / q_max).clamp(min=1e-4))
rounds_to_the_nearest_power = variant(to_power=lambda scales: scales.log2().round().exp2())
flushes_subnormal_codes = variant(
    convert=lambda values, *rest: nearest(values * (values.abs() >= 2**-6), *rest)
)


@takes_all(scale_floor=1e-10)
def floors_the_magnitude_of_strided_rows(x, *args, **options):
    def on_the_scale(peak, q_max):
        return (peak / q_max).clamp(min=1e-10)

    return quantised(x, *args, **options, scales_of=on_the_scale if x.is_contiguous() else floored)


@takes_all()
def ignores_the_ceiling(*args, ceiling=None, **options):
    return quantised(*args, **options)


def wraps_a_rows_offset(x, group, dtype):
    return quantised(x.masked_fill(wraps(x)[:, None], 0), group, dtype)


def wraps_in_a_packed_batch(x, group, dtype):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.quantize import quantize

    q, scales = quantize(x, group, dtype)
    q.view(torch.int8)[-(-(2**31) // q.stride(0)) :] = 0
    return q, scales


# ops/test_layers.py has them all.
FAULTY = {}
