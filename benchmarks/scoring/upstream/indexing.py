"""The tests of the windowed top-k and of the logits, from five libraries."""

from itertools import product

import torch
from scoring.upstream.bench import close, integers, same

from kernelfuzz.oracles import formats

INF = torch.inf
_HEADS = ((32, 64), (32, 128), (64, 64), (64, 128))
_RERUNS = 2  # of DeepGEMM's 20


def _inside(ks, ke, width):
    return (torch.arange(width) >= ks[:, None]) & (torch.arange(width) < ke[:, None])


def _check_selection(ids, scores, ks, ke, k):
    """TensorRT-LLM's check, the strictest: the count, and the sorted values at 1e-5."""
    given, columns = ids != -1, ids.long() + ks[:, None]
    assert torch.equal(given.sum(1), (ke - ks).clamp(max=k).long()), "the counts differ"
    assert ((columns >= 0) & (columns < scores.shape[1]))[given].all(), "an index is out of range"
    chosen = scores.gather(1, columns * given).masked_fill(~given, -INF)
    due = scores.masked_fill(~_inside(ks, ke, scores.shape[1]), -INF).topk(min(k, scores.shape[1]))
    close(chosen.topk(due.values.shape[1]).values, due.values, 1e-5, 1e-5)


def _decode_ends(rows, next_n, width):
    place = torch.arange(rows, dtype=torch.int32)
    return integers(next_n, width, (rows,))[place // next_n] - next_n + place % next_n + 1


def _last_ten_bits(rows, width):
    return (0x3F900000 + integers(1024, (rows, width))).view(torch.float32)


def window_top_k(bench):
    def check(scores, ke, k, ks=None):
        ks = torch.zeros_like(ke) if ks is None else ks
        _check_selection(bench.target(scores, ks, ke, k), scores, ks, ke, k)

    def masked(scores, ke):
        return scores.masked_fill(~_inside(ke * 0, ke, scores.shape[1]), -INF)

    # TensorRT-LLM
    for k, next_n in product((128, 2048), (1, 2)):
        for rows, width in bench.shapes((1, 64, 512, 2048), (4096, 8192, 32768)):
            ke = _decode_ends(rows, next_n, width)
            check(masked(torch.rand(rows, width), ke), ke, k)
    # vLLM
    for k in (2048, 3000):
        for width in (1, 32, 2050):
            ke = torch.arange(1, width + 1, dtype=torch.int32)[-bench.fit(width, width) :]
            check(torch.randn(len(ke), width), ke, k)
        shapes = [*bench.shapes((1, 2, 2048), (20000,)), *bench.shapes((2,), (300_000,))]
        for (rows, width), (next_n, values) in product(
            shapes, [(1, torch.randn), (8, _last_ten_bits)]
        ):
            check(values(rows, width), _decode_ends(rows, next_n, width), k)
    # SGLang, without its allowance of five wrong indices
    for rows, length in bench.shapes((1, 132, 256, 4096), (2048, 4096, 16384, 65536)):
        ks = integers(2048, (rows,)) * (bench.contract.starts == "any")
        check(torch.randn(rows, length + 2048), ks + length, 2048, ks)


def _fp8(bench):
    """Each library tests its GPU's own format."""
    return (bench.contract.dtypes or [torch.float8_e4m3fn])[0]


def _quantised(keys, dtype):
    scale = keys.abs().amax(-1) / torch.finfo(dtype).max
    return (keys / scale[..., None]).to(dtype), scale


def _logits(q, keys, scale, weights):
    dots = (q.float() @ keys.float().transpose(-1, -2)).relu()
    return (dots * weights[..., None]).sum(-2) * scale


def _check_logits(call, due, inside, clean):
    out = call()
    assert not clean or torch.equal(out == -INF, ~inside), "the masks differ"
    x, y = (values.masked_fill(~inside, 0).double() for values in (out, due))
    assert 1 - 2 * (x * y).sum() / (x * x + y * y).sum() < 5e-6, "the logits differ"
    for _ in range(_RERUNS):
        assert torch.equal(call()[inside], out[inside]), "a rerun differs"


def _dense_cases(bench):
    aiter = [(1, 1), (17, 76), (61, 113), (61, 1024), (128, 1024), (1024, 1024), (1024, 1560)]
    for (rows, width), (heads, size) in product([*aiter, (2048, 8192), (8192, 65536)], _HEADS):
        rows = bench.fit(rows, width * heads)
        q = torch.randn(rows, heads, size).to(_fp8(bench))
        keys, scale = _quantised(torch.randn(width, size), _fp8(bench))
        ke = torch.arange(width - rows + 1, width + 1, dtype=torch.int32)
        yield q, keys, scale, torch.randn(rows, heads), same(0, rows), ke


def mqa_logits(bench):
    for args, flags in product(_dense_cases(bench), bench.both_ways("clean_logits")):
        due, inside = _logits(*args[:4]), _inside(*args[4:], len(args[1]))
        clean = bench.contract.cleans or flags.get("clean_logits")
        _check_logits(lambda a=args, f=flags: bench.target(*a, **f), due, inside, clean)


def indexer(bench):
    """No library tests the two together. These are the logits' inputs under the top-k's check."""
    for args, k in product(_dense_cases(bench), (128, 2048)):
        _check_selection(bench.target(*args, k), _logits(*args[:4]), *args[4:], k)


def paged_mqa_logits(bench):
    block, heads, size = 64, 64, 128
    shapes = bench.shapes((256, 4096), (8192, 65536), size)
    for (batch, mean), next_n, flags in product(shapes, (1, 2), bench.both_ways("preshuffled")):
        lengths, width = integers(int(0.7 * mean), int(1.3 * mean), (batch,)), mean * 21 // 16
        table = torch.randperm(batch * width // block, dtype=torch.int32).view(batch, -1)
        keys, scale = _quantised(torch.randn(table.numel(), block, size), _fp8(bench))
        codes = keys.view(torch.uint8)
        codes = formats.shuffle(codes) if flags.get("preshuffled") else codes
        cache = torch.cat([codes.flatten(1), scale.view(torch.uint8)], 1).view(
            -1, block, 1, size + 4
        )
        q = torch.randn(batch, next_n, heads, size).to(_fp8(bench))
        weights = torch.randn(batch, next_n, heads)
        own_keys, own_scale = (
            x[table.long()].flatten(1, 2)[:, None] for x in (keys.float(), scale)
        )
        due = _logits(q, own_keys, own_scale, weights).flatten(0, 1)
        ke = (lengths[:, None] + torch.arange(1 - next_n, 1)).flatten()
        args = (q, cache, weights.flatten(0, 1), lengths, table, width)
        inside = _inside(ke * 0, ke, width)
        _check_logits(lambda a=args, f=flags: bench.target(*a, **f), due, inside, clean=False)
