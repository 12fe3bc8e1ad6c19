"""The side of the plugin that hears from every test, wherever it ran. It imports no torch.

Runs come as an attribute of pytest's reports, which xdist carries from its workers. A worker on
another host sends its new case files along, so no disk has to be shared.
"""

import base64
import os
import re
import secrets
from pathlib import Path
from typing import Any

import pytest

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.project import DEFAULT_CORPUS, configured_corpus
from kernelfuzz._core.writing import write_atomically
from kernelfuzz._report.outputs import Outputs

KEY = "kernelfuzz"  # among a report's attributes, and in a worker's input
SETTINGS = pytest.StashKey[dict[str, Any]]()  # the collector's, on every worker too
RUNS = pytest.StashKey[list[dict[str, Any]]]()  # a test's, until a report takes them
_HANG_UP_SECONDS = 5
_CASE_FILE = re.compile(r"\w+/([0-9a-f]{16}\.(json|case|safetensors)|\.gitignore)")


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        files = (config.option.fuzz_json, config.option.fuzz_html)
        try:
            corpus = config.option.fuzz_corpus or configured_corpus(config.rootpath)
            self._outputs = Outputs(*(Path(file).absolute() if file else None for file in files))
        except SetupError as error:
            raise pytest.UsageError(f"kernelfuzz: {error}") from error
        corpus = os.path.relpath(corpus or config.rootpath / DEFAULT_CORPUS)
        # All workers get the same, so that shards and devices agree on a test's seed.
        self.settings = {"corpus": corpus, "entropy": secrets.token_hex(8)}
        self._runs: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._started: set[str] = set()  # our tests, until one has been dealt out again

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        node.workerinput[KEY] = self.settings | {"remote": bool(spec.chdir or not spec.popen)}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, KEY):
            return
        self._started.add(report.nodeid)
        for run in getattr(report, KEY):
            self._runs.append(run["report"])
            for name, content in run["files"].items():
                path = Path(self._config.invocation_params.dir, self.settings["corpus"], name)
                if _CASE_FILE.fullmatch(name) and not path.exists():
                    try:
                        write_atomically(path, base64.b64decode(content))
                    except SetupError as error:
                        run["report"]["errors"].append(str(error))
                        self._lines.append(str(error))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """xdist connects to a lost worker's host again, and ends the run if it cannot. The others
        may have been told to stop by then, so a worker on this host takes the place instead."""
        if not (error and self._started) or node.gateway.spec.popen:
            return
        import execnet

        self._lines.append(f"worker {node.gateway.id} was lost")
        trial = execnet.Group()
        try:
            trial.makegateway(str(node.gateway.spec))
        except Exception as refusal:  # each kind of gateway has its own
            self._lines.append(f"a local one took its place, as its host is gone: {refusal}")
            # xdist makes the replacement from the lost worker's specification.
            node.gateway.spec = execnet.XSpec("execmodel=main_thread_only//popen")
        finally:
            trial.terminate(timeout=_HANG_UP_SECONDS)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, sched: Any) -> None:
        """A target cannot kill a worker, so its host went down. The test stays failed, but its
        cases are dealt out once more, for what they may find."""
        again = f"{crashitem} was dealt out again"
        if crashitem in self._started and again not in self._lines:
            try:
                sched.mark_test_pending(crashitem)
            except NotImplementedError:  # under --dist each, it was for that worker alone
                return
            self._lines.append(again)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._outputs.json or self._outputs.html:
            from kernelfuzz._report.documents import report_of

            try:
                self._outputs.write([report_of(run) for run in self._runs])
            except (
                SetupError
            ) as error:  # raised, it would hide the failures that pytest has to show
                self._lines.append(str(error))
                session.exitstatus = pytest.ExitCode.INTERNAL_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        summaries = [
            text
            for outcome in ("passed", "failed", "skipped")
            for report in terminalreporter.stats.get(outcome, [])
            for name, text in getattr(report, "user_properties", [])
            if name == KEY
        ]
        if summaries or self._lines:
            terminalreporter.section("kernelfuzz")
            for text in summaries + self._lines:
                terminalreporter.line(text)
