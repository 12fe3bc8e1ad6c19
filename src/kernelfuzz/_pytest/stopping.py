"""Stops pytest on a signal, but only after the tests in progress have reported what they found.

The signals are left alone until a test has used kernelfuzz. Under xdist, the controller passes a
signal on to each worker by closing a channel, which reaches other hosts too. The channel also
closes if the controller dies.
"""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any

import pytest

from kernelfuzz._core import interrupts
from kernelfuzz._pytest.collector import KEY

STOPPER = pytest.StashKey["Stopper"]()
_CHANNEL = "kernelfuzz_stop"  # in a worker's input


class Stopper:
    def __init__(self, config: pytest.Config) -> None:
        self._handlers = ExitStack()
        config.add_cleanup(self._handlers.close)
        self._guarding = self._told_to_stop = False
        self._channels: list[Any] = []
        if channel := getattr(config, "workerinput", {}).get(_CHANNEL):
            channel.setcallback(self._stop, endmarker=None)
        if config.option.fuzz_gate:
            self.guard()

    def guard(self) -> None:
        """From now until the next test starts, a signal waits for the run to heed it."""
        if not self._guarding:
            self._guarding = True
            self._handlers.enter_context(interrupts.caught())
            if self._told_to_stop:
                interrupts.request()
            threading.Thread(target=self._pass_on, daemon=True).start()
        interrupts.defer()

    def _stop(self, end: None) -> None:
        self._told_to_stop = True
        interrupts.request()

    def _pass_on(self) -> None:
        # A signal's handler cannot do this, as it may have interrupted a write to the same worker.
        while True:
            time.sleep(0.1)
            while interrupts.requested() and self._channels:
                with suppress(OSError):  # that worker has gone
                    self._channels.pop().close()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_CHANNEL] = channel = node.gateway.newchannel()
        self._channels.append(channel)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, KEY) and self._channels:
            self.guard()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        # The test may be anyone's, and has to stop at once, as it would without this plugin.
        interrupts.defer(bool(item.config.option.fuzz_gate))
        try:
            return (yield)
        finally:
            interrupts.defer()
            if interrupts.requested():
                item.session.shouldstop = "kernelfuzz was asked to stop"
