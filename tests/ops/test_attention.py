"""What attention's inputs cover, what its findings say, and what its corpus holds."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from attention_calls import latent, paged, sparse

import kernelfuzz
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.slicing import variants
from kernelfuzz._engine.corpus.files import load_case
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.shrink import Shrinker, Thrift, Witness
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz._ops.declare import contract_of

from helpers import CPU, InProcess, reproduce, specs
from targets import attention
from targets.catalogue import CATALOGUE, correct_targets
from targets.softmaxes import scores_of, textbook

NAMES = ("paged_attention", "mla_decode", "sparse_mla")
OP = find_operation("paged_attention")
ONE_EACH = replace(stream.CPU, cases=1)


@pytest.mark.slow
def test_a_cpu_gets_what_servers_send():
    contract = OP.contract(options=attention.OPTIONS)
    drawn = list(itertools.islice(specs(OP.name, contract, pace=ONE_EACH), 350))
    shapes = [spec.shape for spec in drawn]
    assert any({0, 1} < {*s["queries"]} and s["n"] > 8 for s in shapes)
    assert any(s["n"] > 256 for s in shapes)
    assert any(s["longest context"] > 130_000 for s in shapes)
    assert any(s["spare blocks"] == 2**16 for s in shapes)
    assert any(s["B"] > 256 for s in shapes)
    assert len({s["H"] // s["G"] for s in shapes}) > 24
    assert any(s["window"] and s["softcap"] and s["sinks"] and s["k_scale"] for s in shapes)
    caches = [spec.layouts["k_cache"].kinds() for spec in drawn if "k_cache" in spec.layouts]
    assert {"heads_first", "shared"} in caches
    assert {"huge_stride", "padded"} in caches


def test_the_sizes_of_a_contract_are_kept_to():
    allowed = {"T": range(1, 9), "H": [12], "G": [2, 3, 5], "P": [64]}
    for spec in itertools.islice(specs(OP.name, contract_of(OP, {"sizes": allowed})), 60):
        assert all(spec.shape[axis] in allowed[axis] for axis in allowed)
    with pytest.raises(SetupError, match="no H that is a multiple"):
        next(specs(OP.name, contract_of(OP, {"sizes": {"H": [4], "G": [3]}})))


@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gets_packed_caches_past_every_32_bit_offset(name):
    op, bits = find_operation(name), set()
    groups = itertools.islice(stream.specs(op, op.contract(), 0, lambda: stream.GPU), 11, 21, 3)
    for (spec,) in groups:
        args = spec.expand(CPU)
        bits.add((spec.layouts["q"].rows_before * args[op.tensors[1].name][0].numel()).bit_length())
    assert bits == {31, 32, 33}
    outcome = InProcess(name, correct_targets(name)[0]).run(
        Case(args, {"q": Layout(rows_before=9)})
    )
    assert (outcome.fault, outcome.skipped) == (None, None)


def test_a_table_follows_its_blocks_into_a_huge_cache():
    case = Case(paged([0, 0], [1, 3]), {"q": Layout(rows_before=2**17)})
    faulty = "attention:keeps_block_ids_in_16_bits"
    assert InProcess(OP.name, faulty).run(Case(case.args)).fault is None
    assert InProcess(OP.name, faulty).run(case).fault.kind == "wrong"
    reproduce(OP.name, case, "attention:reference")
    with pytest.raises(AssertionError):
        reproduce(OP.name, case, faulty)


def census(keys, queries=1, **options):
    """Each key has a channel of its own."""
    args = paged([0] * keys, [0] * keys, [0] * queries, size=keys, **options)
    return args | {"v_cache": torch.eye(keys).bfloat16().view(keys, 1, 1, keys)}


def two_of_each(args):
    """Two requests and two KV heads, each with values of its own."""
    values = torch.cat([args["v_cache"], 3 * args["v_cache"]])
    return args | {
        "q": args["q"].repeat(2, 2, 1),
        "k_cache": args["k_cache"].repeat(2, 1, 2, 1),
        "v_cache": torch.cat([values, 2 * values], 2),
        "query_starts": torch.arange(3).int(),
        "context_lens": args["context_lens"].repeat(2),
        "block_table": torch.arange(len(values)).view(2, -1).int(),
    }


def with_softmax(softmax):
    return lambda *args, **options: attention.by_request(*args, softmax=softmax, **options)


def losing(lost):
    return with_softmax(lambda r: attention.without(r, lambda key, keys: lost(key)))


def changing(number, change):
    def kernel(*args):
        return attention.by_request(*args[:number], change(args[number]), *args[number + 1 :])

    return kernel


def with_options(**changes):
    return lambda *args, **options: attention.by_request(*args, **options | changes)


def doubles_key_3(r):
    return textbook(r, scores_of(r) + math.log(2) * (torch.arange(r.k.shape[-2]) == 3))


def outcome_of(kernel, args):
    return InProcess(OP.name, kernel, options=attention.OPTIONS).run(Case(args), extras=["picture"])


SINK = torch.zeros(1)
TOLD = [
    (losing(lambda key: key == 17), census(20), "query 0 of request 0, head 0, misses key 17"),
    (losing(lambda key: key >= 16), census(20), "misses keys 16 to 19"),
    (losing(lambda key: key == 2), paged([0] * 5, [1, 0, 1, 0, 1]), "(or one of 2 like it)"),
    (with_options(window=4), census(20, window=3), "sees key 16 and should not"),
    (with_options(window=2), paged([0, 0], [-1, 1], window=1), "sees key 0 and should not"),
    (with_options(causal=False), census(20, 2), "sees key 19 and should not"),
    (with_softmax(doubles_key_3), census(20), "counts key 3 twice"),
    (with_options(softcap=None), paged([0, 4], [0, 1], softcap=1.0), "ignores softcap"),
    (with_options(sinks=SINK + math.log(2)), census(3, sinks=SINK), "counts its sink twice"),
    (with_options(v_scale=1.25), census(4), "scales its output by 1.25"),
    (with_options(v_scale=0), census(3), "writes zeros"),
    (changing(2, lambda v: v[:, :, [0, 0]]), two_of_each(census(2)), "reads KV head 0, not 1"),
    (changing(5, lambda t: t[[0, 0]]), two_of_each(census(2)), "blocks of request 0, not 1"),
]


@pytest.mark.parametrize(("kernel", "args", "words"), TOLD, ids=[words for *_, words in TOLD])
def test_a_finding_says_what_the_kernel_does(kernel, args, words):
    assert outcome_of(kernel, args).fault.detail.endswith(words)


def test_a_finding_makes_no_guess_that_does_not_fit():
    fault = outcome_of(losing(lambda key: key % 7 == 3), census(20)).fault
    assert fault.message.endswith("query 0 of request 0, head 0, has 20 keys to see")


@pytest.mark.parametrize(
    ("kernel", "ids", "words"),
    [
        ("takes_a_skipped_id_for_the_last_row", [1, -1], "takes the id -1 for key 3"),
        ("stops_at_the_first_skipped_id", [1, -1, 2], "token 0, head 0, misses key 2"),
    ],
)
def test_sparse_mla_names_keys_by_their_ids(kernel, ids, words):
    faulty = InProcess("sparse_mla", f"sparse_latents:{kernel}")
    assert faulty.run(Case(sparse([1, 2, 4, 8], ids))).fault.detail.endswith(words)


def test_mla_numbers_a_requests_queries():
    faulty = InProcess("mla_decode", "latents:lets_draft_tokens_see_each_other")
    fault = faulty.run(Case(latent([0, 0, 0], [1, 2, 9], [0, 0]))).fault
    assert fault.detail == "query 0 of request 0, head 0, sees key 2 and should not"


@pytest.mark.parametrize(("number", "state", "key"), [(0, "missing", "17"), (3, "bad", "16")])
def test_the_picture_marks_the_key_among_the_weights(number, state, key):
    bars = outcome_of(*TOLD[number][:2]).picture.bars
    assert [(b.state, b.label) for b in bars if b.state in ("bad", "missing")] == [(state, key)]


@pytest.mark.slow
def test_shrinking_tells_a_lost_key_from_those_like_it():
    faulty = InProcess(OP.name, losing(lambda key: key == 300))
    case = Case(paged([0] * 301, ([1] + [0] * 74) * 4 + [1], block=301))
    outcome = faulty.run(case)
    assert "like it" in outcome.fault.detail
    shrinker = Shrinker(faulty, Witness(case, outcome, ()), 1 / 16, Thrift(), lambda: False)
    shrinker.shrink()
    assert shrinker.best.fault.detail.endswith("misses key 300")


def test_shrinking_gives_a_short_context_no_block_twice():
    args, first = paged([0, 0], [1, 3]), torch.arange(1)
    assert not list(variants(OP, args, "blocks", first))
    assert list(variants(OP, args | {"context_lens": torch.ones(1).int()}, "blocks", first))


REPORTED = [entry for entry in CATALOGUE if entry.op in NAMES and entry.model]


@pytest.mark.parametrize("entry", REPORTED, ids=lambda entry: entry.model)
def test_each_reported_fault_has_a_case_that_fails_it_alone(entry):
    saved = map(load_case, kernelfuzz.saved_cases(entry.op))
    (case,) = (case for _, case, found in saved if found.get("source", "").endswith(entry.model))
    assert InProcess(entry.op, entry.name).run(case).fault.kind in ("wrong", "invalid")
    outcome = InProcess(entry.op, correct_targets(entry.op)[0]).run(case)
    assert (outcome.fault, outcome.skipped) == (None, None)


@pytest.mark.parametrize("scale", ["k_scale", "v_scale"])
def test_one_scale_alone_is_refused_since_it_would_get_no_fp8_cache(scale):
    with pytest.raises(SetupError, match="list both"):
        contract_of(OP, {"options": [scale]})
