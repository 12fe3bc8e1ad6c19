"""`kernelfuzz tuned check` reports what is wrong, and only notes what aiter makes up for."""

import json

import pytest
from click.testing import CliRunner

from kernelfuzz._cli.tuned import tuned

from targets.lookups import CSV, JSON

HEADER = "gfx,cu_num,M,N,K,splitK,kernelName\n"
CK, SHUFFLED_CK = (f"a8w8_{kind}_256x16x64x512_16x16" for kind in ("rowwise", "bpreshuffle"))
SHAPE, FP4 = "sm90-GEMM-A8W8-N=64-K=1536.json", "gfx950-GEMM-AFP4WFP4_PRESHUFFLED.json"


def check(*words):
    result = CliRunner().invoke(tuned, ["check", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.output.splitlines()


def assert_says(path, said):
    status, (*lines, _) = check(path)
    assert [line.startswith(f"{path}:{said}") for line in lines] == [True] * bool(said), lines
    assert status == ("problem" in said)
    assert check(path, "--strict")[0] == bool(said)


def test_healthy_tables_are_clean():
    assert check(CSV, JSON, "--strict")[0] == 0


@pytest.mark.parametrize(
    ("family", "rows", "said"),
    [
        ("a8w8", ["64,512,0,x", "64,512,0,x"], "3: problem: duplicate: repeats"),
        ("a8w8", ["64,512,0,x", "64,512,0,y"], "3: problem: conflict"),
        ("a8w8", [f"100,1280,0,{CK}"], ""),
        ("a8w8", [f"64,4096,3,{CK}"], ""),
        ("a8w8", [f"64,1536,1,{CK}"], "2: note: split-K"),
        ("a8w8", [f"64,1024,3,{CK}"], "2: problem: split-K"),
        ("a8w8", ["64,1024,16,x"], "2: problem: split-K: splitK=16 is a logarithm"),
        ("a8w8", ["64,1024,-1,x"], "2: problem: split-K"),
        ("a8w8_bpreshuffle", [f"32,4096,0,{SHUFFLED_CK}"], "2: problem: tile: N=32"),
        ("a8w8_bpreshuffle", ["24,4096,0,x"], "2: problem: shape"),
        ("a8w8_bpreshuffle", ["64,5120,8,I8gemm"], ""),
        ("a8w8_bpreshuffle", ["64,1280,8,I8gemm"], "2: problem: split-K: splitK=8 is refused"),
        ("a8w8_blockscale_bpreshuffle", ["64,256,3,x"], ""),
        ("a4w4_blockscale", ["64,48,0,f4gemm"], "2: problem: shape"),
        ("a4w4_blockscale", ["64,32800,6,f4gemm"], "2: problem: split-K"),
    ],
)
def test_rows(tmp_path, family, rows, said):
    path = tmp_path / f"{family}_tuned_gemm.csv"
    path.write_text(HEADER + "".join(f"gfx950,256,1,{row}\n" for row in rows))
    assert_says(path, said)


def tile(m=32, k=256, **more):
    return {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": k, **more}


@pytest.mark.parametrize(
    ("name", "buckets", "said"),
    [
        (SHAPE, [("_note", "words"), ("any", tile(NUM_KSPLIT=3))], ""),
        (SHAPE, [("any", tile()), ("any", tile(m=16))], "any: problem: conflict"),
        (SHAPE, [("M_LEQ_31", tile()), ("any", tile())], "M_LEQ_31: problem: unreachable"),
        (FP4, [("M_LEQ_31", tile(m=16)), ("any", tile())], ""),
        (
            SHAPE,
            [(key, tile()) for key in ("M_LEQ_64", "M_GEQ_16", "M_GEQ_64")],
            "M_GEQ_16: problem: unreachable",
        ),
        (SHAPE, [("M_GEQ_1", tile()), ("any", tile())], "any: note: unreachable"),
        (
            SHAPE,
            [("M_LEQ_64", tile())],
            "M_LEQ_64: problem: gap: no bucket of this file serves M=65",
        ),
        (SHAPE, [("any", tile(NUM_KSPLIT=4))], "any: note: split-K"),
        (SHAPE, [("any", tile(NUM_KSPLIT=8))], "any: note: split-K"),
        (SHAPE, [("any", tile(NUM_KSPLIT=16))], "any: problem: split-K"),
        (SHAPE, [("any", tile(NUM_KSPLIT=0))], "any: problem: split-K"),
        (SHAPE, [("any", tile(k=96))], "any: problem: tile"),
        (SHAPE, [("any", tile(k=4096))], "any: note: tile"),
        (SHAPE, [("any", {})], "any: problem: tile"),
        ("gfx950-GEMM-A8W8_BLOCKSCALE.json", [("any", tile())], "any: problem: tile"),
        (FP4, [("M_LEQ_32", tile()), ("any", tile())], "M_LEQ_32: problem: tile"),
        (FP4, [("M_LEQ_31", tile(m=16, k=128)), ("any", tile())], "M_LEQ_31: problem: tile"),
    ],
)
def test_buckets(tmp_path, name, buckets, said):
    pairs = ", ".join(f'"{key}": {json.dumps(config)}' for key, config in buckets)
    (tmp_path / name).write_text(f"{{{pairs}}}")
    assert_says(tmp_path / name, said)


def test_a_folder_is_checked_as_aiter_merges_it(tmp_path):
    nested = tmp_path / "gfx950/triton/gemm/gemm_a8w8"
    nested.mkdir(parents=True)
    for path in (nested / "DEFAULT.json", tmp_path / "gfx950-GEMM-A8W8.json", tmp_path / SHAPE):
        path.write_text(json.dumps({"any": tile()}))
    for name in ("a8w8_tuned_gemm", "dsv3_a8w8_tuned_gemm", "a8w8_bpreshuffle_tuned_gemm"):
        (tmp_path / f"{name}.csv").write_text(HEADER + "gfx950,256,1,64,512,0,x\n")
    status, (*lines, _) = check(tmp_path)
    assert status == 1
    assert [line.removeprefix(f"{tmp_path}/").split(": ")[:3] for line in lines] == [
        ["dsv3_a8w8_tuned_gemm.csv:2", "problem", "duplicate"],
        ["gfx950-GEMM-A8W8.json:any", "problem", "unreachable"],
        [f"{SHAPE}:any", "note", "no default"],
    ]


def test_an_unreadable_path_does_not_stop_the_others(tmp_path):
    status, lines = check(tmp_path / "gone.csv", CSV)
    assert status == 2
    assert "gone.csv: No such file" in lines[0]
    assert lines[1] == f"{CSV}: entries 18, problems 0, notes 0"
