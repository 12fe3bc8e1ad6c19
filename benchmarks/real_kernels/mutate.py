"""How many mutants of the real kernels are killed, by the fuzzer and by `assert_close`.

    python benchmarks/real_kernels/mutate.py run FOLDER --half 2 [liger.rms_norm vllm ...]
    python benchmarks/real_kernels/mutate.py score FOLDER --half 2

A run writes each result as it comes, and goes on where the last one in its folder stopped. After a
change to the kernels or the fuzzer, take a new folder. docs/mutation.md has the method.
"""

import itertools
import json
import math
import os
import pickle
import sys
import tomllib
from collections import Counter, defaultdict
from functools import partial

import click
from example_call import ExampleCall
from scipy.stats import binomtest
from trials import HERE, TRIALS

from kernelfuzz._core.axes import shape_of
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._inputs.shapes import sizes_in
from kernelfuzz._tools.mutation.hunt import Hunt, passing_cases
from kernelfuzz._tools.mutation.kernels import kernels_behind
from kernelfuzz._tools.mutation.mutants import mutants_of, shuffled
from kernelfuzz._tools.mutation.report import fate_document

sys.path.append(str(HERE.parent))
from mutation import SEED, folder_argument, read_results

LABELS = HERE / "survivors.toml"
MOST_ROWS = 256
OUTCOMES = ("killed", "missed", "outside", "equivalent", "unexplained")

half_option = click.option("--half", type=click.IntRange(1, 2), required=True)


def sample_of(passed, half, count):
    """A mutant's id decides its half, so the halves stay apart whatever the cases reach."""
    reached = {site for case in passed for site in case.trace.sites}
    mutants = [one for one in mutants_of(kernels_behind(reached, ())) if one.site in reached]
    return [one for one in shuffled(mutants, SEED) if int(one.id, 16) % 2 == half - 1][:count]


def is_affordable(op, spec):
    """The interpreter's pace goes by the first axis, but a grid may span the next ones too."""
    leading = shape_of(op.tensors[0].axes, sizes_in(spec.shape))[:-1]
    return len(leading) < 2 or math.prod(leading) <= MOST_ROWS


def read_labels():
    groups = tomllib.loads(LABELS.read_text())["survivors"]
    return {name: group["label"] for group in groups for name in group["mutants"]}


def try_mutants(trial, folder, half, sample, cases, seconds):
    done = {(one["trial"], one["id"]) for some in read_results(folder).values() for one in some}
    with Worker(trial.operation(), trial.target(), "cpu", DEFAULT_ALPHA) as worker:
        if not (traces := folder / f"{trial}-{cases}.pickle").exists():
            stream = passing_cases(worker, SEED, partial(is_affordable, worker.op))
            write_atomically(traces, pickle.dumps(list(itertools.islice(stream, cases))))
        passed = pickle.loads(traces.read_bytes())
        hunt, example = Hunt(worker, passed), ExampleCall(trial)
        for mutant in sample_of(passed, half, sample):
            if (str(trial), mutant.id) not in done:
                yield {
                    **{"trial": str(trial), "half": half, "cases": cases, "seconds": seconds},
                    **fate_document(hunt.fate(mutant, seconds)),
                    "assert_close": example.outcome(mutant),
                }


@click.group(help=__doc__)
def main():
    pass


@main.command()
@folder_argument
@click.argument("names", nargs=-1)
@half_option
@click.option("--sample", default=4, help="Mutants of each kernel.")
@click.option("--cases", default=100, help="For each kernel.")
@click.option("--time", "seconds", default=10.0, help="For each mutant.")
def run(folder, names, **options):
    os.environ["TRITON_INTERPRET"] = "1"
    folder.mkdir(parents=True, exist_ok=True)
    for trial in (one for one in TRIALS if not names or {one.library, str(one)} & {*names}):
        try:
            for result in try_mutants(trial, folder, **options):
                with (folder / f"{trial}.jsonl").open("a") as log:
                    print(json.dumps(result), file=log)
                print(trial, result["id"], result["status"], result["assert_close"], flush=True)
        except SetupError as error:
            print(f"{trial} is left out: {error}", flush=True)


def share(killed, count):
    low, high = binomtest(killed, count).proportion_ci(method="wilson")
    return f"{killed} ({killed / count:.1%}, 95% interval {low:.1%} to {high:.1%})"


@main.command()
@folder_argument
@half_option
def score(folder, half):
    """Fails if a survivor is unexplained, or a mutant was killed against its label."""
    labels, table, problems, scored = read_labels(), defaultdict(Counter), [], []
    for result in itertools.chain(*read_results(folder).values()):
        if result["half"] != half:
            continue
        label = labels.get(result["id"], "unexplained")
        outcome = "killed" if result["fault"] else label
        change = "{id} {trial} line {line}: {before}  ->  {after}".format(**result)
        if outcome == "unexplained":
            problems.append(f"unexplained: {change}")
        if label in ("equivalent", "outside") and any(_killers(result)):
            problems.append(f"killed, though labelled {label}: {change}")
        table[result["trial"].partition(".")[0]][outcome] += 1
        scored.append((outcome, result))

    print(f"| Library | {' | '.join(OUTCOMES)} |\n|---|{'--:|' * len(OUTCOMES)}")
    for name, counts in (*sorted(table.items()), ("All", sum(table.values(), Counter()))):
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    print(f"\n{len(scored)} mutants of {len({result['trial'] for _, result in scored})} kernels")
    differing = [result for outcome, result in scored if outcome not in ("equivalent", "outside")]
    for what, results in {
        "that are not equivalent": [one for outcome, one in scored if outcome != "equivalent"],
        "that the trial's call can tell apart": differing,
        "of those that do not raise": [one for one in differing if one["status"] != "invalid"],
    }.items():
        if results:
            ours, theirs = (
                share(sum(kills), len(results))
                for kills in zip(*map(_killers, results), strict=True)
            )
            print(f"{len(results)} {what}: kernelfuzz kills {ours}, assert_close {theirs}")
    print(*problems, sep="\n", file=sys.stderr)
    sys.exit(bool(problems))


def _killers(result):
    """Whether the fuzzer killed it, and whether `assert_close` did."""
    return bool(result["fault"]), result["assert_close"] != "passes"


if __name__ == "__main__":
    main()
