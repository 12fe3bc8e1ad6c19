"""Small calls of the attention operations, typed by hand."""

import torch


def paged(keys, values, queries=(1.0,), dtype=torch.bfloat16, size=1, block=1, **options):
    """One request and head. Each number is lane 0 of a key or a query, or all lanes of a value."""
    stored = torch.float8_e4m3fn if "k_scale" in options else dtype
    blocks, length = -(-len(values) // block), options.pop("length", len(keys))
    q = torch.zeros(len(queries), 1, size)
    k, v = torch.zeros(2, blocks * block, 1, size)
    q[:, 0, 0], k[: len(keys), 0, 0] = torch.tensor(queries), torch.tensor(keys)
    v[: len(values)] = torch.tensor(values)[:, None, None]
    return {
        "q": q.to(dtype),
        "k_cache": k.view(blocks, block, 1, size).to(stored),
        "v_cache": v.view(blocks, block, 1, size).to(stored),
        "query_starts": torch.tensor([0, len(queries)], dtype=torch.int32),
        "context_lens": torch.tensor([length], dtype=torch.int32),
        "block_table": torch.arange(blocks, dtype=torch.int32)[None],
        "scale": 1.0,
        **options,
    }


def latent(keys, values, queries=(1.0,), **more):
    """The same for `mla_decode`, where the last lane holds the keys and queries."""
    args = paged(keys, values, queries, size=576, **more)
    cache = args.pop("v_cache")[:, :, 0]
    cache[..., -1] = args.pop("k_cache")[:, :, 0, 0]
    del args["query_starts"]
    return args | {"q": args["q"].flip(-1)[None], "cache": cache}


def sparse(values, ids, **options):
    """One token and head, whose scores are all 0."""
    return {
        "q": torch.zeros(1, 1, 576, dtype=torch.bfloat16),
        "kv": torch.tensor(values).bfloat16()[:, None].repeat(1, 576),
        "ids": torch.tensor([ids], dtype=torch.int32),
        "scale": 1.0,
        **options,
    }
