"""Leaves out the rows that cannot be judged, such as the NaN rows that pad a server's batch.

A copy of a neighbour takes the place of each. The batch thus keeps its size and its strides, and
every other row keeps its number.
"""

import math
import re
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from kernelfuzz._core.case import Case
from kernelfuzz._core.contract import Contract
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.operation import Operation
from kernelfuzz._tools.real.fitting import objection, row_count, rows_not_finite, with_rows

_MOST_NAMED = 12


@dataclass(frozen=True)
class LeftOut:
    copies: dict[int, int] = field(default_factory=dict)  # by row, the one that took its place
    reason: str = ""

    def __str__(self) -> str:
        rows = [*map(str, self.copies)]
        more = f" and {len(rows) - _MOST_NAMED:,} more" if rows[_MOST_NAMED:] else ""
        named = (
            f"rows {', '.join(rows[:_MOST_NAMED])}{more} are" if rows[1:] else f"row {rows[0]} is"
        )
        return f"{named} left out, because {self.reason}"

    def in_the_dump(self, fault: Fault) -> Fault:
        """A fault in a copy is told of the row that it is a copy of."""
        if fault.row is None or fault.row not in self.copies:
            return fault
        row = self.copies[fault.row]
        message = re.sub(rf"(\brow |\bout\[){fault.row}\b", rf"\g<1>{row}", fault.message)
        return replace(fault, row=row, message=message)


def leave_out_rows(op: Operation, contract: Contract, case: Case) -> tuple[Case, LeftOut]:
    """The case stays as it is, unless it is only some rows that keep it from being judged."""
    if not objection(op, contract, case.args):
        return case, LeftOut()
    reasons = {
        row: reason
        for row in rows_not_finite(op, case.args)
        if (reason := objection(op, contract, with_rows(op, case.args, [row])))
    }
    rows = range(row_count(op, case.args)) if reasons else range(0)
    if not (kept := [row for row in rows if row not in reasons]):
        return case, LeftOut()
    copies = {row: kept[max(bisect_left(kept, row) - 1, 0)] for row in reasons}
    args = with_rows(op, case.args, [copies.get(row, row) for row in rows])
    if objection(op, contract, args):
        return case, LeftOut()
    return replace(case, args=args), LeftOut(copies, next(iter(reasons.values())))


def row_in_words(row: int, batch: tuple[int, ...]) -> str:
    """With its index in the dump, if that has several batch axes."""
    index = (
        [int(i) for i in np.unravel_index(row, batch)]
        if len(batch) > 1 and row < math.prod(batch)
        else None
    )
    return f"row {row} (index {index})" if index else f"row {row}"
