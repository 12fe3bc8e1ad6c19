"""Cases are repeatable, and as varied as they claim."""

import itertools

import numpy as np
import pytest
import torch

from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.shrink import as_case
from kernelfuzz._inputs.choices import noting
from kernelfuzz._inputs.quantised import vectors
from kernelfuzz._inputs.shapes import draw_shape
from kernelfuzz._ops.catalogue import find_operation

from helpers import CPU, python, specs


def hashes(op, seed, pace=stream.CPU, count=20):
    taken = itertools.islice(specs(op, seed=seed, pace=pace), count)
    return {spec.key: content_hash(find_operation(op), as_case(spec)) for spec in taken}


@pytest.mark.slow
def test_a_seed_gives_the_same_cases_in_another_process_under_ci():
    code = "from inputs.test_generation import hashes; print(hashes('top_k_top_p', 5))"
    assert python("-c", code, CI="true").stdout.strip() == str(hashes("top_k_top_p", 5))


def test_another_seed_gives_other_cases():
    assert not set(hashes("top_k_top_p", 5).values()) & set(hashes("top_k_top_p", 6).values())


def test_a_slower_device_takes_a_subset_of_the_same_cases():
    slow, fast = hashes("sample", 5, stream.INTERPRETER, 10), hashes("sample", 5, stream.CPU, 80)
    assert slow.items() <= fast.items()


def test_masking_reaches_its_extremes():
    taken = list(itertools.islice(specs("top_k_top_p", pace=stream.GPU), 6000))
    assert {0, 1, 64, 65, 1024} <= {spec.shape["B"] for spec in taken}
    assert {1, 4097, 262144} <= {spec.shape["V"] for spec in taken}
    kinds = {kind for spec in taken for layout in spec.layouts.values() for kind in layout.kinds()}
    assert kinds == {
        "offset",
        "padded",
        "strided",
        "transposed",
        "huge_stride",
        "huge_batch",
        "fenced",
    }


def test_every_fp8_code_meets_every_byte_lane():
    keys = vectors("every code", np.random.default_rng(0), (300, 32), torch.float8_e4m3fn)
    assert all(len(lane.unique()) == 254 for lane in keys.T)
    with noting() as families:
        for spec in itertools.islice((s for s in specs("mqa_logits") if s.size < 2**12), 60):
            spec.expand(CPU)
    assert {"q × kv: one lane × every code", "q × kv: every code × one lane"} <= families


def test_vectors_are_fenced_whenever_another_tensor_is():
    fenced = [
        {name for name, layout in spec.layouts.items() if layout.fence != "none"}
        for spec in itertools.islice(specs("paged_mqa_logits"), 400)
    ]
    assert any(names - {"context_lens"} for names in fenced)
    assert not all(fenced)
    assert all("context_lens" in names for names in fenced if names)


@pytest.mark.parametrize("op", ["top_k_top_p", "sample"])
def test_a_batch_mixes_rows_with_and_without_each_filter(op):
    def mixes(args):
        on = zip(
            (args["k"] < args["logits"].shape[1]).tolist(), (args["p"] < 1).tolist(), strict=True
        )
        return min(map(list(on).count, itertools.product((False, True), repeat=2))) > 2

    tall = (s for s in specs(op, pace=stream.GPU) if s.shape["B"] > 60 and s.size < 2**16)
    both = itertools.islice((s for s in tall if s.shape["k"] and s.shape["p"]), 30)
    assert sum(mixes(spec.expand(CPU)) for spec in both) >= 8


def test_wide_rows_are_the_same_in_threads(monkeypatch):
    plain = hashes("top_k_top_p", 0)
    monkeypatch.setattr("kernelfuzz._inputs.filters._WIDE", 0)
    assert hashes("top_k_top_p", 0) == plain


def test_full_decodes_take_each_share_of_the_heads_in_turn():
    op = find_operation("mla_decode")
    shapes = (draw_shape(op, op.contract(), np.random.default_rng(0), turn) for turn in range(65))
    heads = [shape["H"] for shape in shapes if shape["B"] in (133, 160, 257) and shape["n"] == 1]
    assert {8, 16, 32, 64, 128} <= set(heads)
