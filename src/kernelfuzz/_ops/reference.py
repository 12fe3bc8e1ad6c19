"""The verdict that follows from a reference: each element within a bound of the reference's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from kernelfuzz._core.argument import Argument
from kernelfuzz._core.bounds.derive import Allowances, Bound, ReferenceRaised, derive
from kernelfuzz._core.callbacks import Callback, blaming
from kernelfuzz._core.case import Args, Case, bits, tensors
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Failure, SetupError, Skip, one_line
from kernelfuzz._core.legality import copied
from kernelfuzz._core.operation import as_call
from kernelfuzz._core.outputs import by_position, expect_tensor
from kernelfuzz._core.shortage import is_out_of_memory
from kernelfuzz._core.verdict import Outputs, Range
from kernelfuzz._ops.tolerances import around, either, from_bound, numeric_bound
from kernelfuzz.oracles.formats import INDICES

DERIVED = "derived"
Tolerance = Callback | Mapping[str, float] | str | None
# The ranges, and the dtype of each output by the reference.
_REFUSES = "the reference refuses the input"

Answer = list[tuple[Range, torch.dtype]]


@dataclass(frozen=True, kw_only=True)
class ReferenceContract(Contract, Allowances):
    """Its own terms widen a derived bound."""


@dataclass(eq=False)
class Reference:
    function: Callback
    tolerance: Tolerance
    arguments: Sequence[Argument]
    outputs: Sequence[Argument]
    example_on: torch.device | None = None  # the device of its example call, if it has one
    # The checks of one case ask again and again.
    _last: tuple[Args, tuple[Contract, bool], Answer] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        keys = set(self.tolerance) if isinstance(self.tolerance, Mapping) else None
        numeric = keys and (keys <= {"rtol", "atol"} or keys == {"ulps"})
        if not (numeric or callable(self.tolerance) or self.tolerance in (None, DERIVED)):
            raise SetupError(
                f'tolerance is {self.tolerance!r}, but should be "derived", a function, '
                'or a dict of "rtol" and "atol", or of "ulps"'
            )

    def judge(
        self,
        args: Args,
        contract: Contract,
        outputs: Outputs | None = None,
        shared_input: bool = False,
    ) -> Iterator[Range]:
        terms = (contract, shared_input)
        if self._last is None or self._last[0] is not args or self._last[1] != terms:
            moved = Case(args).expand(self._gpu) if self._gpu else args
            self._last = (args, terms, self._answer(moved, *terms))
        answer, updated = self._last[2], self._updated(args)
        due = [right.output for right, _ in answer if right.output not in updated]
        if outputs and not self.outputs:
            given = [
                name for name, one in outputs.items() if name not in updated and one is not None
            ]
            if updated and not given:
                due = []  # the reference hands back what it updated, and a kernel need not
            elif due and due != (given or ["out"]):
                message = f"it returns {len(given)} values, but should return {len(due)}"
                raise Failure("invalid", "returns the wrong number of tensors", message)
        for right, dtype in answer:
            if outputs and right.output in due and (not self.outputs or self.tolerance == DERIVED):
                dtypes = INDICES if dtype in INDICES else [dtype]
                expect_tensor(right.output, outputs[right.output], right.low.shape, dtypes)
            if right.output in (*due, *updated):
                yield right

    @property
    def _gpu(self) -> torch.device | None:
        """Where it has to run, if not wherever its arguments are."""
        return self.example_on if self.example_on and self.example_on.type != "cpu" else None

    def _call(self, *positional: Any, **keywords: Any) -> Any:
        with self._gpu or nullcontext():  # it may count on the default device of its test
            return self.function(*positional, **keywords)

    def _updated(self, args: Args) -> list[str]:
        return [a.name for a in self.arguments if a.access == "updated" and a.name in tensors(args)]

    def _answer(self, args: Args, contract: Contract, shared_input: bool) -> Answer:
        if self.tolerance == DERIVED:
            return self._derived(args, contract)
        if not shared_input:
            return self._stated(args)
        # The tolerance was written for the operation's own inputs. On others, such as rows that
        # cancel, a kernel is wrong only if the reference's own arithmetic cannot explain it either.
        try:
            stated, derived = self._stated(args), self._derived(args, contract)
        except SetupError as error:
            if self.example_on:  # which has no inputs but these to write a tolerance for
                return self._stated(args)
            raise Skip(f"the shared inputs cannot be judged: {error}") from error
        others = {right.output: right for right, _ in derived}
        return [(either(one, others.get(one.output, one)), dtype) for one, dtype in stated]

    def _named(self, returned: Any, args: Args, kind: type) -> dict[str, Any]:
        if returned is None:
            return {}
        names = [one.name for one in self.outputs if one.applies(args)]
        if names and isinstance(returned, Mapping) and set(returned) == set(names):
            returned = [returned[name] for name in names]
        named = by_position(returned, kind)
        present = {name: part for name, part in named.items() if part is not None}
        if not all(isinstance(part, kind) for part in present.values()):
            raise SetupError("the operation's reference should return a tensor or a tuple of them")
        if self.outputs and len(names) != len(present):
            raise SetupError(f"the operation's reference should return {', '.join(names)}")
        return dict(zip(names, present.values(), strict=True)) if names else present

    def _dtype(self, name: str, value: torch.dtype, args: Args) -> torch.dtype:
        """float64 stands for the dtype that the output is described to have, or the first one."""
        if value != torch.float64:
            return value
        one = next((one for one in self.outputs if one.name == name), None)
        alike = [a.name for a in self.arguments if one and one.dtype_variable == a.dtype_variable]
        if one and one.dtype_variable:
            given = next(args[name] for name in alike if args.get(name) is not None)
            return given if isinstance(given, torch.dtype) else given.dtype
        first = next(iter(tensors(args).values()))
        usual: torch.dtype = first.dtype if first.is_floating_point() else torch.float32
        return one.types[0] if one else usual

    def _stated(self, args: Args) -> Answer:
        after = copied(args)
        positional, keywords = as_call(self.arguments, after)
        with blaming(self.function):
            try:
                returned = self._call(*positional, **keywords)
            except Exception as error:
                if not self.example_on or is_out_of_memory(error):
                    raise
                raise Skip(f"{_REFUSES}: {one_line(error)}") from error
        expected = self._named(returned, args, torch.Tensor)
        updated = self._updated(args)
        expected |= {name: after[name] for name in updated}
        home, answer = next(iter(tensors(args).values())).device, []
        for (name, value), bound in zip(
            expected.items(), self._bounds(expected, args), strict=True
        ):
            dtype = value.dtype if name in updated else self._dtype(name, value.dtype, args)
            where = ~value.isnan().to(home) if value.is_floating_point() else None
            if name in updated and where is not None:  # NaN that the reference left has to stay
                where |= bits(value) == bits(args[name])
            answer.append((around(name, value.to(home), dtype, bound, where), dtype))
        return answer

    def _bounds(self, expected: Mapping[str, torch.Tensor], args: Args) -> Sequence[Any]:
        values, given = tuple(expected.values()), self.tolerance
        if isinstance(given, Mapping):
            dtypes = (self._dtype(name, value.dtype, args) for name, value in expected.items())
            return [numeric_bound(given, *pair) for pair in zip(values, dtypes, strict=True)]
        if not callable(given):
            return [0] * len(values)
        positional, keywords = as_call(self.arguments, copied(args))
        several = len(values) > 1 or "out[0]" in expected
        with blaming(given):
            bounds = given(values if several else values[0], *positional, **keywords)
        return bounds if isinstance(bounds, tuple) else [bounds] * len(values)

    def _derived(self, args: Args, contract: Contract) -> Answer:
        terms: dict[str, Any] = {
            one.name: getattr(contract, one.name, one.default) for one in fields(Allowances)
        }
        positional, keywords = as_call(self.arguments, args)
        try:
            found = derive(self._call, tuple(positional), keywords, Allowances(**terms))
        except ReferenceRaised as error:
            raise Skip(f"{_REFUSES}: {error}") from error
        if found.doubt:
            raise Skip(found.doubt)
        bounds = self._named(found.returned, args, Bound)
        keys = [a.name for a in self.arguments if not (a.keyword or a.by_name)]
        changed = {keys[k] if isinstance(k, int) else k: b for k, b in found.updated.items()}
        answer = []
        for name, bound in bounds.items():
            dtype = self._dtype(name, bound.dtype, args)
            answer.append((from_bound(name, bound, dtype), dtype))
        for name in self._updated(args):
            untouched = Range(name, args[name], where=torch.tensor(True, device=args[name].device))
            dtype = args[name].dtype
            answer.append(
                (from_bound(name, changed[name], dtype) if name in changed else untouched, dtype)
            )
        return answer
