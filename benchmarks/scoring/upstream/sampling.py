"""vLLM's and FlashInfer's tests of masking and sampling."""

import itertools

import torch
from scoring.upstream.bench import integers, same

INF = torch.inf
_FLASHINFER_WIDTHS = (111, 32000, 128256)
# Of 1000 calls. Plain torch sorts each row, at a hundred times the cost of FlashInfer's search.
_SUPPORT_CALLS = 2


def _filtered(logits, k, p):
    """vLLM's PyTorch rule."""
    ranked, order = logits.sort()
    if k is not None:
        kth = ranked.gather(1, logits.shape[1] - k[:, None].long())
        ranked = ranked.masked_fill(ranked < kth, -INF)
    if p is not None:
        dropped = ranked.softmax(1).double().cumsum(1) <= 1 - p[:, None]
        dropped[:, -1] = False
        ranked = ranked.masked_fill(dropped, -INF)
    return ranked.scatter(1, order, ranked)


def _kept(logits):
    assert not logits.isnan().any(), "NaN"
    return (logits > -INF).sum(1)


def _spread_logits(rows, width):
    """Normal with σ of 1 and 5, and Gumbel with β of 0.1."""
    yield torch.randn(rows, width)
    yield torch.randn(rows, width) * 5
    yield -torch.empty(rows, width).exponential_().clamp(min=1e-20).log() / 0.1


def top_k_top_p(bench):
    for rows, width in bench.shapes((1, 8, 32, 128, 512, 1024), (1024, 32000, 128256)):
        logits = torch.randn(rows, width)
        k = integers(1, 100, (rows,)).masked_fill(torch.rand(rows) < 0.25, width)
        p = (torch.rand(rows) * 0.9 + 0.1).masked_fill(torch.rand(rows) < 0.25, 1)
        for filters in ((k, None), (None, p), (k, p)):
            due = _kept(_filtered(logits, *filters))
            kept = _kept(bench.target(logits.clone(), *filters))
            off = (kept - due).abs().max()
            if filters[1] is None:
                # Its PyTorch rule keeps every tie, and its seed happens to have none.
                assert ((kept == due) | (kept == k)).all(), "the counts under top-k differ"
            else:
                assert off <= 3 or off < 0.005 * due.max(), "the counts under top-p differ"

    rows, width = bench.fit(32, 32000), 32000
    k, p = integers(1, 100, (rows,)), torch.rand(rows) * 0.9 + 0.1
    for filters in ((k, None), (None, p), (k, p)):
        for share in (0.5, 0.9, 0.99):
            logits = torch.randn(rows, width).masked_fill(torch.rand(rows, width) < share, -INF)
            kept = _kept(bench.target(logits, *filters))
            assert (kept > 0).all(), "a row with -inf keeps nothing"
            assert filters[0] is None or (kept <= k).all(), "a row with -inf keeps more than k"
        assert (_kept(bench.target(torch.ones(rows, width), *filters)) > 0).all(), "keeps nothing"

    for rows, width in bench.shapes((1, 19, 99, 989), _FLASHINFER_WIDTHS):
        for logits, k in zip(_spread_logits(rows, width), (10, 100, 500), strict=True):
            if k <= width:
                most = (logits >= logits.topk(k).values[:, -1:]).sum(1) + 1
                kept = _kept(bench.target(logits, same(k, rows), None))
                assert ((kept >= k - 1) & (kept <= most)).all(), "keeps too few or too many"


def _counts(bench, row, k, p, draws, indexed=False):
    rows, options = (1, {"indices": same(0, draws)}) if indexed else (draws, {})
    filters = same(k, rows), same(p, rows, torch.float32)
    tokens = bench.target(row.repeat(rows, 1), *filters, 42, **options).long()
    assert ((tokens >= 0) & (tokens < row.shape[1])).all(), "a token is out of range"
    due = _filtered(row, same(k, 1), same(p, 1, torch.float32))[0].double().softmax(0) * draws
    seen = tokens.bincount(minlength=row.shape[1]).double()
    assert not seen[due == 0].any(), "draws a filtered token"
    return seen[due > 0], due[due > 0]


def sample(bench):
    row = 2 * torch.randn(1, 32)
    pairs = (None, None), (4, None), (16, None), (None, 0.5), (None, 0.9), (8, 0.8), (16, 0.95)
    for k, p in pairs:
        seen, due = _counts(bench, row, k, p, 50_000)
        half_chi_square, half_freedom = ((seen - due) ** 2 / due).sum() / 2, (len(due) - 1) / 2
        chance = torch.special.gammaincc(due.new_tensor(half_freedom), half_chi_square)
        assert len(due) == 1 or chance > 1e-6, "fails the chi-square test"

    indexed = "indices" in bench.contract.options  # FlashInfer draws from one row through those
    # Wider rows would get too few draws for a correct sampler to pass.
    for row in _spread_logits(1, 111):
        for k, p in ((None, None), (10, None), (100, None), (None, 0.1), (None, 0.5), (None, 0.9)):
            seen, due = _counts(bench, row, k, p, bench.fit(5_000_000, 111), indexed)
            assert torch.cosine_similarity(seen, due, 0) > 0.99, "the frequencies differ"

    seeds = itertools.count()
    for rows, width in bench.shapes((1, 99, 989), _FLASHINFER_WIDTHS):
        logits = torch.rand(rows, width).clamp(min=1e-30).log()
        for k, p in ((None, None), (100, None), (None, 0.5), (100, 0.5)):
            k, p = same(k, rows), same(p, rows, torch.float32)
            ranked = _filtered(logits, k, None if p is None else p + 1e-4)
            allowed = logits >= ranked.masked_fill(ranked == -INF, INF).amin(1, keepdim=True)
            for seed in itertools.islice(seeds, _SUPPORT_CALLS):
                tokens = bench.target(logits.clone(), k, p, seed).long()
                assert ((tokens >= 0) & (tokens < width)).all(), "a token is out of range"
                assert allowed.gather(1, tokens[:, None]).all(), "draws a filtered token"


def speculative_sample(bench):
    for steps, one_hot in itertools.product((1, 3, 5, 7), (False, True)):
        for rows, width in bench.shapes((1, 99, 989), _FLASHINFER_WIDTHS, 2 * steps + 1):
            draft, target = (
                torch.rand(rows, steps, width) + 1e-9,
                torch.rand(rows, steps + 1, width),
            )
            ids, due = integers(width, (rows, steps)), torch.randint(width, (rows, steps + 1))
            if one_hot:
                due[:, :-1] = ids
                target = torch.zeros_like(target).scatter_(2, due[..., None], 1)
            draft, target = (probs / probs.sum(2, keepdim=True) for probs in (draft, target))
            out = bench.target(draft, ids, target, 42).long()
            assert not one_hot or torch.equal(out, due), "a one-hot target is not followed"
            assert ((out >= -1) & (out < width)).all(), "a token is out of range"
            assert (out[:, 0] >= 0).all(), "emits nothing"
            ended = (out[:, :-1] != ids).cumsum(1) > 0
            assert (out[:, 1:][ended] == -1).all(), "goes on after a rejection"
