"""The worker survives its target, and the memory and state checks see what they should."""

import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch

from kernelfuzz._core.callbacks import by_name
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import Failure, SetupError, Skip
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.sharing import Allocation, Member
from kernelfuzz._engine.execute import process
from kernelfuzz._engine.execute.exceptions import explain
from kernelfuzz._engine.execute.memory import check_untouched, place
from kernelfuzz._engine.execute.worker import Worker
from kernelfuzz._ops.catalogue import find_operation

from helpers import DEVICE, environment, mask_args, needs_gpu, python, worker

ROWS = [[3, 2, 2, -torch.inf]] * 3
PLAIN, TOP_2 = Case(mask_args(ROWS)), Case(mask_args(ROWS, k=[2] * 3))


def laid_out(rows=ROWS, **layout):
    return Case(mask_args(rows), {"logits": Layout(**layout)})


def outcome(target, case, device="cpu", **options):
    with worker("top_k_top_p", target, device) as running:
        return running.run(case, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        ("unruly:segfaults", "crash", "dies of SIGSEGV at unruly.py:"),
        ("unruly:hangs", "hang", "last seen at unruly.py:"),
    ],
)
def test_a_lost_process_is_a_fault_and_the_next_case_runs(target, kind, words):
    with worker("top_k_top_p", target) as running:
        fault = running.run(TOP_2, patience=0.2).fault
        assert (fault.kind, words in fault.message) == (kind, True)
        assert running.run(PLAIN).fault is None


def test_an_exit_is_a_crash():
    assert outcome("unruly:exits", PLAIN).fault.cause == "exits with status 3"


@pytest.mark.slow
def test_compiling_is_no_hang_but_as_long_a_silence_is():
    assert outcome("unruly:waits_for_a_compiler", PLAIN, patience=0.2).fault is None
    assert outcome("unruly:sleeps", PLAIN, patience=0.2).fault.kind == "hang"


@pytest.mark.slow
def test_the_driver_may_compile_ptx_inside_a_launch(monkeypatch):
    assert outcome("unruly:has_the_driver_compile", PLAIN, patience=0.2).fault is None
    fault = outcome("unruly:hangs_after_the_driver_has_compiled", PLAIN, patience=0.2).fault
    assert fault.kind == "hang"
    # A loop that allocates looks the same as the compiler, so the excuse has to end.
    monkeypatch.setattr(process, "_PTX_SECONDS", 0.2)
    assert outcome("unruly:has_the_driver_compile", PLAIN, patience=0.2).fault.kind == "hang"


def test_an_exception_is_a_refusal_only_for_an_odd_layout():
    refused = outcome("masks:from_below", laid_out(step=2))
    assert refused.fault is None
    assert "columns must be contiguous" in refused.refusal
    assert outcome("unruly:refuses_everything", laid_out(step=2)).fault.kind == "error"


def test_needing_a_gpu_is_a_set_up_error_but_mentioning_one_is_not():
    with pytest.raises(SetupError, match="seems to need a GPU"):
        outcome("unruly:asserts_a_gpu", PLAIN)
    assert outcome("unruly:fails_beside_the_word_cuda", PLAIN).fault.kind == "error"


def test_a_kernel_that_the_interpreter_cannot_run_is_a_set_up_error():
    with pytest.raises(SetupError, match="interpreter cannot run this kernel"):
        outcome("unruly:needs_libdevice", PLAIN)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("loads_past_the_row", "tl.load(ptr + offset)"),
        ("describes_too_long_a_row", "tl.make_tensor_descriptor("),
        ("stores_past_the_row", "tl.store(ptr + offset"),
        ("adds_past_the_row", "tl.atomic_add(ptr + offset"),
    ],
)
def test_a_stray_access_is_named_by_its_source_line(target, source):
    fault = outcome(f"unruly:{target}", laid_out(padding=1)).fault
    assert fault.kind == "memory"
    assert "unruly.py:" in fault.cause
    assert source in fault.message


@pytest.mark.slow
def test_an_interpreter_that_bypasses_the_hooks_is_noticed():
    code = "from kernelfuzz._engine.execute.probe import check_hooks; check_hooks()"
    assert "a stray load goes unseen" in python("-c", code, TRITON_INTERPRET="1").stderr


@pytest.mark.parametrize("target", ["may_load_past_the_row", "may_describe_too_long_a_row"])
def test_a_contract_may_allow_reading_padding(target):
    assert outcome(f"unruly:{target}", laid_out(padding=1)).fault is None


def test_a_write_into_the_margin_is_seen_without_the_interpreter():
    fault = outcome("masks:writes_past_the_end", Case(mask_args([[1, 2, 3]])), DEVICE).fault
    assert fault.cause == "writes outside logits"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=needs_gpu, id="gpu")])
def test_a_32_bit_row_offset_is_caught_on_three_short_rows(device):
    assert outcome("unruly:multiplies_rows_in_32_bits", PLAIN, device).fault is None
    fault = outcome("unruly:multiplies_rows_in_32_bits", laid_out(span=2**31), device).fault
    assert fault.kind == ("memory" if device == "cpu" else "crash")


@needs_gpu
def test_a_gpu_read_past_the_end_meets_a_guard_page():
    with worker("top_k_top_p", "unruly:loads_past_the_row", DEVICE) as running:
        assert running.run(laid_out(ROWS[:1], fence="end")).fault.kind == "crash"
        assert running.run(laid_out(ROWS[:1])).fault is None


@pytest.mark.slow
@pytest.mark.parametrize(("fence", "index"), [("start", -1), ("end", 4)])
def test_a_cpu_read_past_a_fence_faults(fence, index):
    code = f"""
import contextlib, ctypes, torch
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.sharing import Allocation
from kernelfuzz._engine.execute.memory import place
fenced = Allocation(torch.ones(4), Layout(fence="{fence}"), {{}})
view = place(fenced, (), contextlib.ExitStack(), torch.device("cpu")).view
print(len(ctypes.string_at(view.data_ptr(), 16)), flush=True)
ctypes.string_at(view.data_ptr() + 4 * {index}, 4)
"""
    result = python("-c", code)
    assert (result.stdout, result.returncode) == ("16\n", -11)


@pytest.mark.parametrize(
    "layout",
    [{}, {"offset": 3, "padding": 2}, {"step": 2}, {"transposed": True}, {"span": 2**32}],
    ids=str,
)
@pytest.mark.parametrize(("end", "step"), [(0, -1), (-1, 1)])
def test_placing_keeps_the_values_and_watches_around_them(layout, end, step):
    values = torch.arange(24.0, device=DEVICE).view(3, 2, 4)
    with ExitStack() as cleanup:
        allocation = Allocation(values, Layout(**layout), {"x": Member()})
        placed = place(allocation, ["x"], cleanup, values.device)
        assert torch.equal(placed.view, values)
        placed.view.zero_()
        check_untouched(placed)
        edge = placed.view[end, end, end]
        edge.as_strided((), (), edge.storage_offset() + step).zero_()
        with pytest.raises(Failure, match="1 elements outside x"):
            check_untouched(placed)


def test_the_padding_between_writable_rows_is_watched():
    with ExitStack() as cleanup:
        allocation = Allocation(torch.ones(3, 4), Layout(padding=1), {"x": Member()})
        placed = place(allocation, ["x"], cleanup, torch.device("cpu"))
        placed.view.as_strided((), (), placed.view.storage_offset() + 4).zero_()
        with pytest.raises(Failure, match="1 elements outside x"):
            check_untouched(placed)


@pytest.mark.parametrize(
    ("message", "full"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("out of resource: shared memory, Required: 262144, Hardware limit: 232448", False),
        ("CUDA error: invalid configuration argument", False),
    ],
)
def test_a_full_card_is_no_fault_of_a_target_or_a_reference(message, full):
    def fails():
        raise RuntimeError(message)

    with pytest.raises(RuntimeError) as caught:
        fails()
    assert isinstance(explain(caught.value, torch.device("cpu")), Skip) == full
    with pytest.raises(RuntimeError if full else SetupError):
        by_name(fails, {})


def crowded_target(folder, refusals):
    """Its import meets a full card that many times."""
    (folder / "crowded.py").write_text(f"""
import pathlib, torch
from targets.masks import reference
tries = pathlib.Path(__file__).with_name("tries")
tries.write_text(tries.read_text() + "x" if tries.exists() else "x")
if len(tries.read_text()) <= {refusals}:
    raise torch.AcceleratorError("CUDA error: out of memory")
""")
    return f"{folder / 'crowded.py'}:reference"


@pytest.mark.slow
def test_a_worker_waits_for_room_on_a_full_card(tmp_path):
    with Worker(find_operation("top_k_top_p"), crowded_target(tmp_path, 2), "cpu", 1e-6) as running:
        assert running.run(TOP_2).fault is None
    assert (tmp_path / "tries").read_text() == "xxx"
    assert not forked_workers()


@pytest.mark.slow
def test_a_card_that_stays_full_is_a_set_up_error(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelfuzz._engine.execute.worker._FULL_DEVICE_PAUSES", (0, 0))
    with pytest.raises(SetupError, match="too little free memory"):
        Worker(find_operation("top_k_top_p"), crowded_target(tmp_path, 3), "cpu", 1e-6)


def test_an_answer_that_wavers_breaks_a_promise_of_determinism():
    with worker("top_k_top_p", "unruly:wavers_on_ties") as running:
        faults = [running.run(TOP_2).fault for _ in range(40)]
    assert "differs between identical calls" in {fault.cause for fault in faults if fault}


def test_an_answer_may_not_depend_on_the_padding():
    fault = outcome("unruly:breaks_ties_by_the_padding", TOP_2).fault
    assert (fault.kind, fault.cause) == ("memory", "depends on the padding")


@pytest.mark.slow
def test_a_cache_has_to_notice_a_change_of_any_one_tensor():
    case = Case(mask_args([[3, 2, 1, 0]] * 2, k=[3, 4], p=[0.1, 1]))
    assert outcome("unruly:restages_when_either_changes", case, DEVICE).fault is None
    fault = outcome("unruly:restages_when_k_changes", case, DEVICE).fault
    assert fault.cause == "ignores a change of p"


@needs_gpu
@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("bakes_its_input_into_a_graph", "graph replay differs from eager"),
        ("writes_to_freed_scratch_in_a_graph", "graph replay writes to freed memory"),
    ],
)
def test_graph_replay_is_checked(target, cause):
    assert outcome(f"unruly:{target}", TOP_2, DEVICE).fault.cause == cause


@pytest.mark.slow
def test_compiling_for_a_bound_counts_once_as_compiling():
    with worker("top_k_top_p", "unruly:compiles_a_bound_for_an_hour") as running:
        running.run(PLAIN)
        running.run(PLAIN)
        assert 3600 <= running.compile_seconds < 7200


def forked_workers():
    return [worker for server in psutil.Process().children() for worker in server.children()]


@pytest.mark.slow
def test_a_hung_worker_does_not_outlive_a_killed_parent():
    code = """
from engine.test_execution import *
running = worker("top_k_top_p", "unruly:hangs")
print(flush=True)
running.run(TOP_2, patience=100)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code], env=environment(), stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 2
    alive = psutil.wait_procs(family, timeout=10)[1]
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


WATCHED_WHILE_COLLECTING = """
import gc, sys, threading, time
from kernelfuzz._engine.execute import heartbeat

class Garbage:
    def __del__(self):  # run by the watcher, it lets the main thread go on
        if threading.current_thread() is not threading.main_thread():
            time.sleep(1e-4)

def descend(depth):
    if depth:
        return through(depth - 1)
    cycle = [Garbage()]
    cycle.append(cycle)

def through(depth, *, larger=0, frame=0):
    return descend(depth)

heartbeat.TICK = 4e-4
heartbeat.keep_looking({})
sys.setswitchinterval(1e-4)
gc.set_threshold(50)
for turn in range(60_000):
    descend(turn % 400)
"""


@pytest.mark.slow
def test_watching_the_stack_does_not_crash_a_process_that_collects_garbage():
    assert python("-c", WATCHED_WHILE_COLLECTING).returncode == 0


def test_an_output_on_another_device_is_invalid():
    with worker("top_k_top_p", "unruly:answers_on_another_device") as running:
        fault = running.run(Case(mask_args([[1, 0]]))).fault
    assert (fault.kind, fault.cause) == ("invalid", "returns a tensor on another device")
