"""What a rebuilt test is given."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch


@dataclass(frozen=True)
class Bench:
    target: Callable[..., Any]
    contract: Any
    largest: int  # elements in a batch

    def fit(self, rows, each):
        """Rows are dropped to fit; widths never change."""
        return min(rows, max(self.largest // each, 1))

    def shapes(self, batches, widths, weight=1):
        return sorted({(self.fit(b, w * weight), w) for b, w in product(batches, widths)})

    def both_ways(self, option):
        """The keywords for a flag that upstream tests on and off."""
        return [{option: on} for on in (False, True)] if option in self.contract.options else [{}]


def integers(*args):
    return torch.randint(*args, dtype=torch.int32)


def same(value, count, dtype=torch.int32):
    return None if value is None else torch.full((count,), value, dtype=dtype)


def close(actual, expected, rtol, atol):
    assert torch.allclose(actual.float(), expected.float(), rtol, atol), "values differ"
