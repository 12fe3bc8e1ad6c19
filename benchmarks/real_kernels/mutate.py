"""How many mutants of the real kernels are killed, by the fuzzer and by `assert_close`.

    python benchmarks/real_kernels/mutate.py run FOLDER [liger.rms_norm vllm ...]
    python benchmarks/real_kernels/mutate.py score FOLDER

A run writes each result as it comes, and goes on where the last one in its folder stopped. After a
change to the kernels or the fuzzer, take a new folder. docs/mutation.md has the method.
"""

import itertools
import json
import os
import pickle
import sys
import tomllib
from collections import Counter, defaultdict

import click
from example_call import ExampleCall
from scipy.stats import binomtest
from trials import HERE, TRIALS

import kernelfuzz
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._engine.execute.targets import name_of
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._engine.search.budget import DEFAULT_ALPHA
from kernelfuzz._tools.mutation.hunt import Hunt, passing_cases
from kernelfuzz._tools.mutation.kernels import kernels_behind
from kernelfuzz._tools.mutation.mutants import mutants_of, shuffled
from kernelfuzz._tools.mutation.report import fate_document

sys.path.append(str(HERE.parent))
from mutation import folder_argument, read_results

LABELS = HERE / "survivors.toml"
GUIDES = HERE / "guides.txt"
SEED = 1
# A kernel has to pass unmutated, so a real fault gets the term that allows for it.
EXCUSES = {"liger.group_norm": {"one_pass_variance": True}}
OUTCOMES = ("killed", "missed", "outside", "internal", "equivalent", "unexplained")


def sample_of(passed, count):
    """From the lines that the cases run, without the mutants that have guided a change.

    Returns also how many mutants there are on those lines, and how many in all.
    """
    reached = {site for case in passed for site in case.trace.sites}
    every, guides = mutants_of(kernels_behind(reached, ())), GUIDES.read_text().split()
    mutants = [one for one in every if one.site in reached]
    fresh = [one for one in shuffled(mutants, SEED) if one.id not in guides]
    return fresh[:count], {"reached": len(mutants), "all_mutants": len(every)}


def target_of(trial):
    if str(trial) not in EXCUSES:
        return trial.target()
    reference, kernel, _ = trial.functions()
    return name_of(kernelfuzz.target(reference, **EXCUSES[str(trial)])(lambda *args: kernel(*args)))


def read_labels():
    groups = tomllib.loads(LABELS.read_text())["survivors"]
    return {name: group["label"] for group in groups for name in group["mutants"]}


def try_mutants(trial, folder, sample, cases, seconds):
    done = {(one["trial"], one["id"]) for some in read_results(folder).values() for one in some}
    with Worker(trial.operation(), target_of(trial), "cpu", DEFAULT_ALPHA) as worker:
        if not (traces := folder / f"{trial}-{cases}.pickle").exists():
            stream = passing_cases(worker, SEED)
            write_atomically(traces, pickle.dumps(list(itertools.islice(stream, cases))))
        passed = pickle.loads(traces.read_bytes())
        hunt, example = Hunt(worker, passed), ExampleCall(trial)
        chosen, counts = sample_of(passed, sample)
        for mutant in chosen:
            if (str(trial), mutant.id) not in done:
                yield {
                    **{"trial": str(trial), "cases": cases, "seconds": seconds, **counts},
                    **fate_document(hunt.fate(mutant, seconds)),
                    "assert_close": example.outcome(mutant),
                }


@click.group(help=__doc__)
def main():
    pass


@main.command()
@folder_argument
@click.argument("names", nargs=-1)
@click.option("--sample", default=8, help="Mutants of each kernel.")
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
def score(folder):
    """Fails if a survivor is unexplained, or a mutant was killed against its label."""
    labels, table, problems, scored = read_labels(), defaultdict(Counter), [], []
    for result in itertools.chain(*read_results(folder).values()):
        label = labels.get(result["id"], "unexplained")
        outcome = "killed" if result["fault"] else label
        change = "{id} {trial} line {line}: {before}  ->  {after}".format(**result)
        if outcome == "unexplained":
            problems.append(f"unexplained: {change}")
        if label in ("equivalent", "internal", "outside") and any(_killers(result)):
            problems.append(f"killed, though labelled {label}: {change}")
        table[result["trial"].partition(".")[0]][outcome] += 1
        scored.append((outcome, result))

    print(f"| Library | {' | '.join(OUTCOMES)} |\n|---|{'--:|' * len(OUTCOMES)}")
    for name, counts in (*sorted(table.items()), ("All", sum(table.values(), Counter()))):
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    kernels = {result["trial"]: result for _, result in scored}.values()
    reached, every = (sum(one[key] for one in kernels) for key in ("reached", "all_mutants"))
    print(f"\n{len(scored)} mutants of {len(kernels)} kernels")
    print(f"They have {every} mutants, of which {reached} are on lines that ran")
    differing = [result for outcome, result in scored if outcome != "equivalent"]
    for what, results in {
        "that are not equivalent": differing,
        "of those that do not raise": [one for one in differing if one["status"] != "invalid"],
        "that a caller of the launcher can tell apart": [
            one for outcome, one in scored if outcome not in ("equivalent", "internal")
        ],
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
