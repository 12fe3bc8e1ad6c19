"""A process that imports torch once and forks workers on request, so that they start at once.

It never touches a GPU, which a fork would not survive. Each request brings a socket, on which the
parent learns the worker's id (or, negated, the errno of a failed fork) and later its exit status.
The server ends the worker when the parent closes that socket or dies, so that not even a hung
worker outlives a run. If the server dies itself, so do its workers.
"""

import contextlib
import ctypes
import errno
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
from typing import NoReturn

NUMBER = struct.Struct("i")
_CHECK_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def main(device_type: str, descriptor: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # whatever the parent does with them
        signal.signal(number, signal.SIG_DFL)
    control = socket.socket(fileno=descriptor)
    try:
        serve = _preload(device_type)
    except Exception:
        if control.recv(1):  # otherwise the parent has met the same trouble, and has named it
            raise
        return
    workers: dict[socket.socket, int] = {}
    try:
        while True:
            timeout = _CHECK_SECONDS if workers else None
            ready = select.select([control, *workers], [], [], timeout)[0]
            for handle in [one for one in workers if one in ready or _has_ended(workers[one])]:
                _end(handle, workers.pop(handle))
            if control in ready:
                request, descriptors, _, _ = socket.recv_fds(control, 1, 4)
                if not request:
                    return
                handle = socket.socket(fileno=descriptors.pop())
                try:
                    workers[handle] = _fork(serve, descriptors, [control, handle, *workers])
                except OSError as error:  # the other workers can go on
                    with handle:
                        _tell(handle, -(error.errno or errno.EAGAIN))
                else:
                    _tell(handle, workers[handle])
                for passed in descriptors:
                    os.close(passed)
    finally:
        for handle, worker in workers.items():
            _end(handle, worker)


def _fork(serve: Callable[..., None], descriptors: list[int], private: list[socket.socket]) -> int:
    server = os.getpid()
    # compute-sanitizer has a thread in this process, and itself prepares for a fork.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        worker = os.fork()
    if worker == 0:
        _work(serve, descriptors, private, server)
    with contextlib.suppress(OSError):
        os.setpgid(worker, worker)  # whichever of us gets there first
    return worker


def _work(
    serve: Callable[..., None], descriptors: list[int], private: list[socket.socket], server: int
) -> NoReturn:
    try:
        for one in private:
            one.close()
        os.setpgid(0, 0)
        _die_with(server)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        serve(*descriptors)
    except KeyboardInterrupt:  # now that it has unwound, let its status say what ended it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # the server's own `finally` would end the other workers


def _has_ended(worker: int) -> bool:
    # The worker is left unreaped, so that its id cannot pass to another process.
    return os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _end(handle: socket.socket, worker: int) -> None:
    os.killpg(worker, signal.SIGKILL)  # with any compiler that it started
    with handle:
        _tell(handle, os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))


def _tell(handle: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):  # the parent has given up on this worker
        handle.send(NUMBER.pack(number))


def _preload(device_type: str) -> Callable[..., None]:
    """Do once what every worker would otherwise repeat. Returns the worker's main function."""
    gc.disable()  # collecting takes a quarter of the time to import torch, and finds nothing
    worker = importlib.import_module("kernelfuzz._engine.execute.serve")
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("triton.experimental.gluon")  # the first launch imports it
        if device_type == "cpu":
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


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main(sys.argv[1], int(sys.argv[2]))
    os._exit(0)  # taking torch down in good order would only cost time
