"""Importing dumps, capturing calls, and mutating what was saved."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import kernelfuzz
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.legality import is_legal
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import WHOLE
from kernelfuzz._engine.search.mutate import corpus_mutants
from kernelfuzz._engine.search.shrink import as_case
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._tools.real.strides import layout_of

from helpers import MASKS, mask_args, read_json, write_case
from targets.masks import thresholds

LOGITS = torch.randn(3, 900, generator=torch.Generator().manual_seed(0)).round()
HEADS = LOGITS.view(3, 9, 100)
K = torch.tensor([50, 50, 50], dtype=torch.int32)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def imports(cli, *words, function="reference"):
    return cli("import", "top_k_top_p", *words, "--target", f"{MASKS}:{function}")


def saved(folder="corpora"):
    return [load_case(path)[1] for path in Path(folder).rglob("*.json")]


@pytest.mark.slow
def test_every_format_gives_the_same_case(cli):
    safetensors.torch.save_file({"logits": LOGITS, "k": K}, "a.safetensors")
    torch.save({"logits": LOGITS, "k": 50, "p": None}, "b.pt")
    torch.save((LOGITS, K), "c.pt")
    np.savez("d.npz", logits=LOGITS.numpy().astype(">f4"), k=50)
    np.save("e.npy", LOGITS)
    np.savez("f.npz", scores=LOGITS.double(), k=K.long(), hidden=[1])
    for words in (
        "a.safetensors b.pt c.pt d.npz",
        "e.npy --set k=50",
        "f.npz --set logits=scores --ignore hidden --cast",
    ):
        assert imports(cli, *words.split()).exit_code == 0
    (case,) = saved()
    assert torch.equal(case.args["logits"], LOGITS)
    assert torch.equal(case.args["k"], K)


@pytest.mark.slow
def test_nested_dumps_and_batch_axes_give_the_same_case(cli):
    logits = torch.arange(24.0).view(6, 4)
    k = torch.tensor([1, 1, 1, 2, 2, 2], dtype=torch.int32)
    dumps = [
        {"args": (logits,), "kwargs": {"k": k, "p": None}},
        {"args": [logits, k, None], "kwargs": {}, "name": "sampler"},
        ((logits,), {"k": k}),
        [logits, k.tolist()],
        {"step": {"logits": logits, "sampling": {"k": k}}, "out": {"logits": -logits, "n": 1}},
        {"logits": logits.view(2, 3, 4), "k": k.view(2, 3)},
        {"logits": logits.view(2, 3, 4), "k": k[::3].clone()},
        {"logits": logits.view(2, 3, 4), "k": [1, 2]},
        {"logits": logits.view(1, 6, 1, 4), "k": k},
        {"logits": logits, "k": k[:, None]},
    ]
    for number, dump in enumerate(dumps):
        torch.save(dump, f"{number}.pt")
    np.savez("a.npz", logits=logits, k=k, p=None, model="gpt2", prompts=["a", "b"], bias=None)
    np.savez_compressed("b.npz", logits, kwargs={"k": k.tolist(), "p": None}, out=RunsCode())
    result = imports(cli, *Path().glob("*.*"), "--ignore", "out")
    assert (result.exit_code, result.stdout.count(" passes")) == (0, 12), result.output
    assert "model is no argument of top_k_top_p, so it is ignored" in result.stdout
    (case,) = saved()
    assert torch.equal(case.args["logits"], logits)
    assert torch.equal(case.args["k"], k)
    assert not Path("ran").exists()


def test_a_pickled_object_in_an_npz_is_never_loaded(cli):
    np.savez("a.npz", logits=LOGITS, k=RunsCode())
    result = imports(cli, "a.npz")
    assert "mkdir, which is never loaded" in result.stderr
    assert (result.exit_code, Path("ran").exists()) == (2, False)


@pytest.mark.slow
def test_cast_converts_bfloat16_for_a_target_that_takes_only_float32(cli):
    torch.save({"logits": LOGITS.bfloat16(), "k": K}, "a.pt")
    result = imports(cli, "a.pt", function="drops_ties")
    assert (result.exit_code, "--cast would convert it" in result.stdout) == (2, True)
    assert imports(cli, "a.pt", "--cast", function="drops_ties").exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize(("spoilt", "named"), [([1], "row 1 is"), ([0, 1], "rows 0, 1 are")])
def test_nan_rows_are_left_out_and_the_others_keep_their_numbers(cli, spoilt, named):
    logits = torch.tensor([[3.0, 2, 1], [3, 2, 1], [2, 1, 1], [3, 2, 1]])
    logits[spoilt, 1] = torch.nan
    torch.save({"logits": logits.view(2, 2, 3), "k": 2}, "a.pt")
    result = imports(cli, "a.pt", function="drops_ties")
    assert result.exit_code == 1
    assert f"a.pt: {named} left out, because " in result.stdout
    assert "a.pt, row 2 (index [1, 0]) fails: keeps too few" in result.stdout
    assert imports(cli, "a.pt").exit_code == 0


@pytest.mark.slow
def test_a_fault_in_the_copy_that_replaces_a_row_is_told_of_the_original(cli):
    torch.save({"logits": torch.tensor([[torch.nan, 0, 0], [2, 1, 1]]), "k": 2}, "a.pt")
    result = imports(cli, "a.pt", "--json", "r.json", function="drops_ties")
    assert "a.pt, row 1 fails" in result.stdout
    (finding,) = read_json("r.json")["findings"]
    assert "a.pt, row 1" in finding["source"]
    assert "row 1" in finding["original"]["message"]


def test_a_dump_of_nothing_but_nan_does_not_pass(cli):
    torch.save(LOGITS * torch.nan, "a.pt")
    assert imports(cli, "a.pt").exit_code == 2


@pytest.mark.slow
def test_a_dump_that_fails_is_shrunk(cli):
    torch.save({"logits": LOGITS, "k": K}, "a.pt")
    assert imports(cli, "a.pt", function="drops_ties").exit_code == 1
    (case,) = saved()
    assert case.args["logits"].numel() <= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ({"logits": LOGITS[0]}, "logits has shape [900], but should have [B, V]"),
        ({"logits": LOGITS, "k": K[:2]}, "k has shape [2], but should have [B=3]"),
        ({"logits": LOGITS.double()}, "logits is float64, but should be float32 or"),
        ({"logits": LOGITS, "top_k": K}, "holds 'top_k', but top_k_top_p takes logits, k, p"),
        ({"logits": LOGITS.view(3, 2, 450), "k": K[:2]}, "k has shape [2], but should have [B=6]"),
        ({"logits": LOGITS.view(3, 2, 450), "k": K.repeat(2, 1)}, "k has shape [2, 3], but"),
        ({"a": {"logits": LOGITS}, "b": {"logits": LOGITS}}, "could be 'a.logits' or 'b.logits'"),
        ({"args": (LOGITS, K, None, 1)}, "holds 'args.3', but top_k_top_p takes logits, k, p"),
        ({"k": K}, "logits is missing"),
        ({"logits": LOGITS, "k": 0}, "should be from 1 to V=900"),
        ({"logits": "text"}, "should be a dense tensor"),
        ({"logits": torch.zeros(1, 1).expand(2**20, 2**20)}, "the limit is 4 GiB"),
        ({"logits": RunsCode()}, "does not load as weights only"),
    ],
)
def test_a_bad_dump_says_what_was_expected(cli, content, complaint):
    torch.save(content, "a.pt")
    result = imports(cli, "a.pt")
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, complaint in line) == (2, True)
    assert not Path("ran").exists()


def test_files_that_do_not_open_leave_the_others_alone(cli):
    np.save("pickled.npy", np.array([RunsCode()]))
    np.save("good.npy", LOGITS)
    bad = ["a.npy", "a.npz", "a.pt", "a.safetensors", "a.csv"]
    for name in bad:
        Path(name).write_text("1, 2")
    result = imports(cli, *bad, "pickled.npy", "missing.pt", "good.npy")
    assert (result.exit_code, len(result.stderr.splitlines()), len(saved())) == (2, 7, 1)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "view",
    [
        *(LOGITS, LOGITS[:, 3:-1], LOGITS[:, ::2], LOGITS.T, HEADS[:, -1], K[::2]),
        *(HEADS[..., :64], HEADS[:, :5, 4:68], HEADS.transpose(0, 1), HEADS.permute(2, 0, 1)),
        *(HEADS[..., :64].transpose(0, 1), HEADS.view(3, 3, 3, 100)[:, :, :2, :99:2]),
    ],
)
def test_a_layout_has_the_views_strides(view):
    layout = layout_of(view)
    assert layout.strides(view.shape, view.itemsize) == view.stride()
    assert layout.offset == view.storage_offset() % 64


@pytest.mark.slow
def test_a_captured_call_keeps_its_strides_and_shows_a_fault_that_needs_them(cli):
    live = kernelfuzz.capture("top_k_top_p", limit=2, every=2)(thresholds)
    for number in range(6):
        logits = (LOGITS + number)[:, :40]
        assert live(logits, p=None, k=K // 10) is logits
    assert sorted(
        float(case.args["logits"][0, 0] - LOGITS[0, 0]) for case in saved("captured")
    ) == [0, 2]
    assert all(case.args["logits"].isfinite().all() for case in saved("captured"))
    assert imports(cli, "captured", function="ignores_the_row_stride").exit_code == 1
    assert saved()[0].layouts["logits"].padding


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["inner_padded", "permuted"])
def test_a_dump_keeps_the_strides_of_its_heads_and_shows_a_fault_that_needs_them(cli, kind):
    values = torch.arange(8 * 8 * 48).view(8, 8, 48) % 11
    q = values.to(torch.float8_e4m3fn)[..., :32]
    q = q if kind == "inner_padded" else q.contiguous().transpose(0, 1)
    rest = {"kv": q[0].contiguous(), "kv_scale": 1.0, "weights": 1.0, "ks": 0, "ke": 8}
    torch.save({"q": q, **rest}, "a.pt")
    words = ["import", "mqa_logits", "a.pt", "--target"]
    assert cli(*words, "targets.logits:reference").exit_code == 0
    (case,) = saved()
    assert case.layouts["q"].kinds() == {kind}
    assert case.layouts["q"].strides(q.shape, q.itemsize) == q.stride()
    assert cli(*words, "targets.logits:assumes_packed_heads").exit_code == 1


@pytest.mark.slow
def test_the_original_of_a_finding_can_be_imported(cli):
    torch.save({"logits": LOGITS, "k": K}, "a.pt")
    imports(cli, "a.pt", "--json", "r.json", function="drops_ties")
    original = read_json("r.json")["findings"][0]["original"]["case"]
    assert original.endswith(".case")
    assert imports(cli, original, "--corpus", "kept").exit_code == 0
    (case,) = saved("kept")
    assert torch.equal(case.args["logits"], LOGITS)


def test_a_call_that_cannot_be_captured_goes_ahead(cli):
    live = kernelfuzz.capture("top_k_top_p")(thresholds)
    with pytest.warns(UserWarning, match="not captured: k is int64, but should be int32"):
        assert live(**mask_args([[1, 0]]) | {"k": torch.tensor([1])}).isneginf().any()


@pytest.mark.parametrize("name", [name for name in NAMES if find_operation(name).rows])
def test_mutants_are_legal_new_and_repeatable(name):
    op, contract = find_operation(name), adapters(name)["bundled"].contract
    paths = kernelfuzz.saved_cases(name)

    def hashes():
        groups = corpus_mutants(paths, op, contract, 0, lambda: stream.CPU, WHOLE)
        cases = [as_case(spec) for group in itertools.islice(groups, 16) for spec in group]
        assert all(is_legal(op, contract, case) for case in cases)
        return [content_hash(op, case) for case in cases]

    first = hashes()
    assert first == hashes()
    assert set(first) - {path.stem for path in paths}


@pytest.mark.slow
def test_mutating_a_passing_case_finds_a_fault_beside_it(cli, monkeypatch):
    Path("kernel.py").write_text(
        "from targets.masks import reference\n"
        "def mask(logits, k, p):\n"
        "    assert len(logits) < 2 or not (logits == 12.345).any()\n"
        "    return reference(logits, k, p)\n"
    )
    case = write_case(Path("case.json"), logits=[[12.345, 0, 1]])
    monkeypatch.setattr("kernelfuzz._engine.corpus.folders.saved_cases", lambda op, corpus: [case])
    words = ["--target", "kernel.py:mask", "--seed", 0, "--cases", 60, "-x", "--json", "r.json"]
    assert cli("run", "top_k_top_p", *words).exit_code == 1
    assert "mutated corpus case" in read_json("r.json")["coverage"]
