"""Runs `run`, `gate` and pytest while signals strike, children are killed and writes fail.

    cd tests && python -m injection 0 1000    # the seeds from 0 to 999
    cd tests && python -m injection sighup    # or scenarios by name

Each run prints one line, so a range can be split between processes, and taken up where it ended.
No finding may be lost, none invented, and no process left.
"""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
# Forked workers inherit the choice that Triton makes when it is imported.
os.environ |= {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), *filter(None, [os.getenv("PYTHONPATH")])])

from injection import forking, verdicts  # noqa: E402
from injection.scenario import NAMED, scenario_of  # noqa: E402

PATIENCE = 300  # seconds, for a command to end on a busy machine
LINGERING = 30  # and for its children to follow
PR_SET_CHILD_SUBREAPER = 36


def has_ended(command):
    return command.status() == psutil.STATUS_ZOMBIE


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def strike(scenario, command, folder):
    trouble, family = scenario.trouble, command.children(recursive=True)
    if trouble in signal.Signals.__members__:
        command.send_signal(signal.Signals[trouble])
    elif trouble == "two SIGINTs":  # as a terminal sends them
        for _ in range(2):
            os.killpg(command.pid, signal.SIGINT)
            time.sleep(scenario.delay / 2)
    elif trouble == "SIGTERM to all":  # as a job scheduler does
        for member in (command, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.terminate()
    elif trouble == "command killed":
        command.kill()
    elif trouble == "full disk":
        (folder / "full").touch()
    elif trouble.endswith("killed"):
        # A fork server leads a session, and a worker leads a group within that.
        leaders = [p for p in family if os.getpgid(p.pid) == p.pid]
        servers = [p for p in leaders if os.getsid(p.pid) == p.pid]
        workers = [p for p in leaders if p not in servers]
        for victim in (workers if trouble == "worker killed" else servers)[:1]:
            victim.kill()


def open_stdout(scenario, folder):
    """The descriptor that the command writes to, and the other end if it is a pipe."""
    if scenario.trouble == "closed pipe":
        return os.pipe()[::-1]
    path = "/dev/full" if scenario.trouble == "full stdout" else folder / "out"
    return os.open(path, os.O_WRONLY | os.O_CREAT), None


def no_child_is_left():
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def play(scenario, folder):
    """Returns the exit status, and what went wrong."""
    scenario.lay_out(folder)
    (folder / "out").touch()
    stdout, reader = open_stdout(scenario, folder)
    command = forking.start(scenario, folder, stdout)
    os.close(stdout)

    def is_due():
        return has_ended(command) or len(verdicts.calls_in(folder)) >= scenario.after_calls

    wait_until(is_due, PATIENCE)
    time.sleep(scenario.delay)
    if reader is not None:
        os.close(reader)
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):  # it was too late
        strike(scenario, command, folder)
    found = [] if wait_until(lambda: has_ended(command), PATIENCE) else ["it did not end"]
    command.kill()
    status = os.waitstatus_to_exitcode(os.waitpid(command.pid, 0)[1])
    if not wait_until(no_child_is_left, LINGERING):
        left = psutil.Process().children(recursive=True)
        found.append(f"{len(left)} processes were left")
        for orphan in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
        wait_until(no_child_is_left, LINGERING)
    output = (folder / "out").read_text()
    return status, found + list(verdicts.problems(scenario, folder, status, output))


def main(words):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))  # orphans become ours
    forking.warm_up()
    if words[0].isdigit():
        scenarios = {seed: scenario_of(seed) for seed in range(*map(int, words))}
    else:
        scenarios = {name: NAMED[name] for name in words}
    failed = at_stake = 0
    for name, scenario in scenarios.items():
        folder = Path(tempfile.mkdtemp(prefix=f"injection-{name}-"))
        status, found = play(scenario, folder)
        in_hand = verdicts.failures_in_hand(scenario, verdicts.calls_in(folder))
        failed, at_stake = failed + bool(found), at_stake + bool(in_hand)
        what = f"{scenario.front}{' -n 2' * scenario.xdist}, {scenario.kernel}, {scenario.trouble}"
        verdict = f"FAILED: {'; '.join(found)} (see {folder})" if found else "ok"
        print(f"{name} ({what}), status {status}: {verdict}", flush=True)
        if not found:
            shutil.rmtree(folder)
    seconds = sum(os.times()[:4])
    print(f"{len(scenarios)} runs, {at_stake} with a failure in hand, {seconds:.0f} CPU-seconds")
    print(f"{failed} failed")
    gc.unfreeze()  # or Triton complains of leaks
    return int(failed > 0)


sys.exit(main(sys.argv[1:] or ["100"]))
