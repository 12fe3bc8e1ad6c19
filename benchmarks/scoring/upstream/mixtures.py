"""vLLM's tests of the experts, their alignment, and the GEMMs in 16 bits and in blocks."""

from itertools import product

import torch
from scoring.upstream.bench import close

_MIXTURES = (
    (1, 128, 128),
    (1, 2048, 128),
    (33, 2048, 128),
    (32768, 2048, 511),
    (40000, 1024, 1024),
)


def moe_experts(bench):
    """Shapes whose weights are over 64 times a batch's limit are left out."""
    for (tokens, inner, width), count, k in product(_MIXTURES, (8, 64, 192), (2, 6)):
        if count * inner * width > 64 * bench.largest // 3:
            continue
        shapes = (
            (bench.fit(tokens, k * inner), width),
            (count, 2 * inner, width),
            (count, width, inner),
        )
        x, w1, w2 = (torch.randn(shape, dtype=torch.bfloat16) / 10 for shape in shapes)
        weights, ids = torch.randn(len(x), count).softmax(1).topk(k)
        parts = torch.zeros(len(x), k, width)
        for expert in ids.unique():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = (x[rows].float() @ w1[expert].float().T).chunk(2, 1)
            down = (torch.nn.functional.silu(gate) * up) @ w2[expert].float().T
            parts[rows, slots] = down * weights[rows, slots, None]
        close(bench.target(x.clone(), w1, w2, weights, ids.int()), parts.sum(1), 0, 2e-2)
        if "expert_map" in bench.contract.options:
            here = torch.randperm(count)[: count // 4]
            expert_map = (
                torch.full((count,), -1).index_copy_(0, here, torch.arange(len(here))).int()
            )
            out = bench.target(x, w1[here], w2[here], weights, ids.int(), expert_map=expert_map)
            close(out, (parts * torch.isin(ids, here)[..., None]).sum(1), 0, 2e-2)


def _check_alignment(output, local, block):
    """Any value from T·k up passes for padding."""
    order, named, total = (part.long() for part in output)
    present = local[local >= 0]
    needed = (present.bincount() + block - 1) // block
    named, order = named[: total // block], order[:total]
    assert torch.equal(named[named >= 0].bincount(), needed), "the blocks' experts differ"
    listed = (order < len(local)) & (named >= 0).repeat_interleave(block)
    assert torch.equal(order[listed].sort().values, (local >= 0).nonzero().flatten()), "not all"
    assert torch.equal(local[order[listed]], named.repeat_interleave(block)[listed]), "misplaced"


def moe_align(bench):
    sizes = product((1, 3, 256, 2256, 4096), (1, 2, 16, 32), (32, 160, 256, 257), (32, 128))
    for tokens, k, count, block in sizes:
        ids = torch.rand(tokens, count).topk(k).indices
        _check_alignment(bench.target(ids.int(), block, count), ids.flatten(), block)
    every_other = torch.tensor([0, -1, 1, -1, 2, -1, 3, -1])
    for tokens, k in product((16, 32), (2, 4)) if "expert_map" in bench.contract.options else ():
        ids = torch.rand(tokens, 8).topk(k).indices
        output = bench.target(ids.int(), 64, 8, expert_map=every_other.int())
        _check_alignment(output, every_other[ids.flatten()], 64)


def gemm(bench):
    shapes = ((32, 16, 64), (64, 32, 16), (128, 16, 64))
    for (m, n, k), (dtype, slack) in product(shapes, ((torch.bfloat16, 0.1), (torch.half, 0.01))):
        a, b = torch.rand(m, k, dtype=dtype), torch.rand(k, n, dtype=dtype)
        close(bench.target(a, b.T, None, dtype), a.float() @ b.float(), slack, slack)


def block_gemm(bench):
    sizes = product((1, 7, 8, 83, 4096), (128, 512, 576, 7168), (256, 3884, 4096, 16384))
    for m, n, k in sorted({(bench.fit(m, k), bench.fit(n, k), k) for m, n, k in sizes}):
        a, b = ((torch.rand(rows, k) * 896 - 448).to(torch.float8_e4m3fn) for rows in (m, n))
        a_scale, b_scale = (torch.rand(rows, -(-k // 128)) / 100 for rows in (m, -(-n // 128)))
        left = a.float() * a_scale.repeat_interleave(128, 1)[:, :k]
        right = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
        due = (left @ right.T).bfloat16().float()
        out = bench.target(a, b, a_scale, b_scale, (128, 128), torch.bfloat16)
        assert (out.float() - due).abs().mean() < 1e-3 * due.abs().mean(), "values differ"
