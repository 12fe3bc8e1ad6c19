"""The trials of real kernels are as short as promised, and their references need only torch."""

import inspect
import runpy

import pytest
import torch

from helpers import ROOT

FOLDER = ROOT / "benchmarks" / "real_kernels"


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return runpy.run_path(str(FOLDER / "trials.py"))["TRIALS"]


def lines(*functions):
    return sum(map(bool, "".join(map(inspect.getsource, functions)).splitlines()))


def test_each_takes_at_most_ten_lines_besides_its_reference(trials):
    for trial in trials:
        _, kernel, example = trial.functions()
        assert lines(kernel, example) <= 10, trial


def test_each_reference_returns_or_updates_something(trials):
    for trial in trials:
        reference, kernel, _ = trial.functions()
        assert inspect.signature(reference) == inspect.signature(kernel), trial
        args = trial.examples()[0]
        tensors = [(arg, arg.clone()) for arg in args if torch.is_tensor(arg)]
        returned = reference(*args)
        updated = not all(torch.equal(*pair) for pair in tensors)
        assert (returned is None) == updated, trial
