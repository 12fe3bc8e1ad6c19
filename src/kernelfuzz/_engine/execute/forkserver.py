"""A process that imports torch once and forks a worker on request, so that restarts are quick.

It never touches a GPU, which a fork would not survive. It also ends its worker when the parent
asks or dies, so that not even a hung worker outlives a run. If it dies itself, so does the worker.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import traceback
import warnings
from collections.abc import Callable

START, STOP = b"s", b"x"
NUMBER = struct.Struct("i")  # the worker's id, and later its exit status
_PR_SET_PDEATHSIG = 1


def main(device: str, descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # whatever the parent does with them
        signal.signal(number, signal.SIG_DFL)
    control, server = socket.socket(fileno=descriptor), os.getpid()
    try:
        serve = _preload(device)
    except Exception:
        if control.recv(1):  # otherwise the parent has met the same trouble, and has named it
            raise
        return
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 1, 3)
        if not request:
            return
        if request == STOP:  # for a worker that had ended by itself
            continue
        # compute-sanitizer has a thread in this process, and itself prepares for a fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            worker = os.fork()
        if worker == 0:
            control.close()
            os.setpgid(0, 0)
            try:
                _die_with(server)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                serve(device, *descriptors)
            except KeyboardInterrupt:  # now that it has unwound, let its status say what ended it
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        with contextlib.suppress(OSError):
            os.setpgid(worker, worker)  # whichever of us gets there first
        for passed in descriptors:
            os.close(passed)
        try:
            control.send(NUMBER.pack(worker))
            _wait(control, worker)
        finally:
            os.killpg(worker, signal.SIGKILL)  # with any compiler that it started
            status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        control.send(NUMBER.pack(status))


def _preload(device: str) -> Callable[..., None]:
    """Do once what every worker would otherwise repeat. Returns the worker's main function."""
    gc.disable()  # collecting takes a quarter of the time to import torch, and finds nothing
    worker = importlib.import_module("kernelfuzz._engine.execute.serve")
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.experimental.gluon")  # the first launch imports it
        if device == "cpu":
            importlib.import_module("kernelfuzz._engine.execute.interpreter")
        else:  # Triton hashes its own library once per process, which takes most of a second
            importlib.import_module("triton.runtime.cache").triton_key()
    gc.freeze()  # or a worker's first collection would copy the pages of all these objects
    gc.enable()
    serve: Callable[..., None] = worker.serve
    return serve


def _die_with(server: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server:  # it died before we asked
        signal.raise_signal(signal.SIGKILL)


def _wait(control: socket.socket, worker: int) -> None:
    # The worker is left unreaped, so that its id cannot pass to another process.
    while not os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if select.select([control], [], [], 0.05)[0]:
            return


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # taking torch down in good order would only cost time
