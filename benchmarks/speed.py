"""Times the bundled kernels beside their peers, in one process on one GPU.

    python benchmarks/speed.py [SECTION...] [--json FILE]

A ratio is the peer's time over ours. docs/benchmarks.md gives the methods and the figures.
"""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path

import attention
import experts
import families
import indexing
import kv_cache
import layers
import masking
import mixtures
import states
import torch

from kernelfuzz._engine.execute.devices import environment

SECTIONS = {
    section.__name__: section
    for section in (
        *(masking.masking, masking.sampling, indexing.window, indexing.dense, indexing.paged),
        *(experts.router, experts.w8a8, experts.mxfp4, families.families),
        *(attention.attention, attention.mla, attention.sparse),
        *(states.conv, states.delta),
        *(mixtures.experts, mixtures.align, mixtures.gemm16, mixtures.blocks),
        *(kv_cache.merge, kv_cache.write),
        *(layers.quantisers, layers.norms, layers.activations, layers.rotations),
    )
}


def line(found):
    ratios = ", ".join(
        f"{time / found.ours:.2f}× {name}{' (wrong)' * (name in found.wrong)}"
        for name, time in found.peers.items()
    )
    return (
        f"{found.work}, {found.case}: {found.ours:.4f} ms, floor {found.floor:.4f} ms, "
        f"{found.extra_mib:.1f} MiB extra; {ratios}"
    )


def summary(measurements):
    """A row for each work and peer, and for the part of a work's name before its colon."""
    cells = {}
    for found in measurements:
        for work in dict.fromkeys((found.work.partition(":")[0], found.work)):
            for peer in found.peers:
                cells.setdefault((work, peer), []).append(found)
    yield "| Work | Peer | Cells | Geometric mean | Worst cell | Peer wrong in |"
    for (work, peer), group in cells.items():
        ratios = {f"{found.work}, {found.case}": found.peers[peer] / found.ours for found in group}
        worst = min(ratios, key=ratios.get)
        yield (
            f"| {work} | {peer} | {len(group)} | {statistics.geometric_mean(ratios.values()):.2f} "
            f"| {ratios[worst]:.2f} ({worst.removeprefix(work)[2:]}) "
            f"| {sum(peer in found.wrong for found in group)} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--json", type=Path, help="write every measurement, for plot.py")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    about, measurements = environment("cuda:0"), []
    print(about)
    for name in options.sections or SECTIONS:
        torch.manual_seed(0)
        for found in SECTIONS[name]():
            measurements.append(found)
            print(line(found), flush=True)
        if options.json:
            rows = [dataclasses.asdict(found) for found in measurements]
            options.json.write_text(json.dumps({"environment": about, "measurements": rows}))
    print(*summary(measurements), sep="\n")


if __name__ == "__main__":
    main()
