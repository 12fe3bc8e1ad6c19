"""An operation that works in place: each token goes to its slot of a paged cache.

kernelfuzz run examples/store_keys.py:store_keys --target examples/store_keys.py:keeps_padding
"""

import torch

import kernelfuzz
from kernelfuzz import roles, tensor


def reference(key, cache, slots):
    live, page = slots >= 0, cache.shape[1]
    cache[slots[live] // page, slots[live] % page] = key[live]


def in_use(cache, slots):
    """Every other slot has to keep its bits."""
    return torch.isin(torch.arange(cache.shape[0] * cache.shape[1]).to(slots), slots).view(
        cache.shape[:2]
    )


kernelfuzz.operation(
    "store_keys",
    arguments={
        "key": tensor("T", "H", "D", dtypes=[torch.bfloat16, torch.float16]),
        "cache": tensor("blocks", "P", "H", "D", dtypes="key", updated=in_use),
        "slots": tensor(
            "T", dtypes=[torch.int64], role=roles.Index("blocks*P", distinct=True, skip=-1)
        ),
    },
    outputs={},
    reference=reference,
    sizes={"P": [1, 16, 64], "D": [8, 64, 80, 128]},
)


def one_by_one(key, cache, slots):
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = key[token]


def keeps_padding(key, cache, slots):
    """Faulty: a slot of -1 is written too, and so lands in the last one."""
    cache[slots // cache.shape[1], slots % cache.shape[1]] = key
