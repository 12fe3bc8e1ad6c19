"""The description of `rope`."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.random import Generator

from kernelfuzz._core import roles
from kernelfuzz._core.case import Args
from kernelfuzz._core.operation import Shape
from kernelfuzz._inputs import dense
from kernelfuzz._inputs.choices import choose, pick
from kernelfuzz._inputs.shapes import ROWS_BEFORE
from kernelfuzz._inputs.sizes import ROWS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention._widths import as_in_a_model, narrowed, widened
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.layer._rows import HALVES, POOL, repeated, with_tokens
from kernelfuzz.oracles import rope as oracle
from kernelfuzz.oracles.formats import FLOATS
from kernelfuzz.oracles.rope import RopeContract, rotated_columns

_HEADS = ((1, 2, 4, 8), (1, 2, 3, 5, 6, 7), (12, 14, 16, 17, 28, 32, 33, 40, 64, 65, 96, 128))


def shapes(rng: Generator, shape: Shape, contract: RopeContract) -> Shape:
    if ROWS_BEFORE in shape:
        shape = widened(shape, contract, {"Hq": (128, 256), "D": (256, 288)})
        shape |= {"Hk": contract.nearest("Hk", pick(rng, (1, shape["Hq"]))), "P": 64}
    else:
        shape = as_in_a_model(rng, with_tokens(shape, contract), contract, "Hq")
        shape["Hk"] = contract.nearest("Hk", min(shape["Hk"], shape["Hq"]))
        room = pick(rng, (2**16, 2**19, 2**23)) // max(shape["T"], 1)
        shape = narrowed(shape, contract, ("Hq", "Hk"), max(room // shape["D"], 1) ** 2)
        shape = narrowed(shape, contract, ("Hq", "D"), max(room, 8))
    size = contract.nearest("D", shape["D"] + shape["D"] % 2)
    parts = (size, size, size, size // 2, size // 4, size - 2, 64, int(rng.integers(size)))
    part = pick(rng, parts)
    if shape["P"] > 2**12:  # a long table is a narrow one
        part = min(part, 8)
    wanted = range(max(min(part, size) // 2 * 2, 2), 0, -2)
    rotated = next((n for n in wanted if contract.allows("R", n)), contract.nearest("R", 2))
    shape |= {"D": contract.nearest("D", max(size, rotated)), "R": rotated}
    tables = [one for one in contract.table_dtypes if one in (torch.float32, shape["q.dtype"])]
    table = pick(rng, tables or contract.table_dtypes)
    return shape | {"cos_sin.dtype": table} | ({} if tables else {"q.dtype": table})


def heads_and_table(rng: Generator, shape: Shape, dtype: torch.dtype, device: torch.device) -> Args:
    """A table of small integers is no rotation, but it makes every sum exact."""
    tokens, size, half = shape["T"], shape["D"], shape["R"] // 2
    kind = choose(rng, "table", ("integers", "any angles", "a model's angles"))
    if kind == "integers":
        table = rng.integers(-3, 4, (shape["P"], 2 * half)).astype(float)
    else:
        angles = np.arange(shape["P"])[:, None] * 1e4 ** -(np.arange(half) / half)
        angles = rng.uniform(0, 2 * np.pi, angles.shape) if kind == "any angles" else angles
        # YaRN scales its table.
        table = np.hstack([np.cos(angles), np.sin(angles)]) * pick(rng, (1, 1, 1.3466))
    args = {"cos_sin": torch.from_numpy(table)}
    for name in ("q", "k") if shape["k"] else ("q",):
        count = tokens * shape[f"H{name}"]
        drawn = [min(count, POOL), size]
        if choose(rng, f"values of {name}", ("integers", "normal", "shared")) == "shared":
            pool = dense.values(rng, name, drawn, dtype).numpy()
        else:
            pool = rng.integers(-32, 33, drawn) if kind == "integers" else rng.normal(0, 2, drawn)
        args[name] = repeated(pool, count, dtype, device).view(tokens, shape[f"H{name}"], size)
    return args


def fewer_pairs(args: Args, index: torch.Tensor) -> Iterator[Args]:
    """The pairs that are kept move to the front of each head."""
    width, size = args["cos_sin"].shape[1], args["q"].shape[2]
    for kept in (index[: len(index) // 2] % (width // 2), index[1::2] // 2):
        if not len(kept := kept.cpu().unique()):
            continue
        columns = oracle.pairs(width, args["neox"])[:, kept]
        front = columns.flatten() if args["neox"] else columns.T.flatten()
        order = torch.cat([front, torch.arange(size)[~torch.isin(torch.arange(size), front)]])
        heads = {name: args[name][..., order] for name in "qk" if args[name] is not None}
        yield {**args, **heads, "cos_sin": args["cos_sin"][:, torch.cat([kept, kept + width // 2])]}


operation(
    "rope",
    summary="rotates pairs of each head's columns in place, by the angles of the token's position",
    arguments={
        "q": tensor(
            *("T", "Hq", "D"),
            dtypes=HALVES,
            updated=lambda q, cos_sin: rotated_columns(q, cos_sin),
            buffer="qkv",
        ),
        "k": tensor(
            *("T", "Hk", "D"),
            dtypes="q",
            updated=lambda k, cos_sin: rotated_columns(k, cos_sin),
            buffer="qkv",
            optional=True,
        ),
        "positions": tensor("T", dtypes=[torch.int64], role=roles.Index("P")),
        "cos_sin": tensor("P", "R", dtypes=FLOATS, own_dtype=True),
        "neox": scalar(bool, [True, False]),
        "inverse": scalar(bool, [True], keyword=True),
    },
    outputs={},
    batch="T",
    long_axis="T",
    contract=RopeContract,
    legal=oracle.check,
    verdict=oracle.ranges,
    inputs=[heads_and_table],
    shared_inputs=False,
    sizes={
        "T": ROWS,
        "Hq": _HEADS,
        "Hk": _HEADS,
        "D": ((64, 128, 128, 256), (2, 4, 8, 16, 32), (6, 20, 40, 72, 80, 96, 130, 192, 512, 576)),
        # Few rows can lie gigabytes apart, and many have positions beyond 8 and 16 bits.
        "P": ((1, 2, 3, 8), (5, 17, 64), (17, 64, 300), (64, 300, 2100, 70_000)),
        "R": None,
    },
    shapes=shapes,
    cost=lambda s: s["T"] * (s["Hq"] + s["Hk"]) * (2 * s["D"] + 96) + s["P"] * s["R"] // 4 + 1,
    shrink={"R": fewer_pairs},
)
