"""One module per operation, each with its record OPERATION."""

import importlib

from kernelfuzz._errors import unknown
from kernelfuzz._operation import Operation

NAMES = (
    "top_k_top_p",
    "sample",
    "speculative_sample",
    "window_top_k",
    "mqa_logits",
    "paged_mqa_logits",
    "indexer",
)


def find_operation(name: object) -> Operation:
    if name not in NAMES:
        raise unknown("operation", name, NAMES)
    operation: Operation = importlib.import_module(f"{__name__}.{name}").OPERATION
    return operation
