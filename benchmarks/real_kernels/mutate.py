"""How many mutants of the real kernels are killed, by the fuzzer and by `assert_close`.

    python benchmarks/real_kernels/mutate.py run FOLDER [liger.rms_norm vllm ...]
    python benchmarks/real_kernels/mutate.py score FOLDER...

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
from pathlib import Path

import click
from example_call import ExampleCall
from limits import ROW_STRIDES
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
ORDER = 2  # the seed of the one order from which all samples are cut, so that none overlap
# A kernel has to pass unmutated, so a real fault gets the terms that allow for it.
EXCUSES = {
    "liger.group_norm": {"one_pass_variance": True},
    "liger.rope": {"layouts": ROW_STRIDES},
}
# A survivor's outcome is its label in survivors.toml. Any other mutant's is its fate.
_RUN = ("killed", "missed", "outside", "unexplained")
OUTCOMES = (*_RUN, "unreached", "internal", "equivalent", "invalid")
SHARES = {
    "that are not equivalent": (*_RUN, "unreached"),
    "of those on lines that ran": _RUN,
    "that a direct launch could tell apart": (*_RUN, "unreached", "internal"),
}


def mutants_in_order(passed):
    """Of the kernels that ran, without the mutants that have guided a change."""
    reached = {site for case in passed for site in case.trace.sites}
    every, guides = mutants_of(kernels_behind(reached, ())), GUIDES.read_text().split()
    return [one for one in shuffled(every, ORDER) if one.id not in guides]


def target_of(trial):
    if str(trial) not in EXCUSES:
        return trial.target()
    reference, kernel, _ = trial.functions()
    return name_of(kernelfuzz.target(reference, **EXCUSES[str(trial)])(lambda *args: kernel(*args)))


def read_labels():
    groups = tomllib.loads(LABELS.read_text())["survivors"]
    return {name: group["label"] for group in groups for name in group["mutants"]}


def try_mutants(trial, folder, sample, skip, seed, cases, seconds):
    done = {(one["trial"], one["id"]) for some in read_results(folder).values() for one in some}
    with Worker(trial.operation(), target_of(trial), "cpu", DEFAULT_ALPHA) as worker:
        if not (traces := folder / f"{trial}-{seed}-{cases}.pickle").exists():
            stream = passing_cases(worker, seed)
            write_atomically(traces, pickle.dumps(list(itertools.islice(stream, cases))))
        passed = pickle.loads(traces.read_bytes())
        hunt, example = Hunt(worker, passed), ExampleCall(trial)
        for mutant in mutants_in_order(passed)[skip : skip + sample]:
            if (str(trial), mutant.id) not in done:
                yield {
                    **{"trial": str(trial), "seed": seed, "cases": cases, "seconds": seconds},
                    **fate_document(hunt.fate(mutant, seconds)),
                    "assert_close": example.outcome(mutant),
                }


@click.group(help=__doc__)
def main():
    pass


@main.command()
@folder_argument
@click.argument("names", nargs=-1)
@click.option("--sample", default=6, help="Mutants of each kernel.")
@click.option("--skip", default=0, help="Mutants of each kernel that earlier samples took.")
@click.option("--seed", default=2, help="Of the cases.")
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
@click.argument("folders", nargs=-1, type=click.Path(exists=True, path_type=Path), required=True)
def score(folders):
    """Fails if a survivor is unexplained, or a mutant was killed against its label."""
    labels, table, problems = read_labels(), defaultdict(Counter), []
    by_outcome = defaultdict(list)
    for result in (one for f in folders for some in read_results(f).values() for one in some):
        label = labels.get(result["id"], "unexplained")
        outcome = label if result["status"] == "survived" else result["status"]
        change = "{id} {trial} line {line}: {before}  ->  {after}".format(**result)
        if outcome == "unexplained":
            problems.append(f"unexplained: {change}")
        if label in ("equivalent", "internal") and any(_killers(result)):
            problems.append(f"killed, though labelled {label}: {change}")
        table[result["trial"].partition(".")[0]][outcome] += 1
        by_outcome[outcome].append(result)

    print(f"| Library | {' | '.join(OUTCOMES)} |\n|---|{'--:|' * len(OUTCOMES)}")
    for name, counts in (*sorted(table.items()), ("All", sum(table.values(), Counter()))):
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
    for what, outcomes in SHARES.items():
        if results := [result for outcome in outcomes for result in by_outcome[outcome]]:
            kills = zip(*map(_killers, results), strict=True)
            ours, theirs = (share(sum(some), len(results)) for some in kills)
            print(f"{len(results)} {what}: kernelfuzz kills {ours}, assert_close {theirs}")
    print(*problems, sep="\n", file=sys.stderr)
    sys.exit(bool(problems))


def _killers(result):
    """Whether the fuzzer killed it, and whether `assert_close` did."""
    return result["status"] == "killed", result["assert_close"] != "passes"


if __name__ == "__main__":
    main()
