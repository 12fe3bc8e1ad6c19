"""vLLM's and aiter's tests of the routers and the GEMMs."""

from itertools import product

import torch
from scoring.upstream.bench import close

from kernelfuzz.oracles import formats

_AITER_TOKENS = (1, 8, 64, 1024, 16384, 163840)
# The ends are aiter's. Between them are squares, and the layers of a large model.
_GEMMS = (
    *((1, 1, 1), (1024, 1024, 1024), (4096, 4096, 4096)),
    *((rows, *layer) for rows in (1, 32, 64, 256, 4096) for layer in ((1280, 8192), (8192, 1024))),
    (4096, 106496, 16384),
)


def _check_routing(output, scores, ranks, k, renormalize, scale=1):
    """The same experts, and weights at 1e-2. aiter only logs a mismatch; here it fails.

    Libraries compare ids, on seeds that have no tie. Comparing ranks does so on any seed.
    """
    weights, ids = output[0], output[1].long()
    assert ((ids >= 0) & (ids < scores.shape[1])).all(), "an expert is out of range"
    assert (ids.sort().values.diff() > 0).all(), "an expert is there twice"
    close(ranks.gather(1, ids).sort(descending=True).values, ranks.topk(k).values, 1e-6, 0)
    due = scores.gather(1, ids)
    close(weights, scale * (due / due.sum(1, keepdim=True) if renormalize else due), 1e-2, 1e-2)


def moe_gate(bench):
    vllm = [(*shape, k) for shape in product((1, 33, 56), (6, 16)) for k in (3, 4)]
    aiter = [(*shape, 8) for shape in bench.shapes(_AITER_TOKENS, (128, 256))]
    for (tokens, experts, k), renormalize in product(vllm + aiter, (False, True)):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            logits = torch.randn(tokens, experts, dtype=dtype)
            scores = logits.float().softmax(1)
            _check_routing(bench.target(logits, k, renormalize), scores, scores, k, renormalize)


def grouped_moe_gate(bench):
    models = {(256, 8, 4, 8): _AITER_TOKENS, (384, 1, 1, 8): _AITER_TOKENS}
    models |= {(896, 1, 1, 16): _AITER_TOKENS, (16, 8, 2, 2): (1, 33, 64)}
    for ((experts, groups, kept, k), batches), renormalize in product(
        models.items(), (False, True)
    ):
        for tokens, _ in bench.shapes(batches, (experts,)):
            logits, bias = torch.randn(tokens, experts), torch.randn(experts)
            ranks = (logits.sigmoid() + bias).view(tokens, groups, -1)
            best = ranks.topk(2).values.sum(2).topk(kept).indices
            dropped = torch.ones(tokens, groups, dtype=torch.bool).scatter_(1, best, False)
            ranks = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1)
            output = bench.target(logits, bias, k, groups, kept, renormalize, 2.5)
            _check_routing(output, logits.sigmoid(), ranks, k, renormalize, 2.5)


def _gemm_shapes(bench):
    """N stays a multiple of 64. Fewer rows still reach each library's thresholds of M."""
    shapes = [(min(m, max(bench.fit(m, k), 256)), bench.fit(n, k), k) for m, n, k in _GEMMS]
    return list(dict.fromkeys(shapes))


def _per_row(values, dtype):
    scale = values.abs().amax(1, keepdim=True) / (127 if dtype == torch.int8 else 448)
    return (values / scale).to(dtype), scale


def w8a8_gemm(bench):
    for (m, n, k), dtype in product(_gemm_shapes(bench), (torch.int8, torch.float8_e4m3fn)):
        (a, a_scale), (b, b_scale) = (_per_row(torch.randn(rows, k), dtype) for rows in (m, n))
        bias = torch.rand(n) * 10
        due = (a.float() @ b.float().T * a_scale * b_scale.T + bias).bfloat16()
        out = bench.target(a, b, a_scale, b_scale, bias, torch.bfloat16)
        close(out, due, 1e-2, 0.03 if dtype == torch.int8 else 0.02)


def mxfp4_gemm(bench):
    for (m, n, k), flags in product(_gemm_shapes(bench)[1:], bench.both_ways("preshuffled")):
        a, b = (torch.randint(256, (rows, k // 2), dtype=torch.uint8) for rows in (m, n))
        scales = [torch.randint(124, 128, (rows, k // 32), dtype=torch.uint8) for rows in (m, n)]
        left, right = (
            formats.from_mxfp4(x, s).float() for x, s in zip((a, b), scales, strict=True)
        )
        if flags.get("preshuffled"):
            b, scales[1] = formats.shuffle(b), formats.shuffle_scales(scales[1])
        out = bench.target(a, b, *scales, torch.bfloat16, **flags)
        close(out, (left @ right.T).bfloat16(), 0, 1e-2)


def tuned_lookup(bench):
    """We know of no test of its own. A GEMM's test calls it, on one GPU, and needs it to return."""
    for shape in _GEMMS:
        bench.target("gfx942", 304, torch.int8, *shape)
