"""The record of `tuned_lookup`. A case is a question, and the contract names the tables."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hypothesis import strategies as st

from kernelfuzz._core.case import Args, dtype_name
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.operation import Argument, Operation, Shape
from kernelfuzz._ops.tuned import _questions as questions
from kernelfuzz._ops.tuned import _script as script
from kernelfuzz._ops.tuned import _verdict as verdict
from kernelfuzz._ops.tuned._rows import inline_table, table_of
from kernelfuzz._ops.tuned._suspects import mentioned_shapes
from kernelfuzz.kernels._table_entry import LARGEST_SIZE
from kernelfuzz.oracles import tuned_lookup as oracle

_INTEGERS = ("cu_num", "m", "n", "k")
ARGUMENTS = (
    Argument(name="arch", types=(str,)),
    Argument(name="cu_num", types=(int,)),
    Argument(name="dtype", types=tuple(oracle.BITS)),
    *(Argument(name=name, types=(int,)) for name in "mnk"),
    Argument(name="table", types=(str,), keyword=True),  # the text of a CSV table
)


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


def shapes(contract: Contract) -> st.SearchStrategy[Shape]:
    sources = ["named"] * (not _only_takes_tables(contract))
    sources += ["generated"] * ("table" in contract.options)
    return st.fixed_dictionaries({"tables": st.sampled_from(sources)})


def check(args: Args) -> None:
    if not args["arch"] or args["arch"] != args["arch"].lower():
        raise SetupError(f"arch is {args['arch']!r:.40}, but should be lower case, like gfx942")
    for name in _INTEGERS:
        if not 1 <= args[name] <= LARGEST_SIZE:
            raise SetupError(f"{name} is {args[name]}, but should be from 1 to {LARGEST_SIZE}")
    if "table" in args:
        inline_table(args["table"])


def excludes(args: Args, contract: Contract) -> str | None:
    if "table" not in args and _only_takes_tables(contract):
        return "the contract names no tables, and the case holds none"
    if contract.archs and args["arch"] not in contract.archs:
        return "the contract narrows arch"
    # A function for one family's table has no reason to look at the width of the weights.
    if args["dtype"] not in (contract.weights or table_of(args, contract).dtypes):
        return f"the contract's tables are not for {dtype_name(args['dtype'])}"
    if args["k"] % 2 and (oracle.BITS[args["dtype"]], contract.k_unit) in (
        (4, "elements"),
        (16, "bytes"),
    ):
        return "K is not a whole number of both bytes and elements"
    return None


def judge(args: Args, output: Any, contract: Contract) -> None:
    """The answer's form. Its truth is left to the study, which can also tell why it is wrong."""
    oracle.read_answer(output)


def simpler(args: Args) -> Iterator[Args]:
    """Sizes that tables are likely to hold. Halving and counting down would pass them by."""
    for name in "mnk":
        for power in range(args[name].bit_length()):
            yield {**args, name: 2**power}
            yield {**args, name: 2**power + 1}


OPERATION = Operation(
    name="tuned_lookup",
    summary="whether a GEMM shape is tuned for a GPU, and with which entry",
    arguments=ARGUMENTS,
    contract=Contract,
    shapes=shapes,
    recipes=lambda shape, contract: questions.recipes(shape["tables"] == "generated", contract),
    work=lambda shape: 1,
    check=check,
    excludes=excludes,
    judge=judge,
    study=verdict.study,
    separable=lambda args: False,
    simpler=simpler,
    assertions=script.assertions,
    leeway="the form of the answer",
)
