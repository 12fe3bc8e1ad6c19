"""RoPE: correct kernels, and faulty ones of each kind."""

import functools

import torch

import kernelfuzz

from targets.norms import truncated
from targets.reported.masking import wraps

takes_all = functools.partial(kernelfuzz.target, "rope", options=["inverse"])


def halves(heads, half, neox):
    rotated = heads[..., : 2 * half]
    return rotated.chunk(2, dim=-1) if neox else (rotated[..., 0::2], rotated[..., 1::2])


def turned(a, b, cos, sin):
    a, b, cos, sin = a.float(), b.float(), cos.float(), sin.float()
    return a * cos - b * sin, b * cos + a * sin


def rotate(
    q,
    k,
    positions,
    cos_sin,
    neox,
    inverse=False,
    *,
    rows=lambda table, positions: table[positions],
    split=halves,
    turn=turned,
):
    cos, sin = rows(cos_sin, positions)[:, None].chunk(2, dim=-1)
    for heads in (q,) if k is None else (q, k):
        a, b = split(heads, cos.shape[-1], neox)
        new_a, new_b = turn(a, b, cos, -sin if inverse else sin)
        a.copy_(new_a)
        b.copy_(new_b)
    return q, k


def variant(terms=None, **steps):
    return takes_all(**terms or {})(lambda *args, **options: rotate(*args, **options, **steps))


def _in_16_bits(a, b, cos, sin):
    cos, sin = cos.to(a.dtype), sin.to(a.dtype)
    return a * cos - b * sin, b * cos + a * sin


def _as_complex_numbers(a, b, cos, sin):
    product = torch.complex(a.float(), b.float()) * torch.complex(cos.float(), sin.float())
    return product.real, product.imag


reference = variant({"intermediates": "fp32"})
in_16_bits = variant(turn=_in_16_bits)
as_complex_numbers = variant({"intermediates": "fp32"}, turn=_as_complex_numbers)

CORRECT = ["reference", "in_16_bits", "as_complex_numbers"]


def _across_the_head(heads, half, neox):
    middle = heads.shape[2] // 2
    return (heads[..., :half], heads[..., middle:][..., :half]) if neox else halves(heads, half, 0)


def _from_the_new_a(a, b, cos, sin):
    new_a = turned(a, b, cos, sin)[0]
    return new_a, turned(new_a, b, cos, sin)[1]


def _up_to_a_power_of_two(heads, half, neox):
    return halves(heads[:, : 2 ** (heads.shape[1].bit_length() - 1)], half, neox)


def _far_rows_as_the_first(table, positions):
    return table[positions.masked_fill(wraps(table)[positions], 0)]


always_pairs_halves = variant(split=lambda heads, half, neox: halves(heads, half, True))
pairs_by_the_heads_width = variant(split=_across_the_head)
rotates_the_last_columns = variant(split=lambda x, n, neox: halves(x[..., -2 * n :], n, neox))
rounds_its_heads_down = variant(split=_up_to_a_power_of_two)
reads_what_it_has_written = variant(turn=_from_the_new_a)
rounds_the_table_to_bf16 = variant(rows=lambda table, positions: table[positions].bfloat16())
counts_on_from_the_first_position = variant(
    rows=lambda table, at: table[(at[0] + torch.arange(len(at)).to(at)) % len(table)]
)
keeps_positions_in_a_byte = variant(rows=lambda table, positions: table[positions % 256])
keeps_positions_in_16_bits = variant(rows=lambda table, positions: table[positions % 2**16])
wraps_the_tables_offset = variant(rows=_far_rows_as_the_first)
truncates_its_output = variant(
    turn=lambda a, *rest: [truncated(new, a.dtype) for new in turned(a, *rest)]
)


@takes_all()
def inverts_only_the_queries(q, k, *rest, inverse=False):
    rotate(q, None, *rest, inverse)
    return q, k if k is None else rotate(k, None, *rest)[0]


def clears_the_other_columns(q, k, positions, cos_sin, neox):
    q[..., cos_sin.shape[1] :] = 0
    return rotate(q, k, positions, cos_sin, neox)


def rotates_a_packed_copy(q, k, *rest):
    return rotate(q.contiguous(), k, *rest)


def wraps_a_tokens_offset(q, k, *rest):
    far, old = wraps(q), q.clone()
    rotate(q, k, *rest)
    q[far] = old[far]
    return q, k


def wraps_in_a_packed_batch(q, k, *rest):
    """The bundled kernel does the work, as plain torch has no room for it at this size."""
    from kernelfuzz.kernels.rope import rope

    rope(q, k, *rest)
    q[-(-(2**31) // (q.shape[1] * q.shape[2])) :] = 0
    return q, k


# ops/test_layers.py has them all.
FAULTY = {}
