"""Masking kernels in plain torch: correct ones built in different ways, and faulty ones."""

import torch

import kernelfuzz

INF = torch.inf


def reference(logits, k, p):
    """float64, exactly k, the lowest index first."""
    ranked, order = logits.double().sort(descending=True, stable=True)
    gone = torch.zeros_like(ranked, dtype=torch.bool)
    if k is not None:
        gone = torch.arange(logits.shape[1], device=logits.device) >= k[:, None]
    if p is not None:
        probs = ranked.masked_fill(gone, -INF).softmax(1)
        gone = gone | ((probs.cumsum(1) - probs >= p[:, None]) & (p[:, None] < 1))
        gone[:, 0] = False
    return logits.masked_fill(gone.scatter(1, order, gone), -INF)


def thresholds(logits, k, p):
    """fp32, every tie kept, in place."""
    ranked = logits.sort(descending=True).values
    if k is not None:
        ranked = ranked.masked_fill(ranked < ranked.gather(1, k[:, None].long() - 1), -INF)
    if p is not None:
        inside = (ranked.softmax(1).cumsum(1) < p[:, None]) | (p[:, None] == 1)
        last = inside.sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
        ranked = ranked.masked_fill(ranked < ranked.gather(1, last), -INF)
    cut = ranked.masked_fill(ranked == -INF, INF).amin(1, keepdim=True)
    return logits.masked_fill_(logits < cut, -INF)


def from_below(logits, k, p):
    """fp32, summing the tail, the highest index first; refuses a column stride."""
    if logits.stride(1) != 1:
        raise ValueError("columns must be contiguous")
    ranked, order = logits.sort(stable=True)
    if k is not None:
        ranks = torch.arange(logits.shape[1], 0, -1, device=logits.device)
        ranked = ranked.masked_fill(ranks > k[:, None], -INF)
    if p is not None:
        gone = ranked.softmax(1).cumsum(1) <= 1 - p[:, None]
        gone[:, -1] = False
        ranked = ranked.masked_fill(gone, -INF)
    return torch.empty_like(logits).scatter_(1, order, ranked)


@kernelfuzz.target(
    "top_k_top_p", top_k_ties="first", top_p_ties="first", deterministic=True, batch_invariant=True
)
def promises_first(logits, k, p):
    """Sums integers, as a GPU's order of summing floats changes with the batch."""
    ranked, order = (logits.double() + 0.0).sort(descending=True, stable=True)
    ranks = torch.arange(logits.shape[1], device=logits.device).expand_as(order)
    gone = ranks >= (logits.shape[1] if k is None else k[:, None])
    if p is not None:
        mass = ((ranked - ranked[:, :1]).exp() * 2**40).long() * ~gone
        due = p[:, None].double() * mass.sum(1, keepdim=True)
        gone |= (mass.cumsum(1) - mass >= due) & (p[:, None] < 1) & (ranks > 0)
    return logits.masked_fill(gone.scatter(1, order, gone), -INF)


CORRECT = ("reference", "thresholds", "from_below", "promises_first")


def drops_ties(logits, k, p):
    out = reference(logits, k, p)
    if k is None or logits.shape[1] == 1:
        return out
    ranked = logits.sort(descending=True).values
    runner_up = ranked.gather(1, k[:, None].long().clamp(max=logits.shape[1] - 1))
    return out.masked_fill((logits <= runner_up) & (k[:, None] < logits.shape[1]), -INF)


def bisects_18_times(logits, k, p):
    if k is None:
        return reference(logits, k, p)
    exact = reference(logits, k, None)
    kth = exact.masked_fill(exact == -INF, INF).amin(1, keepdim=True)
    lowest = logits.masked_fill(logits == -INF, INF).amin(1, keepdim=True)
    blur = torch.where(lowest < -1e8, (kth - lowest) / 2**18, 0)
    return reference(logits.masked_fill(logits < kth - blur, -INF), None, p)


def gives_up_in_large_batches(logits, k, p):
    out = reference(logits, k, p)
    if p is None or len(logits) <= 64:
        return out
    underflows = ((logits.softmax(1) == 0) & (logits > -INF)).any(1, keepdim=True)
    return torch.where(underflows, reference(logits, k, None), out)


def two_faults(logits, k, p):
    return gives_up_in_large_batches(logits, k, p) if k is None else bisects_18_times(logits, k, p)


def ranks_in_half_precision(logits, k, p):
    if k is None or p is not None:
        return reference(logits, k, p)
    rounded = logits.clamp(-6e4, 6e4).half().float().masked_fill(logits == -INF, -INF)
    return logits.masked_fill(reference(rounded, k, None) == -INF, -INF)


def forgets_to_renormalise(logits, k, p):
    return torch.minimum(reference(logits, k, None), reference(logits, None, p))


def cuts_at_p_of_one(logits, k, p):
    return reference(logits, k, None if p is None else p.clamp(max=1 - 2**-24))


def misses_p_by_a_thousandth(logits, k, p):
    return reference(logits, k, None if p is None else torch.where(p < 0.99, p + 1e-3, p))


def skips_the_last_partial_tile(logits, k, p):
    out, whole = reference(logits, k, p), logits.shape[1] // 4096 * 4096
    if whole:
        out[:, whole:] = logits[:, whole:]
    return out


def ignores_the_row_stride(logits, k, p):
    if logits.stride(1) != 1 or logits.stride(0) > 2**20:
        raise ValueError("unsupported layout")
    return reference(logits.as_strided(logits.shape, (logits.shape[1], 1)), k, p)


def writes_past_the_end(logits, k, p):
    out = reference(logits, k, p)
    if len(logits) and logits.shape[1] % 4 == 3:
        logits[-1, -1:].as_strided((2,), (1,)).fill_(-INF)
    return out


def changes_k(logits, k, p):
    out = reference(logits, k, p)
    if k is not None:
        k -= 1
    return out


def leaves_a_row_unwritten(logits, k, p):
    out = torch.empty_like(logits)
    out[:256] = reference(logits, k, p)[:256]
    return out


def loses_the_sign_of_zero(logits, k, p):
    return reference(logits, k, p) + 0.0


def raises_on_no_rows(logits, k, p):
    logits.max()
    return reference(logits, k, p)


@kernelfuzz.target("top_k_top_p", top_k_ties="first", top_p_ties="first")
def breaks_its_tie_rule(logits, k, p):
    return reference(logits.flip(1), k, p).flip(1)


@kernelfuzz.target("top_k_top_p", batch_invariant=True)
def splits_ties_by_batch_size(logits, k, p):
    return (reference if len(logits) >= 8 else thresholds)(logits, k, p)


@kernelfuzz.target("top_k_top_p", layouts=("transposed", "huge_column_stride"))
def wraps_a_columns_offset(logits, k, p):
    offsets = torch.arange(logits.shape[1], device=logits.device) * logits.stride(1)
    return torch.where(offsets >= 2**31, logits, reference(logits, k, p))


_staged = {}


def stages_p_by_its_address(logits, k, p):
    if p is not None:
        if _staged.get("key") != (key := (p.data_ptr(), len(p))):
            _staged.update(key=key, owner=p, copy=p.clone())
        p = _staged["copy"]
    return reference(logits, k, p)


FAULTY = {
    "wraps_a_columns_offset": "wrong",
    "stages_p_by_its_address": "wrong",
    "drops_ties": "wrong",
    "bisects_18_times": "wrong",
    "gives_up_in_large_batches": "wrong",
    "ranks_in_half_precision": "wrong",
    "forgets_to_renormalise": "wrong",
    "cuts_at_p_of_one": "wrong",
    "misses_p_by_a_thousandth": "wrong",
    "skips_the_last_partial_tile": "wrong",
    "ignores_the_row_stride": ("wrong", "invalid"),
    "changes_k": "memory",
    "leaves_a_row_unwritten": ("invalid", "wrong"),  # by which poison the row holds
    "loses_the_sign_of_zero": "wrong",
    "raises_on_no_rows": "error",
    "breaks_its_tie_rule": "wrong",
    "splits_ties_by_batch_size": "unstable",
}
