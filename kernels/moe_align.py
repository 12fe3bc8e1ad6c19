"""Groups the choices of a router by expert, in whole blocks. It is a counting sort, and stable."""

import torch
import triton
import triton.language as tl

from kernelfuzz.kernels import _runtime

__all__ = ["moe_align"]

_CHUNK, _PER_WARP = 128, 16  # positions for each program, and for each warp of a lone one
_PADDED_AT_ONCE = tl.constexpr(64)


@triton.jit
def _local_ids(
    ids_ptr: tl.tensor, map_ptr: tl.tensor, count: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """This program's positions, and the local expert of each, or -1."""
    positions = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    experts = tl.load(ids_ptr + positions, positions < count, -1)
    if map_ptr is not None:
        experts = tl.load(map_ptr + experts, experts >= 0, -1)
    return positions, experts


@triton.jit(do_not_specialize=["count", "chunks"])
def _count(
    counts_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    count: tl.int32,
    chunks: tl.int64,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    _, experts = _local_ids(ids_ptr, map_ptr, count, CHUNK)
    counts = tl.histogram(tl.maximum(experts, 0), BINS, mask=experts >= 0)
    tl.store(counts_ptr + tl.arange(0, BINS) * chunks + tl.program_id(0), counts)


@triton.jit(do_not_specialize=["count", "chunks", "block"])
def _place(
    order_ptr: tl.tensor,
    block_experts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    running_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    count: tl.int32,
    chunks: tl.int64,
    block: tl.int32,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    positions, experts = _local_ids(ids_ptr, map_ptr, count, CHUNK)
    live, bins, lanes = experts >= 0, tl.maximum(experts, 0), tl.arange(0, CHUNK)
    # Each position has a column, since a sum down a column stays within its thread.
    alike = experts[:, None] == experts[None, :]
    rank = tl.sum((alike & (lanes[:, None] < lanes[None, :])).to(tl.int32), 0)
    if running_ptr is None:  # in the only chunk, each expert's first position stands for it
        own_count = tl.sum(alike.to(tl.int32), 0)
        padded = tl.where(live & (rank == 0), tl.cdiv(own_count, block) * block, 0)
        place = tl.sum(tl.where(experts[:, None] < experts[None, :], padded[:, None], 0), 0) + rank
    else:
        counts = tl.load(running_ptr + tl.arange(0, BINS) * chunks + chunks - 1)
        before = running_ptr + bins * chunks + tl.program_id(0) - 1
        rank += tl.load(before, live & (tl.program_id(0) > 0), 0)
        own_count, padded = tl.gather(counts, bins, 0), tl.cdiv(counts, block) * block
        place = tl.gather(tl.cumsum(padded, 0) - padded, bins, 0) + rank

    tl.store(total_ptr, tl.sum(padded, 0), tl.program_id(0) == 0)
    tl.store(order_ptr + place, positions, live)
    tl.store(block_experts_ptr + place // block, experts, live & (rank % block == 0))
    # The last position of each expert pads its block.
    last = live & (rank == own_count - 1)
    spare = tl.where(last, block - 1 - rank % block, 0)
    for start in range(0, tl.max(spare, 0), _PADDED_AT_ONCE):
        after = start + tl.arange(0, _PADDED_AT_ONCE)[None, :]
        tl.store(order_ptr + place[:, None] + 1 + after, count, after < spare[:, None])


def moe_align(
    ids: torch.Tensor, block: int, experts: int, *, expert_map: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns (order, block_experts, total), all int32.

    `order[:total]` lists the flat positions of `ids` by expert, and pads each expert's to whole
    blocks with T·k. `block_experts` names the expert of each block. What follows is undefined.

    Args:
        ids: [T, k] int32, with any strides. Positions that hold -1 are dropped.
        block: The positions in a block.
        experts: The number of experts, which is above every id.
        expert_map: [experts] int32: each expert's local id, or -1 to drop its positions.
    """
    device = ids.device
    _runtime.require("ids", ids, (None, None), [torch.int32], device)
    _runtime.require("expert_map", expert_map, (experts,), [torch.int32], device)
    if block < 1 or experts < 1:
        raise ValueError(f"block is {block} and experts is {experts}, but both should be positive")
    count = ids.numel()
    blocks = (count + min(count, experts) * (block - 1)) // block
    if blocks * block >= 2**31:
        raise ValueError(f"{count} positions and their padding are too many for int32")
    order, block_experts = ids.new_empty(blocks * block), ids.new_empty(blocks)
    if not count:
        return order, block_experts, ids.new_zeros(1)
    total, running, chunks = ids.new_empty(1), None, _runtime.cdiv(count, _CHUNK)
    given = (ids.contiguous(), _runtime.packed(expert_map), count, chunks)
    sizes = {"BINS": max(_runtime.power_of_2(experts), 256), "CHUNK": _CHUNK}
    if chunks == 1:
        chunk = max(_runtime.power_of_2(count), _PER_WARP)
        sizes = {"BINS": 0, "CHUNK": chunk, "num_warps": chunk // _PER_WARP}
    with _runtime.launching_on(device):
        if chunks > 1:
            running = ids.new_empty(sizes["BINS"], chunks)
            _count[(chunks,)](running, *given, **sizes)
            running.cumsum_(1)
        _place[(chunks,)](order, block_experts, total, running, *given, block, **sizes)
    return order, block_experts, total
