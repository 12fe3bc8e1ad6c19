"""What happens to a worker from outside is no fault of its target."""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict

import psutil
import pytest
import torch

from kernelfuzz import tensor
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute import servers
from kernelfuzz._engine.execute.process import Process
from kernelfuzz._engine.execute.targets import name_of
from kernelfuzz._engine.execute.worker import OutOfTime, Worker

from helpers import campaign, environment, mask_args, worker
from in_process import define

PLAIN = Case(mask_args([[1, 0]], k=[1]))
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY_FOLDER", str(tmp_path))


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_one_kill_is_a_note_and_no_finding(name, tmp_path, monkeypatch):
    monkeypatch.setenv("UNRULY_SIGNAL", str(signal.Signals[name].value))
    report = campaign("top_k_top_p", "unruly:meets_a_signal_once", tmp_path / "corpus", cases=3)
    assert (report.cases, report.failed, report.findings, report.errors) == (3, 0, [], [])
    assert list(report.notes.values()) == [1]
    assert not (tmp_path / "corpus").exists()


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("meets_a_signal_once", "dies of SIGSEGV"),
        ("is_always_killed", "dies of SIGKILL"),
        ("dies_of_a_real_time_signal", "dies of SIGRTMIN+1"),
    ],
)
def test_a_targets_own_death_is_a_crash(target, cause, monkeypatch):
    monkeypatch.setenv("UNRULY_SIGNAL", str(signal.SIGSEGV.value))
    with worker("top_k_top_p", f"unruly:{target}") as running:
        fault = running.run(PLAIN).fault
    assert (fault.kind, fault.cause) == ("crash", cause)


def test_a_kill_inside_the_reference_is_not_the_targets():
    def reference(x):
        os.kill(os.getpid(), signal.SIGKILL)

    op = define(arguments={"x": tensor("N")}, reference=reference)
    with Worker(op, name_of(lambda x: x), "cpu", 1e-6) as running:
        assert running.run(Case({"x": torch.ones(2)})).skipped == "out of memory"


def test_a_kill_does_not_hide_a_fault_that_needs_an_earlier_call():
    with worker("top_k_top_p", "unruly:keeps_stale_scratch") as running:
        running.run(Case(mask_args([list(range(64))])))
        os.kill(running._process.id, signal.SIGKILL)
        assert running.run(PLAIN).fault.kind == "wrong"


@pytest.mark.parametrize(
    "target", ["waits_for_a_baton", "waits_in_flock", "waits_in_native_code", "polls_flock"]
)
def test_a_wait_for_a_build_lock_is_no_hang(target, tmp_path):
    lock = tmp_path / "lock"
    with worker("top_k_top_p", f"unruly:{target}") as running, lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        check = running.check

        def release_after_twice_the_limit():
            check()
            if running.compile_seconds > 2 and lock.exists():
                fcntl.flock(file, fcntl.LOCK_UN)
                lock.unlink()

        running.check = release_after_twice_the_limit
        assert running.run(PLAIN, patience=0.2).fault is None
        assert running.compile_seconds > 2


def test_holding_a_lock_is_no_excuse():
    with worker("top_k_top_p", "unruly:hangs_under_a_lock") as running:
        assert running.run(PLAIN, patience=0.1).fault.kind == "hang"


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_build_that_is_given_up_releases_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelfuzz._engine.execute.process._UNWIND_SECONDS", 60)
    with worker("top_k_top_p", "unruly:builds_for_ever_under_a_baton") as running:

        def give_up_once_it_builds():
            if running.compile_seconds:
                assert (tmp_path / "lock").exists()
                raise OutOfTime

        running.check = give_up_once_it_builds
        with pytest.raises(OutOfTime):
            running.run(PLAIN)
    assert not (tmp_path / "lock").exists()


def test_killing_the_fork_server_leaves_neither_its_worker_nor_a_compiler():
    family = []
    with worker("top_k_top_p", "unruly:waits_for_a_busy_child") as running:
        stuck = psutil.Process(running._process.id)

        def kill_the_server():
            family.extend([stuck, *until(stuck.children)])
            running._process._server.process.kill()
            try:
                until(lambda: all(map(has_ended, family)))
            finally:
                running.deadline = 0

        killer = threading.Thread(target=kill_the_server)
        killer.start()
        with pytest.raises(OutOfTime):
            running.run(PLAIN)
        killer.join()
    assert [has_ended(process) for process in family] == [True, True]


def test_workers_share_a_fork_server_and_end_one_by_one():
    with (
        worker("top_k_top_p", "masks:reference") as steady,
        worker("top_k_top_p", "unruly:dies_of_a_real_time_signal") as crashing,
    ):
        process = psutil.Process(steady._process.id)
        assert process.ppid() == psutil.Process(crashing._process.id).ppid()
        assert crashing.run(PLAIN).fault.kind == "crash"
        assert (steady.run(PLAIN).fault, steady._process.id) == (None, process.pid)


def test_all_workers_of_a_killed_fork_server_start_again():
    with (
        worker("top_k_top_p", "masks:reference") as one,
        worker("top_k_top_p", "masks:reference") as other,
    ):
        processes = [psutil.Process(running._process.id) for running in (one, other)]
        processes[0].parent().kill()
        until(lambda: all(map(has_ended, processes)))
        assert [(each.run(PLAIN).fault, each.kills) for each in (one, other)] == [(None, 1)] * 2


def test_a_worker_that_nobody_waits_for_any_more_is_ended():
    def give_up():
        raise OutOfTime

    with worker("top_k_top_p", "masks:reference") as running:
        server = psutil.Process(running._process.id).parent()
        before = server.children()
        server.suspend()
        try:
            with pytest.raises(OutOfTime):
                Process("cpu", give_up)
        finally:
            server.resume()
        with worker("top_k_top_p", "masks:reference"):  # the server takes its requests in order
            pass
        until(lambda: server.children() == before)
        assert running.run(PLAIN).fault is None


_FORKS_ONCE = """
import errno, os, sys
from kernelfuzz._engine.execute import forkserver

def refuse():
    raise OSError(errno.EAGAIN, "")

os.register_at_fork(after_in_parent=lambda: setattr(os, "fork", refuse))
forkserver.main("cpu", int(sys.argv[1]))
"""


def test_a_worker_that_cannot_be_forked_leaves_the_others_alone(monkeypatch):
    def launch(device_type, control, sanitizer):
        command = [sys.executable, "-c", _FORKS_ONCE, str(control.fileno())]
        variables = environment(TRITON_INTERPRET="1")
        return subprocess.Popen(command, pass_fds=[control.fileno()], env=variables)

    monkeypatch.setattr(servers, "launch_server", launch)
    monkeypatch.setattr(servers, "_available", defaultdict(list))
    with worker("top_k_top_p", "masks:reference") as running:
        with pytest.raises(SetupError, match="cannot start a worker: Resource temporarily"):
            worker("top_k_top_p", "masks:reference")
        assert (running.run(PLAIN).fault, running.kills) == (None, 0)
    servers.take("cpu", "").close()
