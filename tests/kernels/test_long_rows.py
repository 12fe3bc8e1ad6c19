"""A sample of a long row only saves time, so a row that misleads it gets the right answer too."""

import pytest
import torch

from kernelfuzz._core.judging import judge
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.kernels import _nucleus
from kernelfuzz.kernels.top_k_top_p import top_k_top_p
from kernelfuzz.kernels.window_top_k import window_top_k

from helpers import DEVICE

WIDTH = 65536
COLUMNS = torch.arange(WIDTH)
SAMPLED = COLUMNS % 256 < 8  # by both kernels, which take runs of 8 at even distances


def noise():
    return torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


ROWS = {
    "usual": noise,
    "rounded": lambda: noise().bfloat16().float(),
    "ascending": lambda: noise().sort().values,
    "a plateau": lambda: noise().round(),
    "a high sample": lambda: noise() + 4 * SAMPLED,
    "a low sample": lambda: noise() - 9 * (COLUMNS % 128 < 8),
    "a masked sample": lambda: noise().masked_fill(COLUMNS % 128 != 9, -torch.inf),
}


def masked(logits, p):
    return top_k_top_p(logits.to(DEVICE, copy=True), None, p.to(DEVICE)).cpu()


@pytest.mark.parametrize("kind", ROWS)
def test_top_p_is_right_whatever_the_sample_holds(kind):
    args = {"logits": ROWS[kind]()[None], "k": None, "p": torch.tensor([0.6])}
    out = masked(args["logits"], args["p"])
    judge(
        find_operation("top_k_top_p"),
        args,
        {"out": out},
        adapters("top_k_top_p")["bundled"].contract,
    )


@pytest.mark.parametrize(
    ("kind", "is_listed"), [("usual", True), ("a plateau", False), ("a low sample", False)]
)
def test_the_list_holds_the_cutoff_unless_it_overflows_or_misses(kind, is_listed):
    logits, p = ROWS[kind]()[None].to(DEVICE), torch.tensor([0.6], device=DEVICE)
    words, room, launches = _nucleus.plan(logits)
    scratch = logits.new_empty(words)
    for launch in launches:
        launch(logits, None, p, scratch)
    count, out = int(scratch.view(torch.int32)[_nucleus._COUNT.value]), masked(logits, p)
    listed = scratch[_nucleus._LIST.value :][: count if count <= room else 0].cpu()
    assert (out[out.isfinite()].min() in listed) == is_listed


def test_a_row_keeps_the_same_tokens_however_it_is_split(monkeypatch):
    """Each p is a prefix sum, where the last bit of a mass decides."""
    row = noise()
    p = row.double().softmax(0).sort(descending=True).values.cumsum(0)[30000:30005].float()
    logits = row.repeat(len(p), 1)
    together = masked(logits, p)
    assert torch.equal(together, torch.cat([masked(row[None], one[None]) for one in p]))
    monkeypatch.setattr(_nucleus, "MOST_WORDS", 20000)
    assert torch.equal(together, masked(logits, p))


@pytest.mark.parametrize("k", [1, 2048, 7000])
def test_a_window_is_right_whatever_the_sample_holds(k):
    scores = torch.stack([make() for make in ROWS.values()]) + 0.0
    ks = torch.zeros(len(scores), dtype=torch.int32, device=DEVICE)
    best = scores.sort(descending=True, stable=True).indices[:, :k].sort().values
    assert window_top_k(scores.to(DEVICE), ks, ks + WIDTH, k).tolist() == best.tolist()


def test_scratch_does_not_follow_the_default_dtype():
    scores, ks = noise()[None].to(DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    torch.set_default_dtype(torch.bfloat16)
    try:
        ids = window_top_k(scores, ks, ks + WIDTH, 2048)
    finally:
        torch.set_default_dtype(torch.float32)
    assert ids.tolist() == scores.topk(2048).indices.sort().values.tolist()
