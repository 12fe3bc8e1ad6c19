"""The search that reads its target: thresholds, long axes, and what was not reached."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

from kernelfuzz._core.legality import check
from kernelfuzz._engine.execute.trace.launches import read_launch
from kernelfuzz._engine.search import stream
from kernelfuzz._engine.search.budget import WHOLE, Budget, Shard
from kernelfuzz._engine.search.campaign import fuzz
from kernelfuzz._engine.search.forcing import long_groups
from kernelfuzz._engine.search.limits import Limits
from kernelfuzz._engine.search.plan import Plan
from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._ops.define import describe
from kernelfuzz._report.text import summary

from helpers import CPU, campaign, python, with_usual_sizes, worker
from targets import cliffs


def outcomes(running, count, seed=0, **options):
    plan = Plan([running], seed, **options)
    specs = (spec for group in plan.groups() for spec in plan.taken(group))
    for spec in itertools.islice(specs, count):
        outcome = running.run(spec, effort=0, extras=["trace", "checksums"])
        plan.note(spec, [outcome])
        yield spec, outcome


def limits_of(op):
    return Limits(op, with_usual_sizes(op, op.contract()))


@pytest.mark.slow
@pytest.mark.parametrize("entry", cliffs.CLIFFS, ids=lambda entry: entry.name)
def test_a_fault_behind_a_threshold_is_found_at_a_size_that_was_aimed(entry):
    with worker(entry.op, entry.name) as running:
        spec, outcome = next(pair for pair in outcomes(running, 300) if pair[1].fault)
    assert outcome.fault.kind == "wrong"
    assert spec.forced


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_its_own_cases_depend_on_no_target():
    def inputs(target, **options):
        with worker("rms_norm", target) as running:
            return {s.key: o.result.input for s, o in outcomes(running, 30, **options)}

    steered = "cliffs:fails_with_whole_tiles_of_352"
    guided = inputs(steered)
    assert list(guided.items()) == list(inputs(steered).items())
    own = {key: checksum for key, checksum in guided.items() if "guided" not in key}
    assert 0 < len(own) < len(guided)
    blind = inputs("cliffs:fails_in_a_band_of_elements", guided=False)
    assert not any("guided" in key for key in blind)
    shared = own.keys() & blind.keys()
    assert shared
    assert all(own[key] == blind[key] for key in shared)
    first, second = (inputs(steered, shard=Shard(number, 2)) for number in (1, 2))
    assert not first.keys() & second.keys()


@pytest.mark.parametrize("name", [name for name in NAMES if find_operation(name).rows])
def test_long_axes_give_legal_cases(name):
    op = find_operation(name)
    groups = long_groups(limits_of(op), 0, lambda: stream.INTERPRETER, WHOLE)
    for spec, *_ in filter(None, itertools.islice(groups, 3)):
        check(op, spec.expand(CPU))
        assert spec.forced.items() <= spec.shape.items()


def test_no_axis_is_made_smaller_than_it_is_ever_drawn():
    groups = long_groups(limits_of(find_operation("causal_conv")), 0, lambda: stream.GPU, WHOLE)
    assert min(group[0].shape["W"] for group in itertools.islice(groups, 20) if group) == 2


def test_every_axis_of_a_gemm_crosses_16_bits_off_the_tile_and_stays_cheap():
    groups = long_groups(limits_of(find_operation("gemm")), 0, lambda: stream.CPU, WHOLE)
    specs = [group[0] for group in itertools.islice(groups, 9)]
    sizes = [(axis, size) for spec in specs for axis, size in spec.forced.items()]
    crossed = {(axis, size.bit_length() - 1) for axis, size in sizes if size % 2}
    assert crossed == set(itertools.product("MNK", (15, 16)))
    assert max(spec.size for spec in specs) < 2**21


def test_a_short_axis_is_not_stretched():
    limits = limits_of(find_operation("moe_gate"))
    assert limits.fitted("E", 385, upwards=True) == 385
    assert limits.fitted("E", 2**16, upwards=True) is None


def scores(x):
    return (x @ x.T).softmax(1) @ x


def fused_scores(x):
    return torch.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])[0]


def row_by_row(x):
    return torch.stack([row * 2 for row in x])


@pytest.mark.parametrize(
    ("reference", "affordable"),
    [(torch.tanh, True), (scores, False), (fused_scores, False), (row_by_row, False)],
)
def test_an_axis_is_stretched_only_as_far_as_the_reference_can_follow(reference, affordable):
    op = describe("stretched", reference=lambda x: reference(x), like=(torch.randn(4, 16),))
    assert (limits_of(op).fitted("M", 2**16 + 1, upwards=True) is not None) == affordable


@pytest.mark.slow
def test_a_stated_limit_beyond_the_usual_sizes_is_no_finding(tmp_path):
    report = campaign("gemm", "cliffs:states_its_largest_depth", tmp_path, cases=150)
    assert not report.findings
    assert any(reason.startswith("the target refuses a long K") for reason in report.skipped)


@pytest.mark.slow
def test_a_run_names_the_lines_that_no_case_reached(tmp_path):
    report = campaign("rms_norm", "cliffs:has_lines_that_nothing_reaches", tmp_path, cases=12)
    source = Path(cliffs.__file__).read_text().splitlines()
    dead = [str(number) for number, line in enumerate(source, 1) if line.endswith("# never runs")]
    assert len(dead) == 3
    assert [entry.rpartition("cliffs.py:")[2] for entry in report.unreached] == [", ".join(dead)]
    assert f"not reached: {report.unreached[0]}" in summary(report)


def test_on_a_gpu_a_branch_counts_as_reached_unless_the_launch_rules_it_out():
    def left_out(*args, **kwargs):
        trace = read_launch(cliffs.scaled.fn, args, kwargs)
        return len(trace.statements - trace.reached)

    x = torch.zeros(1)
    assert left_out(x, 5, NEGATE=False, BLOCK=8) == 1
    assert left_out(x, 5, NEGATE=True, BLOCK=8) == 0
    assert left_out() == 0


def activation(doubles):
    if doubles:

        @triton.jit
        def apply(x):
            return x * 200
    else:

        @triton.jit
        def apply(x):
            return x + 300

    return apply


DOUBLES, SHIFTS = activation(True), activation(False)


@triton.jit
def through(x, FUNCTION):
    return FUNCTION(x)


@triton.jit
def through_both(x):
    return through(x, DOUBLES) + through(x, SHIFTS)


def test_helpers_of_one_name_are_each_read():
    assert {200, 300} <= read_launch(through_both.fn, (torch.zeros(1),), {}).constants


_COMPILED = """
import torch
from triton.runtime.jit import JITFunction
from kernelfuzz._core.trace import Trace
from kernelfuzz._engine.execute.trace.tracer import Tracer
from targets import cliffs

JITFunction.run = lambda kernel, *args, **kwargs: None  # there is no GPU to launch on
tracer = Tracer()
tracer.trace = trace = Trace()
tracer.traced(cliffs.fails_in_a_branch_of_its_kernel)(torch.ones(1, 7), None, 1.0)
assert (7, 3 * 2048 + 500) in trace.comparisons.values() and 2048 in trace.constants
print(*(line for path, line in trace.statements - trace.reached))
"""


@pytest.mark.slow
def test_the_launch_of_a_compiled_kernel_gives_its_thresholds_and_its_dead_lines():
    done = python("-c", _COMPILED, TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
    source = Path(cliffs.__file__).read_text().splitlines()
    assert [source[int(line) - 1].strip() for line in done.stdout.split()] == ["end = width - 1"]


_BOTH_WAYS = """
from kernelfuzz._engine.execute.interpreter import install
from kernelfuzz._engine.execute.interpreter_syntax import REACHED
from kernelfuzz._engine.execute.trace.launches import read_launch
from kernelfuzz._core.operation import as_call
from kernelfuzz._ops.adapter import adapters
from kernelfuzz._ops.catalogue import find_operation
from kernelfuzz.kernels._interpreter_hooks import around
from triton.runtime.interpreter import InterpretedFunction
from helpers import CPU, small_specs, with_usual_sizes

def launch(original, kernel, /, *args, **kwargs):
    read = read_launch(kernel.fn, args, kwargs)
    REACHED.clear()
    original(kernel, *args, **kwargs)
    print(len(REACHED & read.statements - read.reached), len(read.statements - read.reached))

install()
around(InterpretedFunction, "run", launch)
for name in NAMES:
    op, bundled = find_operation(name), adapters(name)["bundled"]
    for spec in small_specs(name, with_usual_sizes(op, bundled.contract), 2, 2**12):
        positional, keywords = as_call(op.arguments, spec.expand(CPU))
        bundled.function(*positional, **keywords)
"""


@pytest.mark.slow
def test_no_line_runs_that_the_reading_of_its_launch_rules_out():
    """That reading is all there is on a GPU, and the interpreter can check it."""
    names = "NAMES = ['top_k_top_p', 'paged_attention', 'quantize']"
    done = python("-c", names + _BOTH_WAYS, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
    counts = [map(int, line.split()) for line in done.stdout.splitlines()]
    ran_anyway, ruled_out = zip(*counts, strict=True)
    assert sum(ran_anyway) == 0 < sum(ruled_out)


@pytest.mark.slow
def test_tracing_leaves_a_compiled_target_and_a_long_loop_alone(tmp_path):
    for name in ("is_compiled", "loops_over_its_elements"):
        with worker("rms_norm", f"cliffs:{name}") as running:
            running.contract = replace(running.contract, sizes={"T": [3], "D": [30_000]})
            report = fuzz(running, 0, Budget(cases=2), tmp_path)
        assert (report.cases, report.findings, report.errors, report.unreached) == (2, [], [], [])
