"""Shards, workers on other hosts, and lining up their reports."""

import contextlib
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute import devices
from kernelfuzz._engine.execute.checksums import checksum
from kernelfuzz._pytest import fixtures as _fixtures
from kernelfuzz._pytest.plugin import SETTINGS

from helpers import MASKS, ROOT, environment, read_json, write_case

SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver as server
server.execmodel = get_execmodel("thread")
listening = server.bind_and_listen("127.0.0.1:0", server.execmodel)
open("port", "w").write(str(listening.getsockname()[1]))
server.startserver(listening)
"""
KERNEL = """
import pathlib, time
from targets.masks import reference

def mask(logits, k, p):
    if pathlib.Path("doomed").exists():
        pathlib.Path("midway").touch()
        time.sleep(3)
    assert logits.shape[1] < 3000
    return reference(logits, k, p)
"""
SUITE = """
from kernelfuzz._engine.search.budget import BUDGETS, Budget
BUDGETS["default"] = Budget(cases=16, shrink_seconds=0.5)

def test_mask(fuzz):
    fuzz("top_k_top_p", "kernel.py:mask")
"""


def wait_for(path):
    deadline = time.monotonic() + 300
    while not (path.exists() and (path.name != "port" or path.read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_socket_workers_send_their_findings_and_outlive_one_that_is_killed(tmp_path):
    home, *hosts = (tmp_path / name for name in ("home", "one", "two"))
    for folder in (home, *hosts):
        folder.mkdir()
        (folder / "kernel.py").write_text(KERNEL)
        (folder / "test_mask.py").write_text(SUITE)
    (hosts[0] / "doomed").touch()
    with contextlib.ExitStack() as stack:

        def start(folder, *words, **streams):
            command = [sys.executable, *words]
            process = subprocess.Popen(command, cwd=folder, env=environment(), **streams)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        servers = [start(host, "-c", SERVER, stdout=subprocess.DEVNULL) for host in hosts]
        words = [
            "-m",
            "pytest",
            "--dist=load",
            "--fuzz-shards=3",
            "--fuzz-seed=0",
            "--fuzz-json=r.json",
        ]
        for host in hosts:
            wait_for(host / "port")
            port = (host / "port").read_text()
            words.append(f"--tx=socket=127.0.0.1:{port}//chdir={host}")
        run = start(home, *words, "--fuzz-device=cpu", stdout=subprocess.PIPE, text=True)
        wait_for(hosts[0] / "midway")
        servers[0].kill()
        out = run.communicate(timeout=300)[0]

    assert run.returncode == 1, out
    assert "worker gw0 was lost" in out
    runs = read_json(home / "r.json")["runs"]
    assert sorted(run["shard"] for run in runs) == ["1/3", "2/3", "3/3"]
    inputs = [result["input"] for run in runs for result in run["results"].values()]
    assert len(set(inputs)) == len(inputs) == 48
    assert "gw1" in {run["worker"] for run in runs if run["findings"]}
    assert not list(tmp_path.glob("[ot]*/corpora"))
    for host in hosts:
        shutil.rmtree(host)
    findings = read_json(home / "r.json")["findings"]
    assert findings
    for finding in findings:  # wide enough for a safetensors file, which has to come too
        assert load_case(home / finding["case"])[1].args["logits"].shape[1] >= 3000
        assert finding["replay"] in out


def test_workers_take_the_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)

    def device(number, asked):
        config = SimpleNamespace(
            option=SimpleNamespace(fuzz_device=asked, fuzz_alpha=1e-6),
            stash={SETTINGS: {"corpus": "corpora"}},
            workerinput={"workerid": f"gw{number}"},
        )
        return _fixtures.Session(SimpleNamespace(config=config, items=[None])).device

    assert [device(n, None) for n in range(4)] == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert [device(1, name) for name in ("cuda", "cuda:2", "cpu")] == ["cuda:1", "cuda:2", "cpu"]


def test_an_amd_card_is_described_without_nvidias_tools(monkeypatch):
    card = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI300X")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    about = devices.environment("cuda:0") | devices.driver.__wrapped__("cuda:0")
    assert (about["architecture"], about["rocm"], "cuda" in about) == ("gfx942", "7.0", False)
    assert about["driver"] != "unknown"


def test_a_checksum_sees_one_bit_a_swap_and_a_shape():
    values = torch.arange(6.0)
    variants = [values, values.view(2, 3), values[[0, 1, 2, 3, 5, 4]], values.view(torch.int32)]
    variants += [torch.cat([-values[:1], values[1:]]), values * torch.tensor([1, -1, -1, 1, 1, 1])]
    assert len(set(map(checksum, variants))) == len(variants)
    assert checksum(values.repeat_interleave(2)[::2]) == checksum(values)


def test_compare_tells_identical_from_right_from_wrong(cli):
    def run(name, function, *words):
        target = f"{MASKS}:{function}"
        words = ["--cases", 30, "--seed", 0, "--corpus", name, "--json", f"{name}.json", *words]
        cli("run", "top_k_top_p", "--target", target, *words)

    for name, function in zip("abc", ("reference", "reference", "thresholds"), strict=True):
        run(name, function)
    same, right = (cli("compare", "a.json", other) for other in ("b.json", "c.json"))
    assert (same.exit_code, same.stdout.splitlines()[-1]) == (0, "30 bit-identical")
    assert (right.exit_code, "different but right: the tie rule" in right.stdout) == (0, True)

    run("d", "drops_ties", "-x")
    wrong = cli("compare", "a.json", "b.json", "d.json", "--html", "r.html")
    assert (wrong.exit_code, "wrong only on d.json" in wrong.stdout) == (1, True)
    assert "wrong only on d.json" in Path("r.html").read_text()

    key, result = next(iter(read_json("b.json")["results"].items()))
    Path("b.json").write_text(Path("b.json").read_text().replace(result["input"], "0"))
    other = cli("compare", "a.json", "b.json")
    assert (other.exit_code, key.partition("/")[2] in other.stdout) == (2, True)

    for name, shard in (("e", "1/2"), ("f", "2/2")):
        run(name, "reference", "--shard", shard, "--cases", 4)
    apart = cli("compare", "e.json", "f.json")
    assert (apart.exit_code, "no case in common" in apart.stderr) == (2, True)


def test_compare_lines_up_replays_of_one_corpus(cli):
    case = write_case(Path("case.json"), logits=[[1, 1]], k=[1])
    for name in ("reference", "drops_ties"):
        cli("replay", case, "--target", f"{MASKS}:{name}", "--json", f"{name}.json")
    result = cli("compare", "reference.json", "drops_ties.json")
    assert (result.exit_code, "wrong only on drops_ties.json" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "not JSON"),
        ('{"op": "sample"}', "not a report"),
        ('{"format": 2, "cases": 1}', "upgrade"),
        ('{"format": 1, "cases": "many", "op": null, "target": "", "device": ""}', "whole number"),
        ((ROOT / "tests/data/first_release_report.json").read_text(), "records no case"),
    ],
    ids=range(5),
)
def test_compare_names_what_is_wrong_with_a_report(cli, content, complaint):
    Path("a.json").write_text(content)
    result = cli("compare", "a.json", "b.json")
    assert (result.exit_code, complaint in result.stderr) == (2, True)
