"""The GPU memory and the time that it takes to judge one call of `paged_attention`.

    python benchmarks/attention_memory.py

Each of 8 requests has a chunk of 256 queries, with 32 heads and 8 KV heads of 128 elements.
"""

import time

import torch

from kernelfuzz._core import judging
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.kernels.paged_attention import paged_attention

REQUESTS, QUERIES, HEADS, KV_HEADS, SIZE, BLOCK = 8, 256, 32, 8, 128, 16


def arguments(keys):
    def noise(*shape):
        return torch.randn(shape, dtype=torch.bfloat16)

    blocks = REQUESTS * keys // BLOCK
    return {
        "q": noise(REQUESTS * QUERIES, HEADS, SIZE),
        "k_cache": noise(blocks, BLOCK, KV_HEADS, SIZE),
        "v_cache": noise(blocks, BLOCK, KV_HEADS, SIZE),
        "query_starts": torch.arange(REQUESTS + 1, dtype=torch.int32) * QUERIES,
        "context_lens": torch.full((REQUESTS,), keys, dtype=torch.int32),
        "block_table": torch.randperm(blocks, dtype=torch.int32).view(REQUESTS, -1),
        "scale": SIZE**-0.5,
    }


def main():
    op = find_operation("paged_attention")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Keys of a request | The call's tensors, MiB | Judging, MiB | Judging, s |")
    print("|---|---|---|---|")
    for keys in (8192, 16384, 32768):
        with torch.device("cuda"):
            args = arguments(keys)
        outputs = {"out": paged_attention(*args.values())}
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held, started = torch.cuda.memory_allocated(), time.monotonic()
        judging.judge(op, args, outputs, op.contract())
        seconds, more = time.monotonic() - started, torch.cuda.max_memory_allocated() - held
        print(f"| {keys:,} | {held >> 20:,} | {more >> 20:,} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
