"""The operation: each mistake is caught and named, and a finding replays and reproduces."""

import copy
import itertools
import os
import sys

import pytest
import torch

from kernelfuzz._core.errors import SetupError
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.tuned._rows import named_table, question_of
from kernelfuzz._report.script import script
from kernelfuzz.kernels.tuned_lookup import read_tables
from kernelfuzz.oracles.tuned_lookup import right_rows

from helpers import CPU, campaign, first_fault, specs, worker, write_case
from targets import lookups

OP = find_operation("tuned_lookup")


@pytest.mark.slow
@pytest.mark.parametrize("name", lookups.FAULTY)
def test_a_mistake_is_caught_and_named(name):
    fault = first_fault(OP.name, f"lookups:{name}", cases=600)
    assert fault.kind == lookups.FAULTY[name]
    assert fault.cause == lookups.CAUSES.get(name, fault.cause)


@pytest.mark.parametrize("name", lookups.CORRECT)
def test_a_correct_lookup_is_not_accused(name):
    assert first_fault(OP.name, f"lookups:{name}", cases=400) is None


@pytest.mark.parametrize("folder", [lookups.CSV, lookups.JSON], ids=["csv", "json"])
def test_the_lookup_and_the_oracle_agree_on_every_row(folder):
    contract, tables, reached = OP.contract(tables=folder), read_tables(folder), set()
    for spec in itertools.islice(specs(OP.name, contract), 400):
        asked = question_of(spec.expand(CPU), contract)
        *key, k = asked._asdict().items()
        entry = tables.find(**dict(key), k_elements=k[1])
        places = [row.place for row in right_rows(named_table(contract), asked)]
        assert places == ([entry.place.removeprefix(f"{folder}/")] if entry else [])
        reached.update(places)
    assert len(reached) == len(tables.entries)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["takes_bytes_for_elements", "copies_only_the_top"])
def test_a_finding_reproduces_until_the_target_is_fixed(tmp_path, monkeypatch, name):
    (finding,) = campaign(OP.name, f"lookups:{name}", tmp_path, cases=20).findings
    _, case, _ = load_case(path := next(tmp_path.rglob("*.json")))
    fixed = "list_in_bytes" if finding.kind == "wrong" else "copied_pair"
    with worker(OP.name, f"lookups:{fixed}") as running:
        outcome = running.run(case)
        assert not outcome.fault
        assert not outcome.skipped
    # The first script is written without the target's contract, the second with it.
    failing = script(OP, case, path, f"targets.lookups:{name}", OP.contract())
    passing = script(OP, case, path, f"targets.lookups:{fixed}", running.contract)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(lookups, "FILES", copy.deepcopy(lookups.FILES))
    exec(passing, {})
    with pytest.raises(AssertionError, match=r"tuned is|changed the cached entry"):
        exec(failing, {})


QUESTION = {
    "arch": "gfx950",
    "cu_num": 256,
    "dtype": "float4_e2m1fn_x2",
    "m": 1,
    "n": 4096,
    "k": 512,
}


def test_a_typed_case_is_judged_by_the_targets_tables(tmp_path):
    def outcome(**changes):
        return running.run(
            load_case(write_case(tmp_path / "c.json", OP.name, **QUESTION | changes))[1]
        )

    with worker(OP.name, "lookups:doubles_elements") as running:
        assert "a4w4_blockscale_tuned_gemm.csv:2 tunes it" in outcome().fault.message
        assert outcome(n=4097).fault is None
        assert "not for int8" in outcome(dtype="int8").skipped
        assert "whole number" in outcome(k=513).skipped
        for changes in ({"m": 0}, {"arch": "GFX950"}, {"table": "M,N\n"}, {"table": " " * 2**17}):
            with pytest.raises(SetupError):
                outcome(**changes)


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"dtypes": [torch.int8]}, "the term weights"),
        ({"weights": [torch.uint8]}, "should be among"),
        ({"suspects": [(1,)]}, "suspects should hold"),
        ({"tables": "gone.csv"}, "No such file"),
        ({"tables": lookups.CSV.parent}, "give the contract a family"),
    ],
)
def test_a_contract_that_cannot_work_says_why(terms, words):
    with pytest.raises(SetupError, match=words):
        next(specs(OP.name, OP.contract.declare(terms))).expand(CPU)


def test_k_in_bytes_needs_the_width_of_the_weights(tmp_path):
    (tmp_path / "mine.csv").write_text("M,N,K,kernelId\n1,64,512,0\n")
    terms = {"tables": tmp_path, "k_unit": "bytes"}
    with pytest.raises(SetupError, match="give the contract weights"):
        next(specs(OP.name, OP.contract.declare(terms))).expand(CPU)
    contract = OP.contract.declare({**terms, "weights": [torch.float4_e2m1fn_x2]})
    assert 256 in {spec.expand(CPU)["k"] for spec in itertools.islice(specs(OP.name, contract), 20)}
