"""Holds what a command reported against what its kernel logged."""

import json
from collections import Counter

from injection.scenario import KILLS, NAMES, SIGNALS

from kernelfuzz._engine.corpus.files import load_case

CAUSES = {"wrong": "invalid: ", "crashes": "crash: dies of SIGSEGV"}


def calls_in(folder):
    return [tuple(line.split()) for line in (folder / "calls").read_text().splitlines()]


def failures_in_hand(scenario, calls):
    """The kernels of which the command has certainly received a failure.

    A failing call ends its job, so a worker's second one shows that the first was answered.
    A crash takes its worker along, and a kill may account for one more.
    """
    failing = [(name, worker) for name, worker, outcome in calls if outcome == "fails"]
    if scenario.kernel == "crashes":
        return {name for name, count in Counter(name for name, _ in failing).items() if count > 2}
    return {name for (name, _), count in Counter(failing).items() if count > 1}


def problems(scenario, folder, status, output):
    trouble, calls = scenario.trouble, calls_in(folder)
    errors = (folder / "err").read_text() if (folder / "err").exists() else ""
    report = json.loads((folder / "r.json").read_text()) if (folder / "r.json").exists() else None
    findings = report["findings"] if report else []
    cause = CAUSES.get(scenario.kernel)
    in_hand = failures_in_hand(scenario, calls)

    if "internal error" in errors or "INTERNALERROR" in output + errors:
        yield "there was an internal error"
    if not cause and (findings or "  problem  " in output or list(folder.glob("corpora/*/*"))):
        yield "a right kernel has a finding or a case"
    for finding in findings:
        if cause and not f"{finding['kind']}: {finding['cause']}".startswith(cause):
            yield f"a finding was invented: {finding['cause']}"
        if finding["case"]:
            load_case(folder / finding["case"])
        elif trouble not in ("blocked corpus", "full disk"):
            yield "a finding has no case"
    if status == 1 and not (findings or "  problem  " in output):
        yield "the status is 1 without a finding"
    if trouble == "command killed":  # nothing can be asked of it but to leave no process
        return

    if in_hand and status == 0:
        yield "the status is 0 after a failure"
    if in_hand and trouble not in ("closed pipe", "full stdout") and cause not in output:
        yield "a finding was not shown"
    if report or trouble != "full disk":
        told = {finding["target"].rpartition(":")[2] for finding in findings}
        yield from (f"the report lacks the finding of {name}" for name in in_hand - told)
    junit = folder / "r.xml"
    has_junit = scenario.front != "run" and (junit.exists() or trouble != "full disk")
    if in_hand and has_junit and not (junit.exists() and "<failure" in junit.read_text()):
        yield "the JUnit file lacks a finding"
    if trouble in KILLS:  # the run has to go on as if nothing had happened
        failed = any(outcome == "fails" for _, _, outcome in calls)
        names = NAMES[:1] if scenario.front == "run" else NAMES
        if status != int(failed) or {name for name, _, _ in calls} != set(names):
            yield f"the run did not recover, and its status is {status}"
    if trouble == "full stdout" and status != 2:
        yield f"the status is {status} without a stdout"
    if trouble not in SIGNALS and status not in (0, 1, 2, 3 if scenario.front == "pytest" else 2):
        yield f"the status is {status}"
