"""What `kernelfuzz.operation` can describe, each part with a kernel that it catches."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch

from kernelfuzz import roles, scalar, tensor
from kernelfuzz._core.case import Case
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.legality import check
from kernelfuzz._core.slicing import keep, lengths
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._engine.search import stream
from kernelfuzz._ops import registry
from kernelfuzz._ops.catalogue import find_operation

from helpers import ROOT, python, read_json
from in_process import define, first_failure, outcome, small_specs

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("cli")  # which forgets the operations afterwards


def example(file, name):
    return runpy.run_path(str(ROOT / "examples" / file)), find_operation(name)


def cache_case():
    cache = torch.full((2, 1, 1, 8), torch.nan).bfloat16()
    return Case({"key": torch.ones(1, 1, 8).bfloat16(), "cache": cache, "slots": torch.tensor([1])})


def test_an_argument_has_to_be_updated_and_only_where_it_should():
    module, op = example("store_keys.py", "store_keys")

    def strays(key, cache, slots):
        module["one_by_one"](key, cache, slots)
        cache[0, 0, 0, 3] = 0

    assert outcome(op, module["one_by_one"], cache_case()).fault is None
    assert (
        outcome(op, lambda key, cache, slots: cache, cache_case()).fault.cause
        == "does not update cache"
    )
    assert outcome(op, strays, cache_case()).fault.cause == "writes the wrong part of cache"


def test_without_a_mask_nan_has_to_stay_where_the_reference_leaves_it():
    def first_row(x):
        x[0] = 1

    op = define(arguments={"x": tensor("T", 2, updated=True)}, reference=first_row)
    case = Case({"x": torch.full((2, 2), torch.nan)})
    assert outcome(op, first_row, case).fault is None
    assert outcome(op, lambda x: x.fill_(1), case).fault.kind == "wrong"


def test_a_verdict_sees_the_answer_and_takes_either_rounding_of_a_tie():
    module, op = example("quantize.py", "int8_groups")
    case = Case({"x": torch.tensor([[127, 0.5, 1.5, -2.5]]), "group": 4})

    def away_from_zero(x, group):
        return module["rounds"](x, group, lambda v: (v.abs() + 0.5).floor() * v.sign())

    assert outcome(op, module["rounds"], case).fault is None
    assert outcome(op, away_from_zero, case).fault is None
    assert "in codes" in first_failure(op, module["truncates"])[1].cause


def test_a_verdict_may_assert():
    def verdict(x, out):
        assert (out.diff() >= 0).all(), "it is not sorted"

    op = define(arguments={"x": tensor("N")}, outputs={"out": tensor("N")}, verdict=verdict)
    assert first_failure(op, lambda x: x.sort().values, 20) is None
    assert first_failure(op, lambda x: x.clone(), 20)[1].message.startswith("it is not sorted")


def test_legal_may_take_any_number_of_arguments():
    arguments = {"x": tensor("N"), "y": tensor("N")}
    op = define(arguments=arguments, reference=torch.add, legal=lambda *args: args[1].min() > 0)
    check(op, {"x": torch.zeros(2), "y": torch.ones(2)})
    with pytest.raises(SetupError, match="`legal` is false"):
        check(op, {"x": torch.ones(2), "y": torch.zeros(2)})


def test_an_assertion_in_a_reference_accuses_no_target():
    def reference(x):
        assert len(x) == 0, "it takes nothing"

    def inputs(rng):
        return {"x": rng.normal(size=3)}

    op = define(
        arguments={"x": tensor("N")}, inputs=[inputs], reference=reference, shared_inputs=False
    )
    with pytest.raises(SetupError, match="raises AssertionError"):
        first_failure(op, lambda x: x.clone(), 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "right", "faulty", "largest"),
    [
        ("store_keys.py:store_keys", "one_by_one", "keeps_padding", 300),
        ("quantize.py:int8_groups", "rounds", "truncates", 4),
    ],
)
def test_the_examples_faults_are_caught_shrunk_and_reproduced(cli, op, right, faulty, largest):
    file = ROOT / "examples" / op.partition(":")[0]
    assert len(file.read_text().splitlines()) < 50
    words = [
        "run",
        ROOT / "examples" / op,
        "--seed",
        0,
        "--cases",
        60,
        "--device",
        "cpu",
        "--target",
    ]
    assert cli(*words, f"{file}:{right}").exit_code == 0
    assert cli(*words, f"{file}:{faulty}", "-x", "--json", "r.json").exit_code == 1
    path = read_json("r.json")["findings"][0]["case"]
    assert load_case(Path(path))[1].size <= largest
    script = cli("show", path, "--script").stdout
    for name, status in ((faulty, 1), (right, 0)):
        Path("script.py").write_text(script.replace(repr(faulty), repr(name)))
        result = python("script.py", cwd=Path.cwd())
        assert (result.returncode, "AssertionError" in result.stderr) == (status, bool(status))


def gated(x, mask, shift, out_dtype, bias=None, *, mode="add"):
    gate, up = x.double().chunk(2, -1)
    out = gate + up if mode == "add" else torch.maximum(gate, up)
    out = out.roll(shift, -1).masked_fill(mask, 0)
    return (out if bias is None else out + bias[:1]).to(out_dtype)


def everything():
    return define(
        arguments={
            "x": tensor("*batch", "2*D"),
            "mask": tensor("D", dtypes=[torch.bool]),
            "shift": scalar(int, [-3, -1, 2]),
            "out_dtype": scalar(torch.dtype, [torch.float16, torch.float32]),
            "bias": tensor(128, optional=True),
            "mode": scalar(str, ["add", "max"], keyword=True),
        },
        outputs={"out": tensor("*batch", "D", dtypes="out_dtype")},
        reference=gated,
    )


def test_every_kind_of_argument_is_drawn_saved_and_loaded(tmp_path):
    op, seen = everything(), set()
    for spec in small_specs(op, 40, options=["mode"]):
        args = spec.expand(CPU)
        loaded = load_case(save_case(tmp_path, op, Case(args, spec.layouts), {}))[1].args
        for name, value in args.items():
            assert value.equal(loaded[name]) if torch.is_tensor(value) else value == loaded[name]
        seen |= {args["x"].ndim, args.get("mode"), args["out_dtype"], str(args["shift"])}
        seen.add("biased" if args["bias"] is not None else "plain")
    assert {2, 3, "max", None, torch.float16, "-3", "biased", "plain"} <= seen


def test_an_option_is_passed_to_the_targets_that_list_it():
    def ignores_mode(*arguments, mode="add"):
        return gated(*arguments)

    assert first_failure(everything(), gated, 40, options=["mode"]) is None
    assert first_failure(everything(), ignores_mode, 40) is None
    assert first_failure(everything(), ignores_mode, 40, options=["mode"])[0].shape["mode"] == "max"


@pytest.mark.parametrize(
    ("axis", "size", "kept"),
    [
        ("2*D", 8, [1, 3, 5, 7]),
        ("D*2", 8, [2, 3, 6, 7]),
        ("D+1", 5, [1, 3, 4]),
    ],
)
def test_an_expression_loses_the_right_positions(axis, size, kept):
    op = define(arguments={"x": tensor(axis)}, reference=lambda x: x)
    assert (
        keep(op, {"x": torch.arange(size).float()}, "D", torch.tensor([1, 3]))["x"].tolist() == kept
    )


def test_an_axis_of_groups_loses_whole_groups():
    arguments = {"x": tensor("D"), "scales": tensor("ceil(D/group)"), "group": int}
    op = define(arguments=arguments, reference=lambda x, scales, group: x)
    args = {"x": torch.arange(10.0), "scales": torch.arange(3.0), "group": 4}
    kept = keep(op, args, "D", torch.tensor([0, 2]))
    assert (lengths(op, args), kept["x"].tolist()) == ({"D": 3}, [0, 1, 2, 3, 8, 9])
    assert kept["scales"].tolist() == [0, 2]
    with pytest.raises(
        SetupError, match=r"scales has shape \[2\], but should have \[ceil\(D/group\)=3"
    ):
        check(op, {**args, "scales": torch.zeros(2)})


def paged_sums(x, starts, cache, counts, table):
    sums = [x[a:b].double().sum() for a, b in itertools.pairwise(starts)]
    own = [
        cache[row.long()].flatten()[:n].double().sum() for row, n in zip(table, counts, strict=True)
    ]
    return x.new_tensor([a + b for a, b in zip(sums, own, strict=True)]).double()


def paged():
    return define(
        arguments={
            "x": tensor("T"),
            "starts": tensor("B+1", role=roles.Offsets("T")),
            "cache": tensor("blocks", "P"),
            "counts": tensor("B", role=roles.Lengths("W*P")),
            "table": tensor("B", "W", role=roles.BlockTable("blocks", lengths="counts", block="P")),
        },
        reference=paged_sums,
        tolerance={"atol": 1e-3, "rtol": 1e-5},
        shared_inputs=False,
        sizes={"B": [1, 2, 5], "W": [1, 3], "P": [1, 4], "blocks": [2, 20], "T": [0, 7, 30]},
    )


def test_roles_are_made_legal_and_stay_so_when_any_axis_is_shortened():
    op = paged()
    for spec in small_specs(op, 30):
        check(op, args := spec.expand(CPU))
        for axis, count in lengths(op, args).items():
            if count > 1 and axis != "P":
                check(op, keep(op, args, axis, torch.arange(count)[1:]))


def test_dropping_a_sequence_drops_its_tokens():
    op = paged()
    args = next(
        spec for spec in small_specs(op, 30) if spec.shape["B"] == 5 < spec.shape["T"]
    ).expand(CPU)
    kept = keep(op, args, "B", torch.tensor([1, 4]))
    assert paged_sums(**kept).equal(paged_sums(**args)[[1, 4]])


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("starts", [0, 5, 3], "should rise from 0 to T=3|at most 3"),
        ("counts", [9, 0], "from 0 to W"),
        ("table", [[2], [0]], "blocks is 2"),
    ],
)
def test_a_role_refuses_what_breaks_it(name, value, complaint):
    args = {"x": [0.0] * 3, "starts": [0, 1, 3], "cache": [[0.0] * 4] * 2, "counts": [4, 0]}
    args |= {"table": [[1], [77]]}
    check(paged(), {n: torch.tensor(v) for n, v in args.items()})
    with pytest.raises(SetupError, match=complaint):
        check(paged(), {n: torch.tensor(v) for n, v in (args | {name: value}).items()})


def columns_first(x):
    return x.T * 2, x.amax(1)


@pytest.mark.parametrize("described", [True, False])
def test_batch_invariance_follows_the_axes_of_each_output(described):
    outputs = {"outputs": {"turned": tensor("D", "T"), "peak": tensor("T")}, "batch": "T"}
    op = define(
        arguments={"x": tensor("T", "D")},
        reference=columns_first,
        tolerance={"ulps": 4},
        **(outputs if described else {}),
    )
    case = Case({"x": torch.arange(1.0, 13).view(3, 4)})

    def varies(x):
        turned, peak = columns_first(x)
        return (turned.nextafter(turned + 1) if len(x) > 1 else turned), peak

    assert outcome(op, columns_first, case, batch_invariant=True).fault is None
    assert outcome(op, varies, case).fault is None
    assert outcome(op, varies, case, batch_invariant=True).fault.kind == "unstable"


def test_several_outputs_are_judged_at_the_end_of_a_huge_batch():
    outputs = {"turned": tensor("D", "T"), "peak": tensor("T")}
    op = define(
        arguments={"x": tensor("T", "D")}, outputs=outputs, batch="T", reference=columns_first
    )
    case = Case({"x": torch.arange(6.0).view(2, 3)}, {"x": Layout(rows_before=300)})

    def wraps(x):
        return columns_first(x[torch.arange(len(x)) % 256])

    assert outcome(op, columns_first, case) == outcome(op, columns_first, Case(case.args))
    assert outcome(op, wraps, case).fault.cause == "gives a wrong value in turned"
    groups = stream.specs(op, op.contract(), 0, lambda: stream.GPU)
    huge = [
        g[0] for g, _ in zip(groups, range(24), strict=False) if g and g[0].layouts["x"].rows_before
    ]
    assert {(s.layouts["x"].rows_before * s.shape["D"]).bit_length() - 1 for s in huge} == {
        30,
        31,
        32,
    }


def heads(q, k):
    return q.double().amax((1, 2)) + k.double().amax((1, 2))


def fused():
    arguments = {"q": tensor("T", "H", "D", buffer="qk"), "k": tensor("T", "G", "D", buffer="qk")}
    return define(arguments=arguments, reference=heads)


def packed_from(dim):
    """A kernel that takes the strides from this axis on for those of a packed tensor."""

    def view(x):
        strides = (*x.stride()[:dim], *torch.empty(x.shape, device="meta").stride()[dim:])
        return x.as_strided(x.shape, strides)

    return lambda q, k: heads(view(q), view(k)).float()


@pytest.mark.parametrize(("kind", "dim"), [("shared", 0), ("inner_padded", 1), ("permuted", 1)])
def test_each_new_layout_catches_a_kernel_that_assumes_packed_heads(kind, dim):
    assert first_failure(fused(), packed_from(3), 40, layouts=[kind]) is None
    assert first_failure(fused(), packed_from(dim), 40, layouts=[]) is None
    spec, _ = first_failure(fused(), packed_from(dim), layouts=[kind])
    assert {kind} == spec.layouts["q"].kinds() | spec.layouts["k"].kinds()


def test_views_of_one_buffer_are_watched_each_by_itself(tmp_path):
    shared = Layout(shared_axes=1)
    case = Case({"q": torch.ones(2, 3, 4), "k": torch.ones(2, 1, 4)}, {"q": shared, "k": shared})

    def overruns(q, k):
        assert k.data_ptr() - q.data_ptr() == 12 * 4
        q.as_strided([1], [1], q.storage_offset() + 12).fill_(5)
        return heads(q, k).float()

    assert outcome(fused(), overruns, case).fault.cause == "changes its input k"
    assert read_json(save_case(tmp_path, fused(), case, {}))["format"] == 2


def test_a_stated_tolerance_is_not_held_against_inputs_that_it_never_foresaw():
    def total(x):
        return x.double().sum(1)

    def positive(rng, T, D):
        return {"x": rng.random((T, D)) * rng.choice([1, 1, 1, -0.01], (T, D))}

    op = define(
        arguments={"x": tensor("T", "D")},
        inputs=[positive],
        reference=total,
        tolerance={"rtol": 1e-3},
    )
    cancels = {"x": torch.tensor([[1e4, 1e-4, -1e4]])}

    def in_order(x):
        return sum(x.unbind(1), x.new_zeros(len(x)))

    assert outcome(op, in_order, Case(cancels)).fault.kind == "wrong"
    assert outcome(op, in_order, Case(cancels, shared=True)).fault is None
    assert outcome(op, lambda x: x[:, :-1].sum(1), Case(cancels, shared=True)).fault.kind == "wrong"


@pytest.mark.parametrize(
    ("description", "complaint"),
    [
        ({"verdict": len}, "either a reference or a verdict"),
        ({"batch": "T"}, "describe its outputs"),
        ({"sizes": {"t": [1]}}, "unknown mistaken axis 't'"),
        ({"tolerance": {"eps": 1}}, 'should be "derived"'),
        ({"outputs": {"x": tensor("T")}}, "mark the argument as updated"),
        ({"outputs": {"y": tensor("T", dtypes="z")}}, "dtype of y"),
        ({"arguments": {"x": tensor("T", role=roles.Index("S"))}}, "axis in the role of x"),
    ],
)
def test_a_mistake_in_a_description_is_named(description, complaint):
    with pytest.raises(SetupError, match=complaint):
        define("mistaken", **{"arguments": {"x": tensor("T")}, "reference": abs, **description})
    assert "mistaken" not in registry.DEFINED
