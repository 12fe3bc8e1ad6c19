"""An operation with two outputs, whose verdict judges the codes by the scales that came back.

kernelfuzz run examples/quantize.py:int8_groups --target examples/quantize.py:truncates
"""

import torch

import kernelfuzz
from kernelfuzz import Range, scalar, tensor

# A division, or a reciprocal and a product, rounds twice in fp32, and a fast one twice as coarsely.
SLACK = 4 * 2**-24
FLOOR = 1e-10  # of a group's largest magnitude


def verdict(x, group, scales):
    """int8 codes, with a scale for each group of a row"""
    groups = x.double().unflatten(1, (x.shape[1] // group, group))
    due = groups.abs().amax(2).clamp(min=FLOOR) / 127
    yield Range("scales", due * (1 - SLACK), due * (1 + SLACK))
    exact = (groups / scales[..., None]).flatten(1)
    margin = 0.5 + exact.abs() * SLACK  # so a tie may round either way
    yield Range("codes", (exact - margin).ceil(), (exact + margin).floor())


kernelfuzz.operation(
    "int8_groups",
    arguments={
        "x": tensor("T", "D", dtypes=[torch.bfloat16, torch.float32]),
        "group": scalar(int, [4, 32, 128], least=1),
    },
    outputs={"codes": tensor("T", "D", dtypes=[torch.int8]), "scales": tensor("T", "D/group")},
    batch="T",
    verdict=verdict,
)


def rounds(x, group, rounding=torch.round):
    groups = x.float().unflatten(1, (x.shape[1] // group, group))
    scales = groups.abs().amax(2).clamp(min=FLOOR) / 127
    return rounding(groups / scales[..., None]).flatten(1).to(torch.int8), scales


def truncates(x, group):
    """Faulty: it rounds towards zero, as a bare cast does."""
    return rounds(x, group, torch.trunc)
