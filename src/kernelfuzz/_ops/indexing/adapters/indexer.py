"""The whole indexer: the bundled kernels."""

from typing import Any

from kernelfuzz._ops.adapter import Adapter
from kernelfuzz._ops.declare import target
from kernelfuzz._ops.indexing.adapters.mqa_logits import BUNDLED
from kernelfuzz.oracles.formats import FP8


@target(
    "indexer",
    dtypes=FP8,
    options=("chunk_rows",),
    order="by_index",
    negative_lengths=True,
    **BUNDLED,
)
def bundled(*args: Any, **options: Any) -> Any:
    from kernelfuzz.kernels.indexer import indexer

    return indexer(*args, **options)


ADAPTERS = [Adapter("bundled", bundled, "kernelfuzz.kernels.indexer", "run on an H200")]
