"""Starts a scenario's command by forking, so that it does not have to import torch again."""

import errno
import gc
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import psutil
import pytest
import torch
import triton.compiler.code_generator
import triton.experimental.gluon  # noqa: F401

import kernelfuzz._engine.execute.serve
import kernelfuzz._pytest.fixtures
import kernelfuzz._report.html
import kernelfuzz._tools.gate.command
import kernelfuzz._tools.run  # noqa: F401 (all are imported once, for every run)
from kernelfuzz._cli.main import main
from kernelfuzz._engine.corpus import folders
from kernelfuzz._engine.execute import forkserver, servers

import targets.masks  # noqa: F401
from helpers import specs


def warm_up():
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    next(specs("top_k_top_p")).expand(torch.device("cpu"))
    gc.freeze()


def _fork(work, keep):
    """Runs `work` in a session of its own, with no descriptor but the first three and `keep`."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    status = 70
    try:
        os.setsid()
        gc.freeze()  # or an object of the parent's would close a number that is in use again
        os.closerange(3, keep)
        os.closerange(keep + 1, 4096)
        status = work()
    except SystemExit as leaving:
        status = leaving.code
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status or 0)


class _ForkedServer:
    """As much of Popen as the engine uses."""

    def __init__(self, device, control, sanitizer):
        def serve():
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as exec would have
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            try:
                forkserver.main(device, control.fileno())
            except ConnectionError:
                return

        self.pid, self.status = _fork(serve, control.fileno()), None

    def kill(self):
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status


def _fail_writes_when_full(seed):
    draw, fsync = random.Random(seed), os.fsync

    def failing(descriptor):
        if Path("full").exists() and draw.random() < 0.5:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    os.fsync = failing


def start(scenario, folder, stdout):
    def command():
        os.chdir(folder)
        os.dup2(stdout, 1)
        os.dup2(os.open("err", os.O_WRONLY | os.O_CREAT), 2)
        os.close(stdout)
        for number in (signal.SIGTERM, signal.SIGHUP):  # even under nohup
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        servers.launch_server, folders.BUNDLED = _ForkedServer, folder / "shipped"
        _fail_writes_when_full(scenario.seed)
        if scenario.front != "pytest":
            return main(scenario.words)
        words = scenario.words
        if not scenario.xdist:
            os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            words += ["-pkernelfuzz._pytest.plugin", "--assert=plain"]
        status = pytest.main(words)
        sys.stdout.flush()
        return int(status)

    return psutil.Process(_fork(command, stdout))
