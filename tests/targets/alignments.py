"""The grouping of tokens by expert: correct kernels, and faulty ones of each kind."""

import torch
import torch.nn.functional as F

import kernelfuzz

from targets.mixtures import local

everything = kernelfuzz.target("moe_align", options=["expert_map"], negative_ids=True)


def grouped(groups, block, count, blocks_for=None):
    """By a stable sort, into buffers with no room to spare. Group -1 is dropped."""
    groups = groups.flatten()
    counts = groups[groups >= 0].bincount(minlength=count)
    blocks = blocks_for(counts) if blocks_for else (counts + block - 1) // block
    sorted_groups, positions = (part[(groups < 0).sum() :] for part in groups.sort(stable=True))
    shift = (blocks * block - counts).cumsum(0) - (blocks * block - counts)
    order = groups.new_full((int(blocks.sum()) * block,), len(groups))
    order[torch.arange(len(positions), device=order.device) + shift[sorted_groups]] = positions
    named = torch.arange(count, device=order.device).repeat_interleave(blocks)
    return order.int(), named.int(), order.new_tensor([len(order)]).int()


@everything
def reference(ids, block, experts, expert_map=None):
    return grouped(local(ids, expert_map), block, experts)


@everything
def marks_each_absent_expert(ids, block, experts, expert_map=None):
    """It groups by global id with a bucket for -1, and leaves its long buffers' ends unwritten."""
    order, named, total = grouped(ids.long() + 1, block, experts + 1)
    spare = ids.new_empty(experts + 3)
    return torch.cat([order, spare]), torch.cat([local(named - 1, expert_map).int(), spare]), total


@everything
def backwards_in_python(ids, block, experts, expert_map=None):
    """The absent experts share blocks, which come last."""
    lists, order, named = {}, [], []
    for position, expert in enumerate(local(ids, expert_map).flatten().tolist()):
        lists.setdefault(expert, []).append(position)
    for expert in sorted(lists, reverse=True):
        order += lists[expert][::-1] + [ids.numel()] * (-len(lists[expert]) % block)
        named += [expert] * (len(order) // block - len(named))
    return tuple(ids.new_tensor(values) for values in (order, named, [len(order)]))


CORRECT = ["reference", "marks_each_absent_expert", "backwards_in_python"]


def scatters_only_the_first_position(ids, *rest):
    order, named, total = reference(ids, *rest)
    return order.where(order == 0, ids.numel()), named, total


@kernelfuzz.target("moe_align", negative_ids=True)
def counts_minus_one_before_its_counters(ids, block, experts):
    return reference(ids % experts, block, experts)


@kernelfuzz.target("moe_align", negative_ids=True)
def gives_invalid_ids_to_expert_0(ids, block, experts):
    order, named, total = marks_each_absent_expert(ids, block, experts)
    return order, named.clamp(min=0), total


def pads_a_full_block_again(ids, block, experts):
    return grouped(ids.long(), block, experts, lambda counts: (counts // block + 1) * (counts > 0))


def gives_an_idle_expert_a_block(ids, block, experts):
    return grouped(
        ids.long(), block, experts, lambda counts: (counts - 1).clamp(min=0) // block + 1
    )


def pads_with_the_number_of_tokens(ids, *rest):
    order, named, total = reference(ids, *rest)
    return order.where(order < ids.numel(), len(ids)), named, total


def leaves_its_padding_unwritten(ids, *rest):
    order, named, total = reference(ids, *rest)
    return order.where(order < ids.numel(), torch.empty_like(order)), named, total


def sizes_small_buffers_for_one_position_less(ids, block, experts):
    order, named, total = reference(ids, block, experts)
    return order[: (ids.numel() - 1) * block] if 1 < ids.numel() <= experts else order, named, total


@kernelfuzz.target("moe_align", options=["expert_map"])
def names_blocks_by_global_id(ids, block, experts, expert_map=None):
    return grouped(ids.long().where(local(ids, expert_map) >= 0, -1), block, experts)


def counts_only_1024_experts(ids, block, experts):
    return grouped(ids.long().where(ids < 1024, -1), block, experts)


def keeps_ids_in_8_bits(ids, block, experts):
    return reference(ids % 256, block, experts)


def keeps_positions_in_16_bits(ids, *rest):
    order, named, total = reference(ids, *rest)
    return order.where(order == ids.numel(), order % 2**16), named, total


def reads_ids_as_packed(ids, *rest):
    near = ids.stride(0) < 2**20 > ids.stride(1)
    packed = ids.as_strided(ids.shape, (ids.shape[1], 1)) if near else ids
    return reference(packed.clamp(0, rest[1] - 1), *rest)


def gives_two_positions_one_place(ids, block, experts):
    """As a counter does that is not atomic, once an expert has more than 1,024."""
    order, named, total = reference(ids, block, experts)
    if ids.flatten().bincount().max() > 1024:
        first = int((named == named.mode().values).nonzero()[0]) * block
        order[first] = order[first + 1]
    return order, named, total


@kernelfuzz.target("moe_align", options=["expert_map"])
def names_an_absent_experts_empty_block(ids, block, experts, expert_map=None):
    order, named, total = reference(ids, block, experts, expert_map)
    if (local(ids, expert_map) < 0).any():
        order, named = F.pad(order, (0, block), value=ids.numel()), F.pad(named, (0, 1))
    return order, named, total.new_tensor([len(order)])


# engine/test_detection.py takes this one through a worker, and ops/test_experts.py has them all.
FAULTY = {"leaves_its_padding_unwritten": "invalid wrong"}
