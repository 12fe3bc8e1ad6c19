"""Varies saved cases, since faults lie near faults, and real data has what no generator thought of.

A mutant follows from the seed and its parent alone, and is made on the CPU, so it is the same on
every device. Values are only moved about or nudged, which keeps them in their operation's range.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from kernelfuzz._core.case import Args, Case, bits, elements, tensors
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.legality import is_legal
from kernelfuzz._core.operation import Operation
from kernelfuzz._core.slicing import lengths, nearest_length, variants
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute.messages import BRIEF
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import Shard
from kernelfuzz._engine.search.stream import CaseSpec, Pace
from kernelfuzz._inputs.choices import generator
from kernelfuzz._inputs.layouts import draw_layouts

_MUTANTS = 4  # in a group, at most
_ROWS = (1, 2, 3, 8, 33, 65, 133)
_LARGEST = 2**23  # elements, as a mutant goes to the worker whole


def _resized(op: Operation, contract: Contract, args: Args, rng: random.Random) -> Args:
    """Rows are drawn anew from the old ones. Now and then another axis loses some positions."""
    counts = lengths(op, args)
    if not counts:
        return args
    axis = rng.choice([op.rows] * 2 * len(counts) + [*counts])
    if not (count := counts.get(axis, 0)):
        return args
    choices = _ROWS if axis == op.rows else (count // 2, count - 1, count - 2)
    length = nearest_length(op, contract, args, axis, max(rng.choice(choices), 1))
    if elements(args) * length // count > _LARGEST or (axis != op.rows and length >= count):
        return args
    shuffler = torch.Generator().manual_seed(rng.getrandbits(32))
    index = torch.randperm(max(count, length), generator=shuffler)[:length] % count
    ordered = index if axis == op.rows and op.batch else index.sort().values
    return next(variants(op, args, axis, ordered), args)


def _edited(op: Operation, args: Args, rng: random.Random) -> tuple[str, Args]:
    names = [a.name for a in op.tensors if a.name in tensors(args) and not a.fixed]
    if not names:
        return "only resized", args
    name = rng.choice([names[0], *names])
    tensor = args[name].clone()
    edit = rng.choice(("ties", "swaps", "nudges", "coarser", "only resized"))
    if tensor.numel() < 2 or edit == "only resized":
        return "only resized", args
    flat, width = bits(tensor).view(-1), tensor.shape[-1]
    if edit == "coarser" and tensor.dtype == torch.float32:
        flat &= -(2**16)  # as if it had been through bfloat16
    start = rng.randrange(0, len(flat), width)
    row = tensor.view(-1)[start : start + width].double()
    # The largest values decide most answers.
    best = row.nan_to_num(-torch.inf).argsort(descending=True, stable=True)[:64].tolist()
    for place in rng.sample(best, min(rng.choice((1, 4, 64)), len(best))):
        one, other = start + place, start + rng.randrange(width)
        if edit == "ties":
            flat[other] = flat[one]
        elif edit == "swaps":
            flat[[one, other]] = flat[[other, one]]
        elif edit == "nudges" and row[place].isfinite() and row[place] != 0:
            flat[one] -= 1  # the next value towards zero
    return edit, {**args, name: tensor}


def mutants_of(
    op: Operation,
    contract: Contract,
    parent: Args,
    name: str,
    rng: random.Random,
    pace: Pace,
    origin: str,
) -> list[CaseSpec]:
    args = _resized(op, contract, parent, rng)
    try:
        shape = stream.axis_sizes(op, args)
    except SetupError:  # dropping positions may give what is not legal
        return []
    placement = draw_layouts(op, shape, contract, generator(name))
    specs = []
    affordable = stream.share(op, shape, elements(args), pace, name)
    for index in range(min(affordable, pace.cases, _MUTANTS)):
        edit, edited = _edited(op, args, rng)
        if is_legal(op, contract, case := Case(edited, placement, shared=op.shared_inputs)):
            key, family = f"{name}/{index}", f"{origin}: {edit}"
            specs.append(stream.as_spec(op, case, key, family, effort=BRIEF))
    return specs


def corpus_mutants(
    paths: Sequence[Path],
    op: Operation,
    contract: Contract,
    seed: int,
    pace: Callable[[], Pace],
    shard: Shard,
) -> Iterator[list[CaseSpec]]:
    @functools.lru_cache(maxsize=16)
    def parent(path: Path) -> tuple[str, Args] | None:
        with contextlib.suppress(SetupError):  # it is for replaying to say what is wrong with it
            its_op, case, _ = load_case(path)
            if its_op.name == op.name and 0 < elements(case.args) <= _LARGEST:
                return content_hash(op, case), case.args
        return None

    def mutants(number: int) -> list[CaseSpec]:
        rng = random.Random(f"{seed}/{number}/mutant")
        if not paths or (chosen := parent(rng.choice(paths))) is None:
            return []
        name = f"{seed}/{number}/{chosen[0]}"
        return mutants_of(op, contract, chosen[1], name, rng, pace(), "mutated corpus case")

    return map(mutants, stream.turns(shard))
