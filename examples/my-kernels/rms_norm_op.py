"""RMSNorm, which kernelfuzz does not ship: out = x / sqrt(mean(x²) + eps) · weight."""

import torch

import kernelfuzz

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def normal(rng, rows, width):
    return {"x": rng.normal(size=(rows, width)), "weight": rng.normal(size=width), "eps": 1e-6}


def any_scale(rng, rows, width):
    """From rows that eps outweighs to rows whose squares overflow float16."""
    args = normal(rng, rows, width)
    return args | {"x": args["x"] * 10 ** rng.uniform(-5, 3, (rows, 1))}


def mostly_zero(rng, rows, width):
    args = normal(rng, rows, width)
    return args | {"x": args["x"] * (rng.random((rows, width)) < 1 / width)}


def reference(x, weight, eps):
    """each row over its root mean square, times a weight"""
    x = x.double()
    return x * (x.square().mean(1, keepdim=True) + eps).rsqrt() * weight.double()


def tolerance(expected, x, weight, eps):
    # An fp32 sum of n squares is off by at most n roundoffs, in any order, and the root halves
    # that; 8 more cover the other steps. The result may be rounded to its dtype before the weight
    # and after it, and either rounding may be among the subnormals.
    dtype = torch.finfo(x.dtype)
    relative = (x.shape[1] / 2 + 8) * 2**-24 + dtype.eps
    return relative * expected.abs() + dtype.smallest_normal * dtype.eps * (
        1 + weight.double().abs()
    )


kernelfuzz.operation(
    "rms_norm",
    arguments={
        "x": kernelfuzz.tensor("rows", "width", dtypes=FLOATS),
        "weight": kernelfuzz.tensor("width", dtypes=FLOATS),
        "eps": float,
    },
    inputs=[normal, any_scale, mostly_zero],
    reference=reference,
    tolerance=tolerance,
    legal=lambda x, weight, eps: 1e-8 <= eps <= 1e-4 and x.dtype == weight.dtype,
)
