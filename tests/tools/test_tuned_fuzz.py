"""`kernelfuzz tuned fuzz`: a GEMM gets a table's shapes, in the right unit, and no others."""

import json

import pytest
from click.testing import CliRunner

from kernelfuzz._cli.tuned import tuned
from kernelfuzz._core.errors import SetupError

from targets.lookups import FP4_TABLE, JSON

TELLS_ITS_SHAPE = """
import kernelfuzz

@kernelfuzz.target({op!r}, layouts=())
def gemm(a, b, *rest):
    with open({log!r}, "a") as log:
        print(len(a), *b.shape, file=log)
    raise RuntimeError
"""


def fuzz(*words):
    words = ["fuzz", *map(str, words), "--device", "cpu"]
    return CliRunner().invoke(tuned, words, catch_exceptions=False)


@pytest.mark.parametrize(("op", "shape"), [("w8a8_gemm", "3 5 96"), ("mxfp4_gemm", "2 7 32")])
def test_the_target_gets_the_shape_for_its_weights(tmp_path, op, shape):
    table, target, log, report = (tmp_path / name for name in ("t.csv", "t.py", "log", "r.json"))
    table.write_text("M,N,K,q_dtype_w\n3,5,96,int8\n2,7,64,mxfp4\n65536,65536,65536,int8\n")
    target.write_text(TELLS_ITS_SHAPE.format(op=op, log=str(log)))
    options = ["--target", f"{target}:gemm", "--corpus", tmp_path, "--json", report, "--cases", 1]
    result = fuzz(table, op, *options)
    assert result.exit_code == 1
    assert ("1 more are too large" in result.output) == (op == "w8a8_gemm")
    assert log.read_text().splitlines()[0] == shape
    assert json.loads(report.read_text())["findings"][0]["kind"] == "error"


@pytest.mark.parametrize(
    ("path", "op", "words"),
    [
        (FP4_TABLE, "sample", "no GEMM"),
        (FP4_TABLE, "w8a8_gemm", "none has its type of weights"),
        (JSON / "sm90-GEMM-A8W8.json", "w8a8_gemm", "names no N and K"),
        ("gone.csv", "w8a8_gemm", "No such file"),
    ],
)
def test_a_run_with_no_shapes_says_why(path, op, words):
    with pytest.raises(SetupError, match=words):
        fuzz(path, op)
