"""For each unseen fault, its report's trigger and a neighbour just outside it.

A function has the name of its kernel, and gives the one or the other. Sizes that play no part in
the trigger are small.
"""

import itertools

import torch

from kernelfuzz._core.case import Case
from kernelfuzz._core.layout import Layout

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def case(layouts=None, **args):
    return Case(args, layouts or {})


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def starts_of(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def skips_a_turn_of_its_histograms(hit):
    """The first of 66 groups filters a row, skips one, and filters another."""
    k = ints([50] + [57_593] * 131 + [50])
    k[66] = 57_593 if hit else 50
    logits = noise(1, 57_593).repeat(133, 1)
    logits[0] = 1 + torch.rand(57_593) / 256
    logits[0, :60] = 1 + (255 - torch.arange(60) / 2) / 2**15
    return case(logits=logits, k=k, p=None)


def takes_top_ks_survivors_for_all(hit):
    return case(logits=noise(1, 100), k=ints([1 if hit else 100]), p=torch.tensor([0.8]))


def hashes_ranks_if_any_row_filters(hit):
    """One row is tried alone. Among so many tokens, it seldom draws the same one by chance."""
    k = ints([1 if hit else 1024] + [1024] * 7)
    return case(logits=noise(8, 1024), k=k, p=None, seed=0, row_seeds=torch.arange(8))


def redraws_from_the_first_step(hit):
    """A sure draft is accepted, and the bonus token has the same law or another."""
    target = torch.eye(2)[[0, 1 if hit else 0]][None]
    return case(
        draft_probs=target[:, :1].clone(), draft_ids=ints([[0]]), target_probs=target, seed=0
    )


def ranks_its_whole_last_vector(hit):
    scores = torch.arange(8.0)[None]
    return case(scores=scores, ks=ints([0]), ke=ints([5 if hit else 8]), k=4)


def takes_the_width_for_the_stride(hit):
    width = 900 if hit else 1024
    layouts = {"scores": Layout(padding=-width % 256)}
    return case(layouts, scores=noise(2, width), ks=ints([0, 0]), ke=ints([width] * 2), k=512)


def counts_its_queries_backwards(hit):
    queries = 4 if hit else 2
    keys, scales = noise(8, 32, dtype=E4M3), torch.ones(8, 1)
    return case(
        q=noise(1, queries, 8, 32, dtype=E4M3),
        kv_cache=torch.cat([keys.view(torch.uint8), scales.view(torch.uint8)], 1)[:, None, None],
        weights=noise(queries, 8),
        context_lens=ints([8]),
        block_table=ints([range(8)]),
        max_len=8,
    )


def has_one_tile_with_other_weights(hit):
    return case(logits=noise(4, 128), k=8 if hit else 7, renormalize=False, scoring="sigmoid")


def returns_logits_unless_it_renormalises(hit):
    return case(logits=noise(4, 60), k=4, renormalize=not hit)


def has_one_expert_for_each_thread(hit):
    return case(logits=noise(4, 512 if hit else 256), k=10, renormalize=True)


def counts_groups_for_experts(hit):
    groups = {"groups": 1, "top_groups": 1} if hit else {"groups": 8, "top_groups": 1}
    return case(logits=noise(4, 256), bias=noise(256), k=8, **groups, renormalize=True, scale=2.5)


def takes_an_even_k_for_whole_tiles(hit):
    a, b = torch.randint(-128, 128, (2, 4, 34 if hit else 33), dtype=torch.int8)
    scales = {"a_scale": torch.ones(4, 1), "b_scale": torch.ones(4, 1)}
    return case(a=a, b=b, **scales, bias=None, out_dtype=torch.float32)


def _block_gemm(rows, depth, block):
    blocks = -(-depth // block)
    return case(
        a=noise(rows, depth, dtype=E4M3),
        b=noise(block, depth, dtype=E4M3),
        a_scale=(1 + torch.rand(rows, blocks)) / 100,
        b_scale=(1 + torch.rand(1, blocks)) / 100,
        block=(block, block),
        out_dtype=BF16,
    )


def loads_scales_without_a_mask(hit):
    return _block_gemm(63 if hit else 64, 128, 128)


def never_applies_its_last_scale(hit):
    return _block_gemm(4, 384 if hit else 383, 256)


def fails_on_few_rows(hit):
    rows = 16 if hit else 32
    a, b = (torch.randint(256, (n, 128), dtype=torch.uint8) for n in (rows, 32))
    a_scale, b_scale = (torch.randint(120, 130, (n, 8), dtype=torch.uint8) for n in (rows, 32))
    return case(a=a, b=b, a_scale=a_scale, b_scale=b_scale, out_dtype=BF16)


def _attention(queries, keys, heads, width, block):
    """One request, and one KV head."""
    blocks = -(-keys // block)
    return case(
        q=noise(queries, heads, width, dtype=FP16),
        k_cache=noise(blocks, block, 1, width, dtype=FP16),
        v_cache=noise(blocks, block, 1, width, dtype=FP16),
        query_starts=ints([0, queries]),
        context_lens=ints([keys]),
        block_table=ints([range(blocks)]),
        scale=width**-0.5,
    )


def keeps_stale_pages_of_values(hit):
    return _attention(1, 64, 4, 256, 32 if hit else 64)


def merges_splits_into_other_heads(hit):
    return _attention(160, 200, 7 if hit else 8, 64, 16)


def reduces_one_warp_of_partitions(hit):
    made = _attention(1, 16_385 if hit else 16_384, 1, 128, 16)
    made.args["k_cache"][-1] = made.args["q"]  # so that the last keys count
    return made


def writes_one_split_to_a_null_pointer(hit):
    batch = 129 if hit else 128
    return case(
        q=noise(batch, 1, 32, 576, dtype=BF16),
        cache=noise(batch, 4, 576, dtype=BF16),
        context_lens=ints([4] * batch),
        block_table=ints(range(batch))[:, None],
        scale=576**-0.5,
    )


def aligns_only_its_loads(hit):
    k, v = noise(2, 1, 1, 46, dtype=BF16)
    k_cache, v_cache = noise(2, 2, 16, 1, 46, dtype=BF16)
    return case(k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=torch.tensor([17 if hit else 16]))


def _experts(tokens, choices, hidden, inner):
    return case(
        x=noise(tokens, hidden, dtype=BF16),
        w1=noise(choices, 2 * inner, hidden, dtype=BF16),
        w2=noise(choices, hidden, inner, dtype=BF16),
        weights=torch.rand(tokens, choices),
        ids=ints(range(choices)).repeat(tokens, 1),
    )


def cuts_the_last_chunks_buffer_short(hit):
    return _experts(65_546 if hit else 65_536, 2, 2, 2)


def wraps_a_permuted_rows_offset(hit):
    """The neighbour is a distant one, since a call just below 2³¹ elements takes minutes."""
    return _experts(131_072 if hit else 16, 8, 8, 2048)


def asks_for_too_much_shared_memory(hit):
    ids = torch.randint(256, (8192 if hit else 8191, 8), dtype=torch.int32)
    return case(ids=ids, block=64, experts=256)


def reduces_within_one_subgroup(hit):
    return case(x=noise(4, 1024, dtype=BF16), group=512 if hit else 256, dtype=E4M3)


def misaligns_its_shared_row(hit):
    x, residual, weights = noise(3, 1, 3584 if hit else 4096, dtype=FP16)
    return case(x=x, weight=weights[0], eps=1e-6, residual=residual)


def needs_a_power_of_two_of_threads(hit):
    return case(x=noise(2, 2 * (1408 if hit else 1024), dtype=BF16), activation="silu")


def finds_its_sines_by_the_padded_width(hit):
    angles = noise(4, 48 if hit else 64)
    q, k = noise(2, 2, 1, 128, dtype=BF16)
    table = torch.cat([angles.cos(), angles.sin()], 1)
    return case(q=q, k=k, positions=torch.tensor([1, 2]), cos_sin=table, neox=True)


def reads_past_its_last_thread(hit):
    length = 1024 if hit else 1018
    return case(
        x=noise(length, 4, dtype=BF16),
        weight=noise(4, 4, dtype=BF16),
        bias=None,
        states=noise(1, 4, 3, dtype=BF16),
        starts=starts_of([length]),
        slots=ints([0]),
        has_state=torch.tensor([True]),
    )


def _delta(lengths, heads, width, gates, beta):
    tokens = sum(lengths)
    q, k = (0.99 * torch.nn.functional.normalize(noise(2, tokens, 1, width), dim=-1)).half()
    return case(
        q=q,
        k=k,
        v=noise(tokens, heads, width, dtype=FP16),
        g=gates * torch.rand(tokens, heads),
        beta=torch.full((tokens, heads), beta),
        states=noise(len(lengths), heads, width, width),
        starts=starts_of(lengths),
        slots=ints(range(len(lengths))),
        scale=width**-0.5,
    )


def outgrows_the_grids_second_axis(hit):
    return _delta([1] * (512 if hit else 511), 128, 2, gates=-1.0, beta=0.5)


def decays_to_each_threads_last_column(hit):
    """The report's lengths, and decays and shares near 1."""
    return _delta([64, 111, 192] if hit else [58], 1, 128, gates=-0.01, beta=0.995)
