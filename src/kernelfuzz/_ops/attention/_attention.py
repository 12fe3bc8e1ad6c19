"""What the descriptions of the three attention operations share."""

from collections.abc import Callable

from kernelfuzz._core import roles
from kernelfuzz._core.argument import Argument
from kernelfuzz._core.callbacks import Callback
from kernelfuzz._core.case import Args
from kernelfuzz._core.verdict import Verdict
from kernelfuzz._inputs.attention.shapes import SPLITS, WINDOWS
from kernelfuzz._ops.arguments import scalar, tensor
from kernelfuzz._ops.attention._wording import Wording
from kernelfuzz.oracles._attention_terms import LARGEST_SCORE
from kernelfuzz.oracles._paged import Call

# MLA scales by the width of its heads before they are absorbed, 192, and DeepSeek by YaRN's too.
SCALES = (1.0, 0.5, 0.125, 128**-0.5, 192**-0.5, 0.1352337788608801, 576**-0.5)
CONTEXT = {
    "context_lens": tensor("B", role=roles.Lengths("W*P")),
    "block_table": tensor(
        "B", "W", role=roles.BlockTable("blocks", lengths="context_lens", block="P"), fixed=True
    ),
}
MASK = {
    "window": scalar(int, WINDOWS, keyword=True, least=1),
    "causal": scalar(bool, (False, False, True), keyword=True),
}
SINKS = tensor("H", keyword=True, least=-LARGEST_SCORE, most=LARGEST_SCORE)
SPLIT_HINT = scalar(int, SPLITS, keyword=True, least=1)
RETURN_LSE = scalar(bool, [True], keyword=True)


def outputs(*rows: str, width: str | int) -> dict[str, Argument]:
    return {"out": tensor(*rows, width, dtypes="q"), "lse": tensor(*rows, when="return_lse")}


def verdict(ranges: Callback, as_paged: Callable[[Args], Call], by_id: bool = False) -> Verdict:
    wording = Wording(as_paged, by_id)
    return Verdict(ranges, explain=wording.explain, picture=wording.picture)
