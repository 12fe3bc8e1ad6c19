"""The gate's tasks as tests, so that pytest-xdist can deal them out to GPUs and hosts."""

import json

import pytest

from kernelfuzz._core.project import find_project
from kernelfuzz._pytest.fixtures import Fixtures
from kernelfuzz._tools.gate.check import Task, check


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    plan = json.loads(metafunc.config.option.fuzz_gate)
    tasks = [(Task(**task), plan["seconds"]) for task in plan["tasks"]]
    metafunc.parametrize(("task", "seconds"), tasks, ids=[task.name for task, _ in tasks])


@pytest.mark.usefixtures("_kernelfuzz")
def test_gate(request: pytest.FixtureRequest, task: Task, seconds: float) -> None:
    fixtures: Fixtures = request.getfixturevalue("_kernelfuzz")
    found, session = find_project(), fixtures.session
    assert found, "a worker has to start in a checkout of the project"
    device = session.among(task.devices) if task.devices else session.device
    fixtures.send(check(found[1], task, device, seconds, session.saving_to))
