"""What the engine relies on in an operation, checked for each bundled one."""

import copy
import functools
import itertools

import pytest
import torch

from kernelfuzz._core import judging, slicing
from kernelfuzz._core.case import Case, bits, tensors
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.layout import ALL_LAYOUTS
from kernelfuzz._core.legality import check, check_layouts, is_legal, outside
from kernelfuzz._core.operation import as_call, sizes
from kernelfuzz._core.outputs import declared, named
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._engine.execute.checksums import checksum
from kernelfuzz._engine.search.reductions import REDUCTIONS
from kernelfuzz._engine.search.shrink import Shrinker, Thrift, Witness, as_case
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._ops.declare import contract_of

from helpers import InProcess, reproduce, small_specs, with_usual_sizes
from second_device import CPU, SECOND, SecondDevice
from targets import convolutions, mixtures
from targets.catalogue import correct_targets

# For each operation: a faulty target, and words of its picture's caption.
FAULTS = {
    "top_k_top_p": ("masks:drops_ties", "sorted"),
    "sample": ("samplers:never_draws_the_boundary", "observed count"),
    "speculative_sample": ("chains:accepts_too_readily", "observed count"),
    "window_top_k": ("selections:repeats_an_index", "sorted"),
    "mqa_logits": ("logits:weighs_before_the_relu", "error map"),
    "paged_mqa_logits": ("pages:takes_one_token_per_page", "error map"),
    "indexer": ("indexers:whole_row_without_cleaning", "sorted"),
    "moe_gate": ("routers:pads_the_experts_with_zero", "error map"),
    "grouped_moe_gate": ("grouped_routers:ranks_groups_by_their_best", "best groups"),
    "moe_align": ("alignments:scatters_only_the_first_position", "error map"),
    "moe_experts": ("mixtures:swaps_gate_and_up", "error map"),
    "gemm": ("products:rounds_through_the_operands_dtype", "error map"),
    "block_gemm": ("block_products:keeps_only_exponents", "error map"),
    "w8a8_gemm": ("w8a8:flushes_subnormals", "error map"),
    "mxfp4_gemm": ("mxfp4:swaps_the_weights_nibbles", "error map"),
    "paged_attention": ("attention:rounds_the_ratio_of_heads_up", "error map"),
    "mla_decode": ("latents:takes_the_last_512_for_values", "error map"),
    "sparse_mla": ("sparse_latents:stops_at_the_first_skipped_id", "error map"),
    "quantize": ("quantisers:truncates", "error map"),
    "rms_norm": ("norms:ignores_the_offset", "error map"),
    "act_and_mul": ("activations:swaps_gate_and_up", "error map"),
    "rope": ("rotations:always_pairs_halves", "error map"),
    "causal_conv": ("convolutions:reverses_its_taps", "error map"),
    "gated_delta": ("delta_rules:takes_g_for_base_2", "error map"),
    "merge_states": ("merges:gives_base_2_to_a_natural_merge", "error map"),
    "cache_write": ("writes:writes_padding_to_the_last_slot", "The slots of"),
    "tuned_lookup": ("lookups:assumes_80_units", None),  # it has no tensors to draw
}
OTHER_PICTURES = [
    ("top_k_top_p", "masks:loses_the_sign_of_zero", "error map"),
    ("sample", "samplers:one_token_too_many", "sorted"),
    ("sample", "samplers:rows_share_noise", "successive seeds"),
    ("window_top_k", "selections:stops_its_search_unconverged", "sorted"),
    ("mqa_logits", "logits:skips_an_unaligned_first_key", "error map"),
    ("indexer", "indexers:selects_on_bfloat16_logits", "sorted"),
]
# The most that those faults need. engine/test_findings.py shrinks the samplers' faults.
SHRUNK = {
    "top_k_top_p": {"B": 1, "V": 3},
    "window_top_k": {"R": 1, "L": 3},
    "mqa_logits": {"M": 1, "N": 1},
    "paged_mqa_logits": {"B": 1, "W": 1},
    "indexer": {"M": 1, "N": 2},
    "moe_gate": {"T": 1, "E": 3},
    "grouped_moe_gate": {"T": 1, "E": 6},
    "moe_align": {"T": 2, "k": 2},
    "moe_experts": {"T": 1, "E": 1, "k": 1, "I": 1},
    "gemm": {"M": 1, "N": 1, "K": 2},
    "block_gemm": {"M": 1, "N": 1, "K": 1},
    "w8a8_gemm": {"M": 1, "N": 1, "K": 1},
    "mxfp4_gemm": {"M": 1, "N": 1, "K": 32},
    "paged_attention": {"B": 1, "T": 1, "G": 2, "D": 1},
    "mla_decode": {"B": 1, "n": 1, "H": 1, "W": 1},
    "sparse_mla": {"T": 1, "H": 1, "k": 3},
    "quantize": {"T": 1, "D": 3},
    "rms_norm": {"T": 1, "D": 2},
    "act_and_mul": {"T": 1, "D": 1},
    "rope": {"T": 1, "Hq": 1, "P": 1, "D": 4},
    "causal_conv": {"B": 1, "T": 1, "C": 1},
    "gated_delta": {"B": 1, "T": 2, "Hv": 1, "V": 1},
    "merge_states": {"T": 1, "H": 1, "D": 1},
    "cache_write": {"T": 1, "blocks": 1, "P": 1, "G": 1, "D": 1},
}
WITH_A_STATE = ("causal_conv", "gated_delta")  # their reproducers spell out a whole pool
WIDENING = (
    *("empty_sequences", "channel_gates", "nan_rows", "nan_experts"),
    *("negative_ids", "negative_lengths", "wild_unused_ids"),
)
WITH_TENSORS = [name for name in NAMES if find_operation(name).tensors]

for_each = pytest.mark.parametrize("name", NAMES)


def widest(op):
    """Every option, dtype and layout, and each term that asks for more inputs."""
    terms = {term: True for term in WIDENING if hasattr(op.contract, term)}
    terms |= {"options": [a.name for a in op.arguments if a.keyword], "layouts": ALL_LAYOUTS}
    return contract_of(op, terms | ({"dtypes": op.tensors[0].types} if op.tensors else {}))


def correct(name):
    return InProcess(name, correct_targets(name)[0])


def cases(name, contract, count, **limits):
    contract = with_usual_sizes(find_operation(name), contract)
    return (as_case(spec) for spec in small_specs(name, contract, count, **limits))


@functools.cache
def failing(name, target=None):
    """A small, packed case on which the operation's faulty target fails."""
    faulty = InProcess(name, target or FAULTS[name][0])
    # A sampler's reproducer draws from thousands of copies of the case.
    largest = 2**6 if "sample" in name else 2**10 if name in WITH_A_STATE else 2**16
    for drawn in cases(name, faulty.contract, 300, largest=largest):
        case = Case(drawn.args)
        if (outcome := faulty.run(case, extras=["picture"])).fault:
            return Witness(case, outcome, ())
    pytest.fail("the faulty target passes")


def assert_passes(target, case):
    outcome = target.run(case)
    assert (outcome.fault, outcome.skipped) == (None, None)


def assert_legal(op, contract, case):
    check(op, case.args)
    check_layouts(case)
    assert outside(op, contract, case.args, case.layouts) is None


def test_each_operation_has_a_faulty_target():
    assert set(FAULTS) == set(NAMES)


@pytest.mark.slow
@for_each
@pytest.mark.parametrize("whose", ["default", "bundled"])
def test_inputs_are_legal_and_inside_the_contract(name, whose):
    op = find_operation(name)
    contract = op.contract() if whose == "default" else adapters(name)["bundled"].contract
    for case in cases(name, contract, 100, largest=2**19):
        assert_legal(op, contract, case)


@for_each
def test_inputs_with_and_without_each_option_are_legal(name):
    op = find_operation(name)
    contract, given = widest(op), []
    if name == "tuned_lookup":  # without tables of its own, each call would bring one
        contract = correct(name).contract
    for case in cases(name, contract, 60, largest=2**16):
        assert_legal(op, contract, case)
        given.append({name for name, value in case.args.items() if value is not None})
    for argument in op.arguments:
        either = argument.keyword or argument.optional
        assert {argument.name in names for names in given} == {True, not either}, argument.name


@pytest.mark.parametrize("name", WITH_TENSORS)
def test_inputs_are_inside_each_librarys_contract(name):
    op = find_operation(name)
    for adapter in adapters(name).values():
        for case in cases(name, adapter.contract, 6, largest=2**19):
            assert outside(op, adapter.contract, case.args, case.layouts) is None, adapter.name


@for_each
def test_the_reference_passes(name):
    reference = correct(name)
    for spec in small_specs(name, reference.contract, 12):
        assert_passes(reference, spec)


@pytest.mark.parametrize("name", WITH_TENSORS)
def test_inputs_do_not_follow_the_default_dtype(name):
    """A test of a kernel often sets it, in the process that makes a failed case again."""
    specs = list(small_specs(name, count=24))
    usual = [checksum(spec.expand(CPU)) for spec in specs]
    torch.set_default_dtype(torch.bfloat16)
    try:
        made = [spec.expand(CPU) for spec in specs]
    finally:
        torch.set_default_dtype(torch.float32)
    assert usual
    assert list(map(checksum, made)) == usual


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_TENSORS)
def test_inputs_are_the_same_on_another_device(name):
    for spec in small_specs(name, with_usual_sizes(op := find_operation(name), widest(op)), 60):
        with SecondDevice():
            moved = Case(spec.expand(SECOND)).expand(CPU)
        assert content_hash(op, Case(moved)) == content_hash(op, Case(spec.expand(CPU)))


@pytest.mark.slow
# These two derive their bounds in torch's dispatcher, below the level of the second device.
@pytest.mark.parametrize("name", sorted(set(WITH_TENSORS) - {"act_and_mul", "causal_conv"}))
def test_the_verdict_runs_on_another_device(name):
    reference = correct(name)
    op, contract = reference.op, reference.contract
    for case in cases(name, contract, 12):
        given = copy.deepcopy(case.args)
        positional, keywords = as_call(op.arguments, given)
        answer = named(op, case.args, reference.target.function(*positional, **keywords))
        answer |= {one.name: given[one.name] for one in op.updated if one.name in tensors(given)}
        with SecondDevice():
            args, answer = (Case(values).expand(SECOND) for values in (case.args, answer))
            passed = judging.judge(op, args, answer, contract, shared_input=case.shared)
            assert set(judging.canonical(op, args, answer, contract, passed)) == set(answer)


def test_mixing_devices_fails_on_the_second_one():
    with SecondDevice(), pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=SECOND).masked_fill(torch.ones(2) > 0, 0)


def no_right_value(tensor):
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -7)


@pytest.mark.parametrize("name", WITH_TENSORS)
@pytest.mark.parametrize(
    "spoil",
    [no_right_value, lambda tensor: tensor[:-1], torch.Tensor.double, lambda tensor: None],
    ids=["values", "shape", "dtype", "type"],
)
def test_any_spoiled_output_fails(name, spoil):
    reference, case = correct(name), failing(name).case

    def spoiled(number, *args, **options):
        out = reference.target.function(*args, **options)
        if not isinstance(out, tuple):
            return spoil(out)
        return (*out[:number], spoil(out[number]), *out[number + 1 :])

    assert_passes(reference, case)
    for number, _ in enumerate(declared(reference.op, case.args)):
        target = functools.partial(spoiled, number)
        fault = InProcess(name, target, options=reference.contract.options).run(case).fault
        assert fault.kind in ("invalid", "wrong")


@for_each
def test_a_case_survives_saving(name, tmp_path):
    op = find_operation(name)
    for case in cases(name, widest(op), 12, largest=2**16):
        path = save_case(tmp_path, op, case, {"kind": "wrong"})
        _, loaded, found = load_case(path)
        assert (content_hash(op, loaded), found) == (path.stem, {"kind": "wrong"})
        assert loaded.args.keys() == case.args.keys()
        for key, value in tensors(case.args).items():
            assert torch.equal(bits(loaded.args[key]), bits(value))


def shorter(op, contract, args, axis):
    """Without the second half of the axis, and without the first."""
    count = slicing.lengths(op, args)[axis]
    length = slicing.nearest_length(op, contract, args, axis, max(count // 2, 1))
    for index in (torch.arange(length), torch.arange(count)[-length:]) if length < count else ():
        yield from map(Case, slicing.variants(op, args, axis, index))


@pytest.mark.parametrize("name", WITH_TENSORS)
def test_every_axis_can_be_shortened_and_the_reference_still_passes(name):
    reference = correct(name)
    op, contract = reference.op, reference.contract
    left = {axis for axis in op.variables if op.shrink.get(axis, True)}
    for case in cases(name, contract, 40, largest=2**16):
        for axis in left & sizes(op, case.args).keys():  # an optional tensor has its own
            legal = [c for c in shorter(op, contract, case.args, axis) if is_legal(op, contract, c)]
            for smaller in legal:
                assert sizes(op, smaller.args)[axis] < sizes(op, case.args)[axis]
                assert_passes(reference, smaller)
                left.discard(axis)
        if not left:
            break
    assert not left


@pytest.mark.parametrize("name", WITH_TENSORS)
def test_any_choice_of_rows_is_legal_whatever_the_options(name):
    op = find_operation(name)
    contract = widest(op)
    for case in cases(name, contract, 20, largest=2**16):
        if rows := sizes(op, case.args)[op.rows]:
            # Two tokens cannot be written to one slot.
            index = sorted({rows - 1, 0}, reverse=True) if op.updated else [rows - 1, 0, 0]
            kept = slicing.keep(op, case.args, op.rows, torch.tensor(index))
            assert sizes(op, kept)[op.rows] == len(index)
            assert_legal(op, contract, Case(kept))


@for_each
def test_no_step_of_shrinking_makes_a_case_that_accuses_the_reference(name):
    reference, witness = correct(name), failing(name)
    op, contract, tried = reference.op, reference.contract, 0
    for reduction in REDUCTIONS:
        proposed = itertools.islice(reduction(op, contract, witness.case, witness.fault), 30)
        for case in itertools.islice((c for c in proposed if is_legal(op, contract, c)), 3):
            assert_passes(reference, case)
            tried += 1
    assert tried > 3


@pytest.mark.slow
@pytest.mark.parametrize("name", SHRUNK)
def test_a_failure_shrinks_to_what_it_needs(name):
    faulty, witness = InProcess(name, FAULTS[name][0]), failing(name)
    shrinker = Shrinker(faulty, witness, effort=1 / 16, thrift=Thrift(), out_of_time=lambda: False)
    shrinker.shrink()
    case, known = shrinker.best.case, sizes(faulty.op, shrinker.best.case.args)
    assert all(known[axis] <= most for axis, most in SHRUNK[name].items()), known
    assert faulty.run(case).fault.cause == witness.fault.cause
    assert_passes(correct(name), case)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("sample" in name)) for name in NAMES]
)
def test_the_reproducer_fails_only_the_faulty_target(name):
    case = failing(name).case
    reproduce(name, case, correct_targets(name)[0])
    with pytest.raises(AssertionError):
        reproduce(name, case, FAULTS[name][0])


@pytest.mark.parametrize(
    ("name", "target", "caption"),
    [*((name, None, FAULTS[name][1]) for name in WITH_TENSORS), *OTHER_PICTURES],
)
def test_the_picture_marks_what_is_wrong(name, target, caption):
    picture = (failing(name, target) if target else failing(name)).outcome.picture
    assert caption in picture.caption
    marks = [*picture.bars, *itertools.chain(*picture.cells)]
    assert {mark.state for mark in marks} & {"bad", "missing"}


@pytest.mark.parametrize(
    ("name", "kernel", "operands"),
    [
        ("causal_conv", convolutions.reference, ("x", "weight", "bias")),
        ("moe_experts", mixtures.reference, ("x", "w1", "w2")),
    ],
)
def test_a_bf16_operand_that_goes_through_fp16_is_caught(name, kernel, operands):
    for place in map(find_operation(name).positional.index, operands):

        def narrowing(*args, place=place):
            one = args[place]
            return kernel(
                *args[:place], None if one is None else one.half().to(one.dtype), *args[place + 1 :]
            )

        faulty = InProcess(name, narrowing)
        assert any(faulty.run(spec).fault for spec in small_specs(name, faulty.contract, 200))
