"""Attention over a paged cache, with an online softmax. It serves all three attention operations.

A row is one query with one head. A request's rows for one KV head are numbered query by query, so
a tile of them shares its keys whatever the ratio of heads. One program takes one tile through one
split of the keys that it sees. Scores are kept in units of log 2.
"""

import triton
import triton.language as tl

from kernelfuzz.kernels import _narrow

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _find_request(
    starts_ptr: tl.tensor,
    tile: tl.tensor,
    requests: tl.tensor,
    group: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's request, and its number there. No count of tiles is needed from the host.

    Request b's tiles begin at starts[b]·group // BLOCK_M + b, which leaves room for all of them.
    """
    low, high = tl.zeros_like(requests), requests
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts_ptr + middle) * group // BLOCK_M + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, tile - tl.load(starts_ptr + low) * group // BLOCK_M - low


@triton.jit
def _load_vectors(
    vector_ptrs: tl.tensor,
    stride: tl.tensor,
    mask_vector: tl.tensor,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Elements FIRST to END of each vector. What is masked is 0, since 0 · NaN would spread."""
    offs_d = FIRST + tl.arange(0, BLOCK)[None, :].to(tl.int64)
    mask = mask_vector[:, None] & (offs_d < END)
    return _narrow.from_fp8(tl.load(vector_ptrs[:, None] + offs_d * stride, mask, 0.0), FORMAT)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-2 * tl.abs(x))  # cannot overflow
    return tl.where(x < 0, small - 1, 1 - small) / (1 + small)


@triton.jit
def _base(top: tl.tensor) -> tl.tensor:
    """What to take off the scores. A row that has seen no key avoids -inf - -inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def _store_rows(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    rows: tl.tensor,
    mask_row: tl.tensor,
    offs_d: tl.tensor,
    weighted: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """A row without keys gets 0, and an lse of -inf."""
    total = tl.where(total > 0, total, 1.0)
    mask = mask_row[:, None] & (offs_d[None, :] < WIDTH)
    tl.store(out_ptr + rows[:, None] * WIDTH + offs_d[None, :], weighted / total[:, None], mask)
    if lse_ptr is not None:
        tl.store(lse_ptr + rows, (top + tl.log2(total)) * _LN_2, mask_row)


@triton.jit(
    do_not_specialize=[
        *("starts_ptr", "lengths_ptr", "table_ptr", "slopes_ptr", "sinks_ptr"),
        *("requests", "queries", "kv_heads", "group", "length", "behind", "ahead"),
        *("stride_tb", "stride_tw"),
    ]
)
def attention_kernel(
    out_ptr: tl.tensor,  # [tokens, H, splits, WIDTH]
    lse_ptr: tl.tensor,  # [tokens, H, splits], or None
    q_ptr: tl.tensor,  # [requests, queries, H, HEAD_SIZE]
    k_ptr: tl.tensor,  # [blocks, PAGE, kv_heads, HEAD_SIZE]
    v_ptr: tl.tensor,  # the same, or None if the values are the keys' first WIDTH elements
    starts_ptr: tl.tensor,  # None if each request has `queries` queries
    lengths_ptr: tl.tensor,  # None if each has `length` keys, of which block -1 is skipped
    table_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    stride_tb: tl.int64,
    stride_tw: tl.int64,
    requests: tl.int32,
    queries: tl.int32,
    kv_heads: tl.int32,
    group: tl.int64,  # query heads for each KV head
    length: tl.int32,
    behind: tl.int32,  # how far a query sees on either side of its own position
    ahead: tl.int32,
    scale: tl.float32,
    v_scale: tl.float32,
    softcap: tl.tensor,
    FORMAT: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # The last tiles see the most keys, so they start first.
    item = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    tile, kv_head = item // kv_heads, item % kv_heads
    split, splits = tl.program_id(1), tl.num_programs(1)
    if starts_ptr is None:
        tiles = tl.cdiv(queries * group, BLOCK_M)
        request, tile = tile // tiles, tile % tiles
        first_token = request * queries
        q_ptr += request * q_strides[0]
    else:
        request, tile = _find_request(starts_ptr, tile, requests, group, BLOCK_M)
        first_token = tl.load(starts_ptr + request).to(tl.int64)
        queries = (tl.load(starts_ptr + request + 1) - first_token).to(tl.int32)
        q_ptr += first_token * q_strides[1]
    if tile * BLOCK_M >= queries * group:
        return
    if lengths_ptr is not None:
        length = tl.load(lengths_ptr + request)

    offs_m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    query, head = offs_m // group, kv_head * group + offs_m % group
    mask_row = query < queries
    q_ptrs = q_ptr + query * q_strides[1] + head * q_strides[2]
    q = _load_vectors(q_ptrs, q_strides[3], mask_row, 0, WIDTH, BLOCK_D, "native")
    REST: tl.constexpr = HEAD_SIZE - WIDTH  # MLA's rotary part, which is in no value
    if REST > 0:
        q_rest = _load_vectors(q_ptrs, q_strides[3], mask_row, WIDTH, HEAD_SIZE, REST, "native")

    # Each row sees the keys from `first` to `last`. The tile's keys are shared among the splits.
    position = length - queries + tl.minimum(query, queries - 1).to(tl.int32)
    first, last = tl.maximum(position - behind, 0), tl.minimum(position + ahead, length - 1)
    start, end = tl.min(first), tl.max(last) + 1
    share = tl.cdiv(tl.maximum(end - start, 0), splits * BLOCK_N) * BLOCK_N
    start += split * share
    end = tl.minimum(start + share, end)

    top = tl.full([BLOCK_M], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    weighted = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if sinks_ptr is not None:  # one more key, which only the first split counts
        top = tl.load(sinks_ptr + head, split == 0, -float("inf")) * _LOG2_E
        total += tl.where(split == 0, 1.0, 0.0)
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + head) * _LOG2_E

    for tile_start in range(start, end, BLOCK_N):
        offs_n = tile_start + tl.arange(0, BLOCK_N)
        mask_key = offs_n < end
        entry_ptrs = table_ptr + request * stride_tb + offs_n // PAGE * stride_tw
        blocks, slots = tl.load(entry_ptrs, mask_key, -1).to(tl.int64), (offs_n % PAGE).to(tl.int64)
        if lengths_ptr is None:
            mask_key = blocks >= 0
            visible = mask_key[None, :]
        else:
            visible = (offs_n[None, :] >= first[:, None]) & (offs_n[None, :] <= last[:, None])

        k_ptrs = k_ptr + blocks * k_strides[0] + slots * k_strides[1] + kv_head * k_strides[2]
        k = _load_vectors(k_ptrs, k_strides[3], mask_key, 0, WIDTH, BLOCK_D, FORMAT).to(q.dtype)
        dots = tl.dot(q, tl.trans(k))
        if REST > 0:
            k_rest = _load_vectors(k_ptrs, k_strides[3], mask_key, WIDTH, HEAD_SIZE, REST, FORMAT)
            dots = tl.dot(q_rest, tl.trans(k_rest), dots)
        if softcap is None:
            scores = dots * (scale * _LOG2_E)
        else:
            scores = _tanh(dots * (scale / softcap)) * (softcap * _LOG2_E)
        if slopes_ptr is not None:
            scores -= slopes[:, None] * (position[:, None] - offs_n[None, :])
        scores = tl.where(visible, scores, -float("inf"))

        if v_ptr is None:
            v = k
        else:
            v_ptrs = v_ptr + blocks * v_strides[0] + slots * v_strides[1] + kv_head * v_strides[2]
            v = _load_vectors(v_ptrs, v_strides[3], mask_key, 0, WIDTH, BLOCK_D, FORMAT).to(q.dtype)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = _base(new_top)
        weights, decay = tl.exp2(scores - base[:, None]), tl.exp2(top - base)
        weighted = tl.dot(weights.to(q.dtype), v, weighted * decay[:, None])
        total, top = total * decay + tl.sum(weights, 1), new_top

    rows = ((first_token + query) * (kv_heads * group) + head) * splits + split
    offs_d = tl.arange(0, BLOCK_D)
    _store_rows(out_ptr, lse_ptr, rows, mask_row, offs_d, weighted * v_scale, total, top, WIDTH)


@triton.jit(do_not_specialize=["row_count", "splits"])
def merge_kernel(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    row_count: tl.int64,
    splits: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Joins the splits' results, each of which weighs the exponential of its lse."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    offs_s, offs_d = tl.arange(0, BLOCK_S), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    places = rows[:, None] * splits + offs_s[None, :]
    mask = (rows < row_count)[:, None] & (offs_s < splits)[None, :]
    part_lse = tl.load(part_lse_ptr + places, mask, -float("inf"))
    part_ptrs = parts_ptr + places[:, :, None] * WIDTH + offs_d[None, None, :]
    parts = tl.load(part_ptrs, mask[:, :, None] & (offs_d < WIDTH)[None, None, :], 0.0)

    top = tl.max(part_lse, 1)
    weights = tl.exp(part_lse - _base(top)[:, None])
    weighted, total = tl.sum(weights[:, :, None] * parts, 1), tl.sum(weights, 1)
    mask_row = rows < row_count
    _store_rows(out_ptr, lse_ptr, rows, mask_row, offs_d, weighted, total, top * _LOG2_E, WIDTH)
