"""The cases, reports, names and example repository of the first release work unchanged."""

import importlib
import inspect
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import kernelfuzz
from kernelfuzz._engine.corpus.files import load_case, save_case

from helpers import ROOT, commit, edit, git, python, read_json

DATA = ROOT / "tests" / "data" / "format1"
SURFACE = read_json(DATA / "surface.json")
OPS = list(SURFACE["contracts"])
SAMPLERS = ("sample", "speculative_sample")
LAYOUTS = [
    *("offset", "padded", "strided", "transposed", "fenced"),
    *("far", "vast", "strided_vectors", "far_columns"),
]
PROMISES = ("reads_padding", "deterministic", "batch_invariant", "graph_capture")
PYTEST_FLAGS = ("budget", "seed", "device", "corpus", "alpha", "shards", "json", "html")


def holds(new, old):
    """Whether `new` has all of `old`. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def with_dtypes(value):
    if isinstance(value, list):
        return [with_dtypes(item) for item in value]
    return getattr(torch, value[6:]) if str(value).startswith("torch.") else value


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_cases_open_whole_and_keep_their_names(cli, op):
    """A name is a hash of every value, layout and earlier call, so only `repeats` is left."""
    folder = DATA / "cases" / op
    for file in folder.glob("*.json"):
        old, new = read_json(file), read_json(save_case(Path("again"), *load_case(file)))
        assert (new["format"], new.get("repeats")) == (1, old.get("repeats"))
        assert old["found"]["source"] in cli("show", file).stdout
    assert {f.name for f in Path("again", op).iterdir()} == {f.name for f in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_cases_replay_on_the_inputs_that_they_had(cli, op):
    # A right sampler is given millions of draws, so one that fails at once stands in for it.
    Path("broken.py").write_text("def sample(*args, **options):\n    return None")
    target = "broken.py:sample" if op in SAMPLERS else "bundled"
    words = ["--target", target, "--device", "cpu", "--json", "r.json"]
    result = cli("replay", DATA / "cases" / op, *words)
    assert result.exit_code == (op in SAMPLERS), result.output
    old, new = (read_json(path)["results"] for path in (DATA / "reports/replay.json", "r.json"))
    if op not in SAMPLERS:
        assert {key for key in old if key.startswith(f"{op}/")} <= new.keys()
    result = cli("compare", DATA / "reports/replay.json", "r.json")
    assert result.exit_code == (op in SAMPLERS), result.output


@pytest.mark.parametrize("name", ["run", "diff", "gate", "replay", "replay_failing"])
def test_reports_open_whole(cli, name):
    shutil.copy(path := DATA / "reports" / f"{name}.json", "copy.json")
    old = read_json(path)
    runs = old.get("runs", [old])
    result = cli("compare", path, "copy.json", "--json", "r.json")
    assert result.exit_code == (name != "replay"), result.output
    assert holds(read_json("r.json")["runs"], runs * 2)
    assert cli("report", path, "--html", "r.html").exit_code == 0
    for finding in (finding for run in runs for finding in run["findings"]):
        assert finding["cause"] in Path("r.html").read_text()
        assert finding["picture"]["caption"].rpartition("'")[2] in Path("r.html").read_text()


@pytest.mark.slow
def test_a_findings_replay_command_still_fails_and_compares(cli):
    shutil.copytree(DATA / "found", "found")
    shutil.copy(DATA / "faulty.py.txt", "faulty.py")
    (finding,) = read_json(DATA / "reports/run.json")["findings"]
    assert cli(*finding["replay"].split()[1:], "--json", "r.json").exit_code == 1
    assert "wrong on all" in cli("compare", DATA / "reports/replay_failing.json", "r.json").stdout


@pytest.mark.slow
def test_the_examples_gate_passes_and_catches_a_fault(cli):
    with tarfile.open(DATA / "my-kernels.tar.gz") as archive:
        archive.extractall(filter="data")
    folder = Path("my-kernels").resolve()
    shutil.copytree(DATA / "found/rms_norm", folder / "corpora/rms_norm")
    git("init", "-q", cwd=folder)
    commit(folder)
    gate = ["-m", "kernelfuzz", "gate", "--time", 1, "--seed", 0, "--json", "../r.json"]
    result = python(*gate, "--all", cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr

    edit(folder / "my_kernels/norm.py", "/ width + eps", "/ (width + 1) + eps")
    assert python(*gate, "--base", "HEAD", cwd=folder).returncode == 1
    (run,) = read_json("r.json")["runs"]
    (released,) = read_json(DATA / "reports/gate.json")["findings"]
    assert (run["name"], run["findings"][0]["case"]) == ("rms_norm", released["case"])


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_flags_are_still_accepted(cli, command):
    assert cli(*command.split(), "--help").exit_code == 0
    for flag in SURFACE["commands"][command]:
        # An unknown flag is refused before --help is looked at.
        assert cli(*command.split(), "--help", flag, "1").exit_code == 0, flag
    assert cli(*command.split(), "--help", "--no-such-flag", "1").exit_code == 2


def test_pytests_flags_are_still_accepted(pytestconfig):
    assert {f"fuzz_{flag}" for flag in PYTEST_FLAGS} <= vars(pytestconfig.option).keys()


def test_public_functions_keep_their_parameters():
    functions = {getattr(kernelfuzz, name): old for name, old in SURFACE["functions"].items()}
    for op, old in SURFACE["kernels"].items():
        functions[getattr(importlib.import_module(f"kernelfuzz.kernels.{op}"), op)] = old
    for function, old in functions.items():
        new = inspect.signature(function).parameters
        assert set(old) <= new.keys(), function
        ordered = [name for name in new if new[name].kind is new[name].POSITIONAL_OR_KEYWORD]
        assert ordered[: len(old)] == old[: len(ordered)], function


def test_targets_keep_their_names(cli):
    sections = {part.partition("(")[0]: part for part in cli("list").stdout.split("\n\n")}
    for op, names in SURFACE["targets"].items():
        assert set(names) <= set(sections[op].split()), op


@pytest.mark.parametrize("op", OPS)
def test_contract_terms_are_still_accepted(op):
    released = SURFACE["contracts"][op]
    declarations = [
        {"layouts": LAYOUTS, "devices": ["cpu", "cuda"], **dict.fromkeys(PROMISES, True)},
        {"options": released["options"]},
        *({"dtypes": [dtype]} for dtype in with_dtypes(released["dtypes"])),
        *({"sizes": {axis: range(1, 4097)}} for axis in released["sizes"]),
        *({term: with_dtypes(v)} for term, values in released["terms"].items() for v in values),
    ]
    for terms in declarations:
        assert callable(kernelfuzz.target(op, **terms)(lambda *args, **options: None))
