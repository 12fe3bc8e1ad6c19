"""The mutation score of the bundled kernels. docs/mutation.md has the method.

    python benchmarks/mutation.py run FOLDER [--sample N] [--layer] [--time SECONDS] [--shard I/N]
    python benchmarks/mutation.py score FOLDER [--sample N] [--layer]

A run writes each result as it comes, and goes on where the last one in its folder stopped. After a
change to the kernels or the fuzzer, take a new folder.
"""

import contextlib
import functools
import itertools
import json
import pickle
import sys
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

import click
from scipy.stats import binomtest

from kernelfuzz._cli import options as shared
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._tools.mutation.hunt import Hunt, passing_cases
from kernelfuzz._tools.mutation.kernels import functions_in, is_jitted
from kernelfuzz._tools.mutation.mutants import mutants_of, shuffled
from kernelfuzz._tools.mutation.report import fate_document

KERNELS = Path(__file__).resolve().parents[1] / "kernels"
LABELS = Path(__file__).with_name("mutation_survivors.toml")
SEED = 0

# A helper's mutant counts once. It is tried under these in turn, until one kills it.
USERS = {
    "_attention": ("paged_attention", "mla_decode", "sparse_mla"),
    "_delta_chunks": ("gated_delta",),
    "_delta_tokens": ("gated_delta",),
    "_heads": ("cache_write", "merge_states"),
    "_matmul": ("w8a8_gemm", "block_gemm", "gemm"),
    "_compact": ("window_top_k", "top_k_top_p"),
    "_cutoff": ("top_k_top_p", "window_top_k", "sample"),
    "_draw": ("sample", "speculative_sample"),
    "_gemm": ("w8a8_gemm", "mxfp4_gemm"),
    "_keys": ("top_k_top_p", "window_top_k", "moe_gate"),
    "_mqa": ("mqa_logits", "paged_mqa_logits", "indexer"),
    "_narrow": ("mxfp4_gemm", "w8a8_gemm", "mqa_logits"),
    "_nucleus": ("top_k_top_p",),
    "_routing": ("moe_gate", "grouped_moe_gate"),
    "_rows": ("top_k_top_p", "sample"),
    "_select": ("window_top_k", "top_k_top_p"),
    "_tally": ("top_k_top_p", "window_top_k", "sample"),
}
LAYER = {
    *("_attention", "_heads", "cache_write", "merge_states", "_matmul", "moe_align", "moe_experts"),
    *("quantize", "rms_norm", "act_and_mul", "rope"),
    *("causal_conv", "gated_delta", "_delta_chunks", "_delta_tokens"),
}
OUTCOMES = ("killed", "equivalent", "gpu", "gap", "unexplained", "invalid")

folder_argument = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
sample_option = click.option("--sample", type=click.IntRange(min=1), help="Default: all mutants.")
layer_option = click.option("--layer", is_flag=True, help="Only attention and the rest of a layer.")


def all_mutants(layer=False):
    paths = [path for path in sorted(KERNELS.glob("*.py")) if path.stem in LAYER or not layer]
    functions = (kernel for path in paths for kernel in functions_in(path))
    return shuffled(mutants_of(filter(is_jitted, functions)), SEED)


def read_labels():
    groups = tomllib.loads(LABELS.read_text())["survivors"]
    return {name: group["label"] for group in groups for name in group["mutants"]}


def read_results(folder):
    results = defaultdict(list)
    for path in sorted(folder.glob("*.jsonl")):
        for result in map(json.loads, path.read_text().splitlines()):
            results[result["id"]].append(result)
    return results


def settled(results):
    """The result that leaves nothing to try, if there is one."""
    return next((result for result in results if result["fault"]), None)


@click.group(help=__doc__)
def main():
    pass


@main.command()
@folder_argument
@sample_option
@layer_option
@click.option("--cases", default=100, help="For each operation.")
@click.option("--time", "seconds", default=10.0, help="For each mutant and operation.")
@click.option("--brief", is_flag=True, help="Stop at the first operation that reaches a mutant.")
@click.option("--recheck", is_flag=True, help="Also try those that are labelled equivalent.")
@click.option("--op", "ops", multiple=True, help="Use only this operation. Repeatable.")
@shared.shard
def run(folder, sample, layer, cases, seconds, brief, recheck, ops, shard):
    folder.mkdir(parents=True, exist_ok=True)
    labels, results = read_labels(), read_results(folder)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(
            (folder / f"{'-'.join((*ops, str(shard.number)))}.jsonl").open("a")
        )

        @functools.cache
        def hunt(op):
            worker = stack.enter_context(
                Worker(find_operation(op), "bundled", "cpu", DEFAULT_ALPHA)
            )
            if not (traces := folder / f"{op}-{cases}.pickle").exists():
                passed = list(itertools.islice(passing_cases(worker, SEED), cases))
                write_atomically(traces, pickle.dumps(passed))
            return Hunt(worker, pickle.loads(traces.read_bytes()))

        for mutant in all_mutants(layer)[:sample][shard.number - 1 :: shard.count]:
            if labels.get(mutant.id) == "equivalent" and not recheck:
                continue
            known, file = results[mutant.id], mutant.kernel.path.stem
            for op in USERS.get(file, (file,)):
                if settled(known) or (ops and op not in ops):
                    continue
                earlier = [result for result in known if result["op"] == op]
                if not any(r["cases"] >= cases and r["seconds"] >= seconds for r in earlier):
                    fate = hunt(op).fate(mutant, seconds)
                    known.append(
                        {"op": op, "cases": cases, "seconds": seconds, **fate_document(fate)}
                    )
                    print(json.dumps(known[-1]), file=log, flush=True)
                if brief and any(result["reaching"] for result in known):
                    break


@main.command()
@folder_argument
@sample_option
@layer_option
def score(folder, sample, layer):
    """Fails if a mutant is untried or unexplained, or was killed though labelled equivalent."""
    labels, results, mutants = read_labels(), read_results(folder), all_mutants(layer)
    table, problems = defaultdict(Counter), []
    for mutant in mutants[:sample]:
        label, result = labels.get(mutant.id), settled(results[mutant.id])
        outcome = result["status"] if result else label or "unexplained"
        place = f"{mutant.id} {mutant.kernel.path.name}:{mutant.line}"
        change = f"{place}  {mutant.before}  ->  {mutant.after}"
        if not results[mutant.id] and label != "equivalent":
            problems.append(f"untried: {place}")
            continue
        if outcome == "unexplained":
            problems.append(f"unexplained: {change}")
        if outcome == "killed" and label == "equivalent":
            problems.append(f"killed, though labelled equivalent: {change}")
        table[f"`{mutant.kernel.path.name}`"][outcome] += 1

    total = sum(table.values(), Counter())
    print(f"| File | {' | '.join(OUTCOMES)} |\n|---|{'--:|' * len(OUTCOMES)}")
    for name, counts in (*sorted(table.items()), ("All", total)):
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    valid = total.total() - total["invalid"]
    print(f"\n{total.total()} of {len(mutants)} mutants")
    for what, count in (("that run", valid), ("not equivalent", valid - total["equivalent"])):
        if count:
            low, high = binomtest(total["killed"], count).proportion_ci(method="wilson")
            share = f"{total['killed'] / count:.1%}, 95% interval {low:.1%} to {high:.1%}"
            print(f"killed {total['killed']} of the {count} {what}: {share}")
    print(*problems, sep="\n", file=sys.stderr)
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
