"""The description of `tuned_lookup`. A case is a question, and the contract names the tables."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Shape
from kernelfuzz._core.verdict import Verdict
from kernelfuzz._ops.arguments import scalar
from kernelfuzz._ops.define import operation
from kernelfuzz._ops.tuned import _questions as questions
from kernelfuzz._ops.tuned import _script as script
from kernelfuzz._ops.tuned import _verdict as verdict
from kernelfuzz._ops.tuned._rows import inline_table, table_of
from kernelfuzz._ops.tuned._suspects import mentioned_shapes
from kernelfuzz.kernels._table_entry import LARGEST_SIZE
from kernelfuzz.oracles import tuned_lookup as oracle

_SIZE = scalar(int, least=1, most=LARGEST_SIZE)


@dataclass(frozen=True, kw_only=True)
class Contract(oracle.LookupContract):
    @classmethod
    def declare(cls, terms: Mapping[str, Any]) -> Self:
        if "dtypes" in terms:
            raise SetupError("a lookup's contract narrows its dtypes with the term weights")
        contract = super().declare(terms)
        for dtype in set(contract.weights) - set(oracle.BITS):
            known = ", ".join(map(str, oracle.BITS))
            raise SetupError(f"contract term weights has {dtype}, but should be among {known}")
        if any(len(shape) not in (2, 3) or min(shape) < 1 for shape in contract.suspects):
            raise SetupError("contract term suspects should hold (N, K) or (M, N, K)")
        return replace(
            contract,
            tables=None if contract.tables is None else Path(contract.tables).absolute(),
            archs=[arch.lower() for arch in contract.archs],
            suspects=[*contract.suspects, *mentioned_shapes(_declaring_module())],
        )

    def excludes(self, args: Args) -> str | None:
        if "table" not in args and _only_takes_tables(self):
            return "the contract names no tables, and the case holds none"
        if self.archs and args["arch"] not in self.archs:
            return "the contract narrows arch"
        # A function for one family's table has no reason to look at the width of the weights.
        if args["dtype"] not in (self.weights or table_of(args, self).dtypes):
            return f"the contract's tables are not for {dtype_name(args['dtype'])}"
        if args["k"] % 2 and (oracle.BITS[args["dtype"]], self.k_unit) in (
            (4, "elements"),
            (16, "bytes"),
        ):
            return "K is not a whole number of both bytes and elements"
        return None


def _declaring_module() -> list[object]:
    """The code and the variables of the module whose `kernelfuzz.target` is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith("kernelfuzz."):
        return []
    return [frame.f_code, *(v for name, v in frame.f_globals.items() if not name.startswith("__"))]


def _only_takes_tables(contract: Contract) -> bool:
    return "table" in contract.options and contract.tables is None


def shapes(shape: Shape, contract: Contract) -> Shape:
    return {"table": True if "table" not in shape or _only_takes_tables(contract) else None}


def check(args: Args) -> None:
    if not args["arch"] or args["arch"] != args["arch"].lower():
        raise SetupError(f"arch is {args['arch']!r:.40}, but should be lower case, like gfx942")
    if "table" in args:
        inline_table(args["table"])


def judge(out: Any) -> None:
    """The answer's form. Its truth is left to further calls, which can tell why it is wrong."""
    oracle.read_answer(out)


def simpler(args: Args) -> Iterator[Args]:
    """Sizes that tables are likely to hold. Halving and counting down would pass them by."""
    for name in "mnk":
        for power in range(args[name].bit_length()):
            yield {**args, name: 2**power}
            yield {**args, name: 2**power + 1}


operation(
    "tuned_lookup",
    summary="whether a GEMM shape is tuned for a GPU, and with which entry",
    arguments={
        "arch": str,
        "cu_num": _SIZE,
        "dtype": scalar(torch.dtype, tuple(oracle.BITS)),
        **dict.fromkeys("mnk", _SIZE),
        "table": scalar(str, keyword=True),  # the text of a CSV table
    },
    contract=Contract,
    legal=check,
    verdict=Verdict(
        judge,
        repeated=verdict.question_further,
        script=script.assertions,
        leeway="the form of the answer",
    ),
    inputs=[questions.questions],
    shared_inputs=False,
    shapes=shapes,
    simpler=simpler,
)
