"""How much longer than `randn` the selection kernels take on each of the fuzzer's kinds of row."""

import itertools

import numpy as np
import torch
from indexing import windows
from masking import settings
from timing import cold, eager, measure

from kernelfuzz._inputs.rows import _EXACT, _ORDERS, _SMOOTH, LOGIT_EDITS, Row, assignment, batch
from kernelfuzz.kernels.sample import sample
from kernelfuzz.kernels.top_k_top_p import top_k_top_p
from kernelfuzz.kernels.window_top_k import window_top_k

_SEEDS = 6  # of each kind, as most kinds draw a parameter or two; a batch repeats them
KINDS = {
    **{base: (base, (), "shuffled") for base in (*_SMOOTH, *_EXACT)},
    **{edit: ("normal", (edit,), "shuffled") for edit in LOGIT_EDITS},
    **{order: ("normal", (), order) for order in _ORDERS},
}


def scores(kind, rows, width, rank):
    base, edits, order = KINDS[kind]
    distinct = [Row(base, 1, 0, edits, order, n).values(width, (rank,)) for n in range(_SEEDS)]
    which = assignment(np.random.default_rng(0), _SEEDS, rows)
    return batch(distinct, which, torch.device("cuda"))


def _against_randn(work, kind, op, kernel, args, timer):
    usual = torch.randn_like(args[0])
    on_randn = timer(kernel, (usual, *args[1:]))
    found = measure(work, kind, op, kernel, args, {}, timer)
    found.peers["ours on randn"] = on_randn
    return found


def families():
    rows, width = 128, 131072
    for kind, name in itertools.product(KINDS, ("top-k", "top-p", "both")):
        args = (scores(kind, rows, width, 50), *settings(name, rows, width))
        yield _against_randn(f"Families: {name}", kind, "top_k_top_p", top_k_top_p, args, eager)
        if name == "both":
            yield _against_randn("Families: sample", kind, "sample", sample, (*args, 0), eager)
    for kind in KINDS:
        args = (scores(kind, 4096, 32768, 2048), *windows(4096, 32768, False), 2048)
        yield _against_randn("Families: window", kind, "window_top_k", window_top_k, args, cold)
