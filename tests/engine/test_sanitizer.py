"""--sanitize on a CPU, where a script stands in for the tool and the target writes its reports."""

import json
import os
import signal
import sys
from collections import defaultdict

import pytest

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.execute import sanitizer
from kernelfuzz._engine.execute import servers as fork_servers
from kernelfuzz._engine.execute.process import Process
from kernelfuzz._engine.execute.sanitizer_log import complaint_in, fault_in

from helpers import write_case


def log(*lines):
    return "".join(f"========= {line}\n" for line in ("COMPUTE-SANITIZER", *lines, ""))


RACE = log(
    "Error: Race reported between Write access at void sums<0>(float *)+0x90 in /a/sums.cu:12",
    "    and Read access at void sums<(bool)0>(float *)+0x100 in /a/sums.cu:14 [16 hazards]",
    "    and Read access at void sums<(bool)0>(float *)+0x180 in /a/sums.cu:14 [32 hazards]",
)
OVERRUN = log(
    "Invalid __global__ write of size 4 bytes",
    "    at _sums+0x160 in /lib/triton/language/standard.py:291",
    "    by thread (2,0,0) in block (1,0,0)",
    "    Access to 0x7f2848800410 is out of bounds",
    "        Device Frame: _sums+0x150 in /my project/sums.py:56",
)
UNWRITTEN = "Uninitialized __global__ memory read of size 4 bytes"


def test_a_race_names_each_of_its_lines_once():
    fault = fault_in(RACE, "racecheck")
    assert (fault.kind, fault.cause) == ("unstable", "races in shared memory at sums.cu:12")
    assert fault.message == (
        "racecheck: Race reported between Write access in sums (sums.cu:12) "
        "and Read access in sums (sums.cu:14)"
    )


def test_a_report_in_a_helper_of_tritons_is_put_at_the_kernels_line():
    fault = fault_in(OVERRUN, "memcheck")
    assert fault.cause == "writes global memory out of bounds at sums.py:56"
    misaligned = fault_in(OVERRUN.replace("out of bounds", "misaligned"), "memcheck")
    assert misaligned.cause == "writes a misaligned address at sums.py:56"


def test_without_line_information_the_kernel_is_named():
    fault = fault_in(log(UNWRITTEN, "    at scale(int *, int)+0x60"), "initcheck")
    assert fault.cause == "reads uninitialised memory in scale"
    assert "-lineinfo" in fault.message


@pytest.mark.parametrize(
    "noise",
    [
        log(
            "Program hit CUDA_ERROR_NOT_FOUND (error 500) on CUDA API call to cuGetProcAddress_v2."
        ),
        log("Error: process didn't terminate successfully", "ERROR SUMMARY: 0 errors"),
        log(UNWRITTEN, "    at void at::native::unrolled_elementwise_kernel<T>(int, T)+0x2a0"),
        log(UNWRITTEN, "    at void <unnamed>::softmax_warp_forward<float>(T2 *)+0x10"),
        log(UNWRITTEN, "    at ampere_sgemm_128x64_nn+0x10"),
        log(UNWRITTEN, "    at void cutlass::Kernel2<cutlass_80_simt_sgemm_nn>(T1::Params)+0x10"),
    ],
)
def test_what_is_not_about_the_targets_kernels_is_no_fault(noise):
    assert fault_in(noise, "initcheck") is None
    assert not complaint_in(noise)
    assert fault_in(noise + RACE, "racecheck").kind == "unstable"


@pytest.mark.parametrize(
    "function",
    [
        "my_sgemm_nn(at::GenericPackedTensorAccessor<float>)",
        "void <unnamed>::my_sgemm_nn<at::Half>(T1 *)",
        "(anonymous namespace)::my_sgemm_nn(int *)",
    ],
)
def test_an_extensions_kernel_is_not_taken_for_torchs(function):
    fault = fault_in(log(UNWRITTEN, f"    at {function}+0x60"), "initcheck")
    assert fault.cause == "reads uninitialised memory in my_sgemm_nn"


def test_a_report_that_cannot_be_read_is_no_pass():
    assert "unknown form" in complaint_in(log(UNWRITTEN, "    at 0x70 in /a/b.cu:34:scale(int *)"))
    assert not complaint_in(RACE + OVERRUN)


STAND_IN = f"""#!{sys.executable}
import os, sys
options = dict(word.split("=", 1) for word in sys.argv[1:] if word.startswith("--"))
command = sys.argv[1 + len(options) :]
os.environ.update(TOOL=options["--tool"], LOG=options["--log-file"])
os.execv(command[0], command)
"""
TARGETS = f"""
import os
from targets.masks import reference

def report(tool, text):
    if os.environ.get("TOOL") == tool:
        with open(os.environ["LOG"], "a") as log:
            log.write(text)

report("memcheck", {OVERRUN!r})  # as a library's own warm-up might

def races(logits, k, p):
    if logits.shape[1] > 4:
        report("racecheck", {RACE!r})
        report("initcheck", {OVERRUN!r})  # the same fault again, in another tool's words
    return reference(logits, k, p)

def correct(logits, k, p):
    return reference(logits, k, p)

def meets_an_old_tool(logits, k, p):
    report("initcheck", "========= Error: Device not supported. Please refer to the manual\\n")
    return reference(logits, k, p)

def fails_when_watched(logits, k, p):
    assert os.environ.get("TOOL") != "racecheck"
    return reference(logits, k, p)
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The stand-in, and the servers that run under it, which no other test may get."""
    program = tmp_path_factory.mktemp("toolkit") / "compute-sanitizer"
    program.write_text(STAND_IN)
    program.chmod(0o755)
    idle = defaultdict(list)
    yield program, idle
    for server in (server for some in idle.values() for server in some):
        server.close()


@pytest.fixture
def run(cli, servers, monkeypatch, tmp_path):
    program, idle = servers
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sanitizer, "_is_nvidia", lambda device: True)
    monkeypatch.setattr(fork_servers, "_available", idle)
    (tmp_path / "mine.py").write_text(TARGETS)
    words = ("--sanitize", "--device=cpu", "--seed=0", "--cases=12", "--json=r.json")
    return lambda name: cli("run", "top_k_top_p", f"--target=mine.py:{name}", *words)


@pytest.mark.slow
def test_a_report_is_shrunk_saved_and_replayed_under_its_tool(run, cli, tmp_path, monkeypatch):
    assert run("races").exit_code == 1
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert finding["cause"] == "races in shared memory at sums.cu:12"
    path = tmp_path / finding["case"]
    case = json.loads(path.read_text())
    assert (case["sanitizer"], case["args"]["logits"]["shape"]) == ("racecheck", [1, 5])
    assert "--tool racecheck" in cli("show", path, "--script").output
    replay = finding["replay"].split()[1:]
    assert cli(*replay).exit_code == 1

    del case["sanitizer"]
    (plain := tmp_path / "plain.json").write_text(json.dumps(case))
    assert cli("replay", plain, *replay[2:]).exit_code == 0
    asked = cli("replay", plain, *replay[2:], "--sanitize")
    assert asked.exit_code == 1
    assert "--device cpu --sanitize" in asked.output

    monkeypatch.setattr(sanitizer, "_is_nvidia", lambda device: False)
    elsewhere = cli(*replay)
    assert elsewhere.exit_code == 2
    assert "nothing was checked: compute-sanitizer needs an NVIDIA GPU" in elsewhere.output


@pytest.mark.slow
def test_a_correct_kernel_passes_whatever_its_start_up_reports(run):
    result = run("correct")
    assert result.exit_code == 0
    assert all(f"cases under {tool}" in result.output for tool in ("memcheck", "initcheck"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("meets_an_old_tool", "initcheck cannot check this: Error: Device not supported"),
        ("fails_when_watched", "no case was checked under racecheck"),
    ],
)
def test_a_tool_that_checks_nothing_is_an_error_and_no_finding(run, name, words, tmp_path):
    result = run(name)
    assert result.exit_code == 2
    assert words in result.output
    assert json.loads((tmp_path / "r.json").read_text())["findings"] == []


@pytest.mark.slow
def test_a_replay_that_no_tool_takes_is_an_error(run, cli, tmp_path, monkeypatch, capsys):
    case = write_case(tmp_path / "wide.json", logits=[[1, 2, 3, 4, 5]], k=[1])
    (tmp_path / "test_it.py").write_text("def test(fuzz): fuzz('top_k_top_p', 'mine.py:races')")
    words = ["test_it.py", "--fuzz-device=cpu", "--fuzz-sanitize", f"--fuzz-replay={case}"]
    assert pytest.main(words) == 1
    assert "races in shared memory" in capsys.readouterr().out

    monkeypatch.setattr(sanitizer, "_LARGEST", 4)
    result = cli("replay", case, "--target=mine.py:races", "--device=cpu", "--sanitize")
    assert result.exit_code == 2
    assert "no case was checked under memcheck" in result.output
    # A case that names its tool was chosen already, and its size is counted in another way.
    case.write_text(json.dumps(json.loads(case.read_text()) | {"sanitizer": "racecheck"}))
    assert cli("replay", case, "--target=mine.py:races", "--device=cpu").exit_code == 1


def test_a_machine_without_the_tool_says_so(monkeypatch, tmp_path):
    with pytest.raises(SetupError, match="needs an NVIDIA GPU"):
        sanitizer.require("cpu")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SetupError, match="neither on PATH"):
        sanitizer.require("cuda:0")


@pytest.mark.slow
def test_a_server_is_kept_when_nobody_waits_for_its_worker_any_more(run, servers):
    def give_up():
        raise KeyboardInterrupt

    (server,) = fork_servers.start_ahead("cpu", "memcheck")
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(KeyboardInterrupt):
            Process("cpu", give_up, "memcheck")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert servers[1]["cpu", "memcheck"] == [server]
