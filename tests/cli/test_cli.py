"""The commands, their exit statuses, and what they say about bad input."""

import errno
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kernelfuzz
from kernelfuzz._core.errors import SetupError

from helpers import MASKS, UNRULY, environment, python, write_case


@pytest.mark.slow
def test_a_clean_run_reports_its_seed_and_what_it_covered(cli):
    seeds = set()
    for _ in range(2):
        result = cli(
            "run",
            "top_k_top_p",
            "--target",
            f"{MASKS}:reference",
            "--cases",
            12,
            "--time",
            600,
            "--json",
            "r.json",
        )
        report = json.loads(Path("r.json").read_text())
        assert (result.exit_code, report["cases"], report["findings"]) == (0, 12, [])
        assert f"seed {report['seed']}" in result.stdout
        assert sum(report["coverage"]["V"].values()) == 12
        seeds.add(report["seed"])
    assert len(seeds) == 2


@pytest.mark.slow
def test_a_finding_is_saved_and_its_command_replays_it(cli):
    result = cli(
        "run",
        "top_k_top_p",
        "--target",
        f"{MASKS}:drops_ties",
        "-x",
        "--seed",
        1,
        "--json",
        "r.json",
    )
    (finding,) = json.loads(Path("r.json").read_text())["findings"]
    assert (result.exit_code, finding["kind"]) == (1, "wrong")
    assert finding["message"] in result.stdout
    assert result.stdout.splitlines()[-4:-2] == [
        f"wrong: {finding['cause']}",
        f"  {finding['replay']}",
    ]
    assert cli(*shlex.split(finding["replay"])[1:]).exit_code == 1
    assert cli("replay", finding["case"]).exit_code == 0
    assert finding["message"] in cli("show", finding["case"]).stdout


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run topk", "unknown operation 'topk'"),
        ("run top_k_top_p --target vllm", "unknown top_k_top_p target 'vllm'"),
        ("run top_k_top_p --target nowhere:f", "cannot import nowhere"),
        ("run top_k_top_p --target nowhere.py:f", "cannot import nowhere.py"),
        (f"run top_k_top_p --target {MASKS}:referense", "did you mean 'reference'"),
        (f"run top_k_top_p --target {UNRULY}:takes_two", "it takes (logits, k), but"),
        (f"run top_k_top_p --target {UNRULY}:_touch", "the Python function that launches it"),
        (f"run sample --target {MASKS}:promises_first", "is declared for top_k_top_p"),
        ("run top_k_top_p --target flashinfer --device cpu", "flashinfer cannot run here"),
        ("run top_k_top_p --device cuda:99", "device cuda:99 is missing"),
        ("run top_k_top_p --device tpu", "unknown device"),
        ("run top_k_top_p --cases 0", "--cases"),
        ("run top_k_top_p mine.py:f", "a target goes after --target"),
        (f"run top_k_top_p --corpus {MASKS}/below", "cannot write into"),
        (f"run top_k_top_p --target {UNRULY}:accepts_nothing --time 1", "nothing was checked"),
        (f"run top_k_top_p --target {UNRULY}:runs_out_of_memory --cases 9 --seed 0", "of memory"),
        ("replay .", "nothing was checked"),
        ("replay missing.json", "missing.json: cannot read it"),
        ("show missing.json", "missing.json: cannot read it"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, words, complaint):
    result = cli(*words.split())
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert complaint in line


def test_a_bad_case_does_not_stop_the_others(cli):
    Path("a.json").write_text('{"op": ')
    write_case(Path("b.json"), logits=[[1, 1]], k=[1])
    result = cli(
        "replay", "a.json", "b.json", "--target", f"{MASKS}:drops_ties", "--json", "r.json"
    )
    report = json.loads(Path("r.json").read_text())
    assert (result.exit_code, report["cases"], len(report["findings"]), len(report["errors"])) == (
        2,
        1,
        1,
        1,
    )


def test_a_function_that_could_be_either_operation_is_refused(cli):
    write_case(Path("a.json"), "sample", logits=[[0, "-inf"]], seed=0)
    write_case(Path("b.json"), "window_top_k", scores=[[0]], ks=[0], ke=[1], k=1)
    Path("vague.py").write_text("def f(a, b, c, d): ...")
    assert "could be sample or window_top_k" in cli("replay", ".", "--target", "vague.py:f").stderr


def test_list_says_what_cannot_run_and_why(cli):
    assert "cannot run here: tensorrt_llm is not installed" in cli("list").stdout


def test_list_describes_one_operation(cli):
    lines = [" ".join(line.split()) for line in cli("list", "moe_gate").stdout.splitlines()]
    assert {
        "logits [T, E] of float32 or float16 or bfloat16",
        "scoring 'sigmoid' or 'softmax'",
        "ties 'any' or 'first'",
        "nan_rows False or True",
    } <= set(lines)
    assert any(line.startswith("aiter cannot run here") for line in lines)
    assert "top_k_top_p" not in str(lines)
    assert "did you mean 'moe_gate'" in cli("list", "moegate").stderr


@pytest.mark.slow
def test_hugging_faces_warpers_come_out_clean(cli):
    assert (
        cli("run", "top_k_top_p", "--target", "transformers", "--cases", 100, "--seed", 0).exit_code
        == 0
    )


@pytest.mark.slow
def test_text_from_a_target_or_a_case_stays_text(cli):
    case = write_case(Path("a.json"), logits=[[1]])
    assert "\x1b" not in cli("replay", case, "--target", f"{UNRULY}:shouts").stdout
    hostile = "x'\"\"\"\nopen('ran', 'w')\n#:f"
    case.write_text(
        json.dumps(
            json.loads(case.read_text()) | {"found": {"target": hostile, "message": hostile}}
        )
    )
    Path("script.py").write_text(cli("show", case, "--script").stdout)
    assert "ModuleNotFoundError" in python("script.py", cwd=Path.cwd()).stderr
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_script_quotes_an_adapter_whole(cli):
    Path("script.py").write_text(
        cli("show", write_case(Path("a.json"), logits=[[1, 0]], k=[1]), "--script").stdout
    )
    assert python("script.py", cwd=Path.cwd()).returncode == 0


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"determinstic": True}, "did you mean 'deterministic'"),
        ({"top_k_ties": "lowest"}, "top_k_ties='lowest' should be"),
        ({"layouts": "padded"}, "layouts='padded' should be"),
        ({"sizes": {"vocab": [8]}}, "unknown top_k_top_p axis 'vocab'"),
        ({"options": ["temperature"]}, "unknown top_k_top_p option"),
    ],
)
def test_a_mistyped_contract_is_refused(terms, complaint):
    with pytest.raises(SetupError, match=complaint):
        kernelfuzz.target("top_k_top_p", **terms)


def start(target, tmp_path, **streams):
    words = f"-m kernelfuzz run top_k_top_p --device cpu --target {target} --json r.json".split()
    return subprocess.Popen(
        [sys.executable, *words],
        cwd=tmp_path,
        env=environment(TERM="xterm"),
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    )


@pytest.mark.slow
def test_ctrl_c_keeps_the_findings_and_leaves_no_process(tmp_path):
    with start(f"{MASKS}:drops_ties", tmp_path, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout if "kernelfuzz replay" in line)
        family = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGINT)
        assert "interrupted after" in run.stdout.read()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (run.returncode, report["interrupted"]) == (1, True)
    assert all((tmp_path / finding["case"]).exists() for finding in report["findings"])
    assert family
    assert not any(process.is_running() for process in family)


def test_the_table_of_generators_needs_v(cli):
    words = ["run", "top_k_top_p", "--target", f"{MASKS}:reference", "--cases", 2]
    assert ["by family" in cli(*words, *more).stdout for more in ([], ["-v"])] == [False, True]


@pytest.mark.parametrize(
    ("error", "complaint"),
    [
        (ModuleNotFoundError("No module named 'triton'"), "the installation is incomplete"),
        (KeyError("x"), "internal error: KeyError"),
        (BrokenPipeError(errno.EPIPE, "Broken pipe"), "internal error"),
        (EOFError(), "internal error"),
    ],
)
def test_trouble_of_our_own_is_not_status_1(cli, monkeypatch, error, complaint):
    def fail(**options):
        raise error

    monkeypatch.setattr("kernelfuzz._tools.run.run", fail)
    result = cli("run", "top_k_top_p")
    assert (result.exit_code, complaint in result.stderr.splitlines()[-1]) == (2, True)


def test_a_dependency_that_is_missing_from_the_start_is_not_status_1(tmp_path):
    (tmp_path / "click.py").write_text("raise ImportError('no click')")
    result = python("-m", "kernelfuzz", "list", cwd=tmp_path)
    assert (result.returncode, "no click" in result.stderr) == (2, True)


def test_only_the_command_reports_a_broken_torch(tmp_path):
    # The fork server is to fail first. It ignores the current folder, but not PYTHONPATH.
    (tmp_path / "torch.py").write_text(
        "import sys, time\ntime.sleep('run' in sys.argv)\nraise ImportError('no torch')"
    )
    result = python("-m", "kernelfuzz", "run", "gemm", PYTHONPATH=str(tmp_path))
    complaint = "kernelfuzz: the installation is incomplete: ImportError: no torch\n"
    assert (result.returncode, result.stderr) == (2, complaint)


LAUNCHES = """
import sys
from kernelfuzz.__main__ import main
from kernelfuzz._engine.execute import servers

def launch(*args, launch=servers.launch_server):
    print("launch with torch:", "torch" in sys.modules)
    return launch(*args)

servers.launch_server = launch
main()
"""


@pytest.mark.slow
def test_the_fork_server_imports_torch_while_the_command_does(tmp_path):
    result = python("-c", LAUNCHES, "run", "moe_gate", "--cases=1", "--device=cpu", cwd=tmp_path)
    assert result.returncode == 0
    assert re.findall(r"launch with torch: (\w+)", result.stdout) == ["False"]


def test_a_full_stdout_is_not_status_1():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "kernelfuzz", "--help"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, env=environment())
    assert result.returncode == 2
    assert result.stderr == b"kernelfuzz: cannot write to stdout: No space left on device\n"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "diff", "gate"])
def test_time_holds_for_a_target_that_waits_for_a_busy_child(cli, monkeypatch, command):
    monkeypatch.setattr("kernelfuzz._engine.search.campaign.GRACE_SECONDS", 0.2)
    target = f"{UNRULY}:waits_for_a_busy_child"
    words = {"run": ["top_k_top_p", "--target", target], "diff": ["top_k_top_p", target, target]}
    if command == "gate":  # which meets it among the saved cases, after loading it
        table = f'[tool.kernelfuzz.targets.top_k_top_p]\ntarget = "{target}"'
        Path("pyproject.toml").write_text(table)
        monkeypatch.setattr("kernelfuzz._engine.search.budget.LOADING_SECONDS", 2)
    result = cli(command, *words.get(command, ["--all"]), "--time", 0.1, "--seed", 0)
    assert (result.exit_code, "time" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_terminal_shows_progress(tmp_path):
    ours, theirs = pty.openpty()
    with start(f"{MASKS}:reference", tmp_path, stdout=theirs, stderr=theirs) as run:
        os.close(theirs)
        screen = b""
        while b"0 found; searching" not in screen:
            screen += os.read(ours, 4096)
        run.send_signal(signal.SIGINT)
        while b"interrupted" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    assert run.returncode == 130
