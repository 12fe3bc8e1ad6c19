"""Workers on several GPUs, and on other hosts."""

import contextlib
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.execute import devices
from kernelfuzz._pytest import fixtures as _fixtures
from kernelfuzz._pytest.plugin import SETTINGS

from helpers import environment, read_json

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


@pytest.mark.slow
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
