"""Masking kernels that crash, hang, remember, or are no kernels at all."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch.utils.file_baton import FileBaton
from triton.language.extra import libdevice

import kernelfuzz
from kernelfuzz._core.bounds.fusion import COMPILER
from kernelfuzz._engine.execute.variants import Variants

from targets.masks import reference, thresholds

_widest = 0
_scratch = []


def segfaults(logits, k, p):
    if k is not None and len(logits) > 2:
        ctypes.string_at(0)
    return reference(logits, k, p)


def compiles_a_bound_for_an_hour(logits, k, p):
    COMPILER.seconds = 3600
    return reference(logits, k, p)


def launches_a_large_variant(logits, k, p):
    Variants.take = lambda self: {"hash": 2**20}
    return reference(logits, k, p)


def notes_its_width(logits, k, p):
    _first_time(str(logits.shape[1]))
    return reference(logits, k, p)


def exits(logits, k, p):
    os._exit(3)


def hangs(logits, k, p):
    while k is not None and logits.isneginf().any():
        pass
    return reference(logits, k, p)


def waits_for_a_compiler(logits, k, p):
    busy = "import time\nend = time.time() + 2\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", busy], check=True)
    return reference(logits, k, p)


def _with_the_drivers_compiler_loaded():
    library = tempfile.NamedTemporaryFile(prefix="libnvidia-ptxjitcompiler")  # noqa: SIM115
    library.truncate(mmap.PAGESIZE)
    return mmap.mmap(library.fileno(), 0)


def has_the_driver_compile(logits, k, p):
    with _with_the_drivers_compiler_loaded(), mmap.mmap(-1, 20 * mmap.PAGESIZE) as pages:
        for start in range(0, len(pages), mmap.PAGESIZE):
            pages[start] = 1
            time.sleep(0.1)
    return reference(logits, k, p)


def hangs_after_the_driver_has_compiled(logits, k, p):
    with _with_the_drivers_compiler_loaded():
        time.sleep(60)


def sleeps(logits, k, p):
    time.sleep(2)
    return reference(logits, k, p)


def keeps_stale_scratch(logits, k, p):
    """Wrong only after a call with wider rows."""
    global _widest
    stale = _widest > 4 * logits.shape[1] and k is not None
    _widest = max(_widest, logits.shape[1])
    return logits if stale else reference(logits, k, p)


def races(logits, k, p):
    return logits if random.SystemRandom().random() < 0.2 else reference(logits, k, p)


@kernelfuzz.target("top_k_top_p", deterministic=True)
def wavers_on_ties(logits, k, p):
    return random.choice([reference, thresholds])(logits, k, p)


@kernelfuzz.target("top_k_top_p", deterministic=True, layouts=("offset", "padded"))
def breaks_ties_by_the_padding(logits, k, p):
    before = logits.as_strided((), (), logits.storage_offset() - 1)
    return (reference if before.isnan() else thresholds)(logits, k, p)


@kernelfuzz.target("top_k_top_p", graph_capture=True)
def bakes_its_input_into_a_graph(logits, k, p):
    if not torch.cuda.is_current_stream_capturing():
        return reference(logits, k, p)
    _scratch.append(torch.zeros_like(logits))
    return _scratch[-1]


@kernelfuzz.target("top_k_top_p", graph_capture=True)
def writes_to_freed_scratch_in_a_graph(logits, k, p):
    """The scratch of its last eager call is let go, but the graph keeps its address."""
    if torch.cuda.is_current_stream_capturing():
        _scratch.pop().zero_()
    else:
        _scratch[:] = [torch.empty(2**20, dtype=torch.int64, device=logits.device)]
    return reference(logits, k, p)


def refuses_everything(logits, k, p):
    raise ValueError("no")


@kernelfuzz.target("top_k_top_p", accepts=lambda logits, k, p: False)
def accepts_nothing(logits, k, p):
    return logits


@kernelfuzz.target("top_k_top_p", sizes={"V": range(16, 200, 16), "B": [2, 3]}, layouts=())
def narrow(logits, k, p):
    assert logits.shape[1] % 16 == 0
    assert len(logits) in (2, 3)
    assert logits.is_contiguous()
    return logits if p is None else reference(logits, k, p)


def takes_two(logits, k):
    return logits


def shouts(logits, k, p):
    raise ValueError("\x1b[2J'''\"\"\" [bold]$(touch x)")


@triton.jit
def _touch(ptr, offset, HOW: tl.constexpr):
    if HOW == "load":
        tl.store(ptr, tl.where(tl.load(ptr + offset) == 12345.5, 0.0, tl.load(ptr)))
    elif HOW == "descriptor":
        row = tl.make_tensor_descriptor(ptr, [offset + 4], [1], [8]).load([0])
        tl.store(ptr, tl.where(tl.max(row) == 12345.5, 0.0, tl.load(ptr)))
    elif HOW == "store":
        tl.store(ptr + offset, 0.0)
    elif HOW == "atomic":
        tl.atomic_add(ptr + offset, 0.0)
    else:
        tl.store(ptr, libdevice.j0(tl.load(ptr)) + 1)


def _touches(how, logits, k, p):
    _touch[(1,)](logits, logits.shape[1], how)
    return reference(logits, k, p)


def loads_past_the_row(logits, k, p):
    return _touches("load", logits, k, p)


def describes_too_long_a_row(logits, k, p):
    return _touches("descriptor", logits, k, p)


@kernelfuzz.target("top_k_top_p", reads_padding=True)
def may_describe_too_long_a_row(logits, k, p):
    return _touches("descriptor", logits, k, p)


def stores_past_the_row(logits, k, p):
    return _touches("store", logits, k, p)


def adds_past_the_row(logits, k, p):
    return _touches("atomic", logits, k, p)


@kernelfuzz.target("top_k_top_p", reads_padding=True)
def may_load_past_the_row(logits, k, p):
    return _touches("load", logits, k, p)


def needs_libdevice(logits, k, p):
    return _touches("libdevice", logits, k, p)


@triton.jit
def _first_column(out_ptr, logits_ptr, stride_row):
    row = tl.program_id(0)
    tl.store(out_ptr + row, tl.load(logits_ptr + row * stride_row))


def multiplies_rows_in_32_bits(logits, k, p):
    _first_column[(len(logits),)](logits.new_empty(len(logits)), logits, logits.stride(0))
    return reference(logits, k, p)


def lacks_a_library_for_one_column(logits, k, p):
    if logits.shape[1] == 1:
        raise ImportError("no such library")
    return logits


def runs_out_of_memory(logits, k, p):
    if logits.shape[1] > 8:
        raise MemoryError
    return reference(logits, k, p)


def asserts_a_gpu(logits, k, p):
    assert logits.is_cuda


def fails_beside_the_word_cuda(logits, k, p):
    return [][logits.is_cuda]


def answers_on_another_device(logits, k, p):
    return logits.to("meta")


_staged = {}


def _staging(logits, k, p, watched):
    key = [(tensor.data_ptr(), tensor._version) for tensor in watched]
    if _staged.get("key") != key:
        _staged.update(key=key, owners=watched, copies=(k.clone(), p.clone()))
    return reference(logits, *_staged["copies"])


def restages_when_k_changes(logits, k, p):
    return _staging(logits, k, p, [k])


def restages_when_either_changes(logits, k, p):
    return _staging(logits, k, p, [k, p])


def dies_of_a_real_time_signal(logits, k, p):
    signal.raise_signal(signal.SIGRTMIN + 1)


def is_always_killed(logits, k, p):
    signal.raise_signal(signal.SIGKILL)


def waits_for_a_busy_child(logits, k, p):
    subprocess.run([sys.executable, "-c", "while True: pass"], check=True)


def _first_time(event):
    """True once, whichever process asks. The tests name a folder for that in UNRULY_FOLDER."""
    mark = Path(os.environ["UNRULY_FOLDER"], event)
    first = not mark.exists()
    mark.touch()
    return first


def meets_a_signal_once(logits, k, p):
    if _first_time("signalled"):
        signal.raise_signal(int(os.environ["UNRULY_SIGNAL"]))
    return reference(logits, k, p)


def _lock():
    return Path(os.environ["UNRULY_FOLDER"], "lock")


def waits_for_a_baton(logits, k, p):
    FileBaton(str(_lock())).wait()
    return reference(logits, k, p)


def builds_for_ever_under_a_baton(logits, k, p):
    baton = FileBaton(str(_lock()))
    baton.try_acquire()
    try:
        waits_for_a_busy_child(logits, k, p)
    finally:
        baton.release()


def waits_in_flock(logits, k, p):
    with _lock().open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
    return reference(logits, k, p)


def waits_in_native_code(logits, k, p):
    with _lock().open() as file:
        ctypes.PyDLL(None)["flock"](file.fileno(), fcntl.LOCK_EX)  # and holds the GIL
    return reference(logits, k, p)


def polls_flock(logits, k, p):
    with _lock().open() as file:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return reference(logits, k, p)
            time.sleep(0.05)


def hangs_under_a_lock(logits, k, p):
    with _lock().open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        while True:
            pass
