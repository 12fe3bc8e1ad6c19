"""Times the masking kernel beside vLLM's, on the grid that vLLM's was published with.

    PYTHONPATH=.peers/vllm-0.17.0 python benchmarks/masking.py

Each time is the median of single calls between CUDA events, launch included, on a fresh copy of the
logits. Every output is judged first.
"""

import itertools
import statistics
from collections import defaultdict

import torch
import vllm
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

from kernelfuzz._errors import Failure
from kernelfuzz._execute.devices import environment
from kernelfuzz.kernels.top_k_top_p import top_k_top_p
from kernelfuzz.oracles.filters import FilterContract
from kernelfuzz.oracles.top_k_top_p import judge

ROWS = (1, 4, 16, 24, 32, 48, 56, 64, 96, 128, 192, 256, 512, 1024)
WIDTHS = (32768, 131072)
# Which rows, by their number modulo 6, have k=50 and which have p=0.9.
FILTERS = {
    "top-k": (range(6), ()),
    "top-k on half": ((0, 2, 4), ()),
    "top-p": ((), range(6)),
    "top-p on half": ((), (0, 2, 4)),
    "both": (range(6), range(6)),
    "mixed thirds": ((0, 2, 3, 5), (1, 2, 4, 5)),
}
REPEATS = 11


def setting(rows, on, value, off, dtype):
    if not on:
        return None
    return torch.tensor(
        [value if row % 6 in on else off for row in range(rows)], dtype=dtype
    ).cuda()


def is_right(kernel, logits, k, p):
    try:
        judge({"logits": logits, "k": k, "p": p}, kernel(logits.clone(), k, p), FilterContract())
    except Failure:
        return False
    return True


def milliseconds(kernel, logits, k, p):
    times = []
    for _ in range(REPEATS):
        copy = logits.clone()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        kernel(copy, k, p)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def main():
    print(environment("cuda:0"), "vllm", vllm.__version__)
    torch.manual_seed(0)
    cells, peer_wrong = defaultdict(dict), 0
    for width, rows, (name, (k_on, p_on)) in itertools.product(WIDTHS, ROWS, FILTERS.items()):
        args = (
            torch.randn(rows, width, device="cuda"),
            setting(rows, k_on, 50, width, torch.int32),
            setting(rows, p_on, 0.9, 1.0, torch.float32),
        )
        assert is_right(top_k_top_p, *args), (name, rows, width)
        peer_wrong += not is_right(apply_top_k_top_p_triton, *args)
        kernels = (top_k_top_p, apply_top_k_top_p_triton)
        cells[name][rows, width] = [milliseconds(kernel, *args) for kernel in kernels]

    print("| Filter | vLLM's time over ours | Worst cell | 1 × 131072, ms | 1024 × 131072, ms |")
    for name, times in cells.items():
        ratios = [peer / ours for ours, peer in times.values()]
        corners = ["{:.2f} / {:.2f}".format(*times[rows, 131072]) for rows in (1, 1024)]
        row = [name, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}", *corners]
        print(f"| {' | '.join(row)} |")
    ratios = [peer / ours for times in cells.values() for ours, peer in times.values()]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f} over {len(ratios)} cells")
    print(f"vLLM's answer was wrong in {peer_wrong} of them")


if __name__ == "__main__":
    main()
