"""Reading aiter's tables, and looking shapes up in them."""

import contextlib
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelfuzz._tools.tuned.check import remarks
from kernelfuzz.kernels._table_files import MOST_BYTES
from kernelfuzz.kernels.tuned_lookup import TableError, read_tables, tuned_lookup

from helpers import python
from targets.lookups import CSV, FP4_TABLE, JSON

HEADER = "gfx,cu_num,M,N,K,q_dtype_w,kernelId,splitK,us\n"
TEXT = HEADER + "gfx942,80,16,128,256,torch.int8,3,0,1.5\ngfx950,256,1,64,512,torch.int8,4,1,2.25\n"
ASKED = {"arch": "gfx942", "cu_num": 80, "dtype": torch.int8, "m": 16, "n": 128, "k_elements": 256}


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    content = json.dumps(content) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def contents(path):
    return [
        (e.arch, e.cu_num, e.dtype, e.bucket, e.n, e.k_elements, e.config)
        for e in read_tables(path).entries
    ]


@pytest.mark.parametrize(
    ("m", "n", "bucket"),
    [
        *[(5, 64, 5), (6, 64, 16), (17, 64, None), (256, 64, 256), (257, 64, 288), (289, 64, 512)],
        *[(1025, 64, 1088), (4097, 64, 4224), (4225, 64, 8192), (8193, 64, None)],
        (8193, 4097, 8192),
    ],
)
def test_a_csv_tries_m_then_its_fine_and_its_coarse_padding(tmp_path, m, n, bucket):
    ms = (5, 8, 16, 256, 288, 512, 1088, 4224, 8192)
    rows = "".join(f"gfx942,80,{m},{n},256,torch.int8,0,0,1\n" for m in ms)
    entry = read_tables(write(tmp_path, "t.csv", HEADER + rows)).find(**ASKED | {"m": m, "n": n})
    assert (entry and entry.bucket) == bucket


@pytest.mark.parametrize(
    "change", [{"arch": "gfx950"}, {"cu_num": 304}, {"dtype": "float8_e4m3fn"}, {"n": 64}]
)
def test_every_part_of_the_key_counts(tmp_path, change):
    tables = read_tables(write(tmp_path, "t.csv", TEXT))
    assert tables.find(**ASKED).config == {"kernelId": 3, "splitK": 0, "us": 1.5}
    assert tables.find(**ASKED | change) is None


@pytest.mark.parametrize(
    ("m", "n", "bucket", "tuned"),
    [
        (128, 4096, "M_LEQ_128", True),
        (129, 4096, "any", False),
        (4095, 4096, "M_GEQ_1024", True),
        (4096, 4096, "M_GEQ_4096", True),
        (1, 4097, "any", False),
    ],
)
def test_json_buckets_and_the_default_file(m, n, bucket, tuned):
    entry = read_tables(JSON).find(arch="sm90", dtype="int8", m=m, n=n, k_elements=4096)
    assert (entry.bucket, entry.tuned) == (bucket, tuned)


def test_the_nested_layout_hides_the_flat_one_and_has_its_own_bounds(tmp_path):
    nested, name = "gfx950/triton/gemm/gemm_afp4wfp4_preshuffled", "GEMM-AFP4WFP4_PRESHUFFLED"
    write(tmp_path, f"{nested}/DEFAULT.json", {"M_LEQ_1": {}, "M_LEQ_31": {}, "any": {}})
    write(tmp_path, f"{nested}/{name}-N=64-K=512.json", {"M_LEQ_8": {}})
    write(tmp_path, f"gemm/gfx950-{name}-N=32-K=512.json", {"M_LEQ_8": {}})
    tables, asked = read_tables(tmp_path), {"arch": "gfx950", "dtype": "mxfp4", "k_bytes": 256}
    assert tables.find(**asked, m=1, n=64).tuned
    assert tables.find(**asked, m=9, n=64) is None
    assert tables.find(**asked, m=1, n=32).bucket == "M_LEQ_31"


def test_k_always_comes_with_its_unit():
    tables = read_tables(FP4_TABLE)
    asked = {"arch": "gfx950", "cu_num": 256, "dtype": torch.float4_e2m1fn_x2, "m": 1, "n": 4096}
    assert tables.find(**asked, k_bytes=256) is tables.find(**asked, k_elements=512) is not None
    assert tables.find(**asked, k_bytes=512) is None
    for k in ({}, {"k": 512}, {"k_bytes": 256, "k_elements": 512}):
        with pytest.raises(TypeError):
            tables.find(**asked, **k)
    with pytest.raises(ValueError, match="packed FP4 is 'mxfp4'"):
        tables.find(**asked | {"dtype": torch.uint8}, k_bytes=256)


def test_callers_cannot_change_an_entry():
    question, tables = ("gfx942", 304, "int8", 1, 128, 2048), read_tables(JSON)
    tuned_lookup(*question, tables=tables)["launch"].clear()
    assert tuned_lookup(*question, tables=tables)["launch"] == {"num_warps": 4}
    with pytest.raises(AttributeError):
        tables.entries[0].n = 1


def test_a_question_with_no_single_answer_is_refused(tmp_path):
    write(tmp_path, "a8w8_tuned_gemm.csv", TEXT + "gfx942,80,16,128,256,torch.int8,9,0,1.5\n")
    write(tmp_path, "a8w8_bpreshuffle_tuned_gemm.csv", TEXT)
    write(tmp_path, "a8w8_tuned_batched_gemm.csv", "B,M,N,K,kernelId\n4,16,128,256,7\n")
    tables = read_tables(tmp_path)
    for change, words in [
        ({}, "several families"),
        ({"family": "a8w8"}, "no table of the family"),
        ({"family": "a8w8_tuned_gemm"}, r"csv:4 conflicts with .*csv:2"),
        ({"family": "a8w8_bpreshuffle_tuned_gemm", "cu_num": None}, "give cu_num"),
        ({"family": "a8w8_tuned_batched_gemm"}, "give others"),
    ]:
        with pytest.raises(TableError, match=words):
            tables.find(**ASKED | change)
    assert tables.find(**ASKED, family="a8w8_tuned_batched_gemm", others={"B": 4}).line == 2


def test_a_folder_leaves_out_what_is_no_gemm_table(tmp_path):
    write(tmp_path, "a8w8_untuned_gemm.csv", "M,N,K\n1,2,3\n")
    write(tmp_path, "tuned_fmoe.csv", "token,expert\n1,2\n")
    write(tmp_path, "gfx942-CONV-1X1.json", {"M_LEQ_65536": {}})
    with pytest.raises(TableError, match="no tuned GEMM table"):
        read_tables(tmp_path)
    write(tmp_path, "mine.csv", TEXT)
    assert len(read_tables(tmp_path).entries) == 2
    write(tmp_path, "broken_gemm.csv", "token,expert\n")
    with pytest.raises(TableError, match="broken_gemm"):
        read_tables(tmp_path)


def test_shapes_count_k_in_elements_and_span_each_bucket():
    assert read_tables(CSV).shapes("mxfp4")[0] == (1, 4096, 512)
    assert read_tables(CSV).shapes(torch.float8_e4m3fn) == [(128, 32, 4096)]
    assert [m for m, n, _ in read_tables(JSON).shapes() if n == 128] == [1, 16, 17, 64, 65]


SAVED = {
    "BOM and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "blank rows": "\n" + TEXT.replace("\n", "\n,,,,\n\n"),
    "upper case": TEXT.upper(),
    "lower case": TEXT.lower(),
    "tabs": TEXT.replace(",", "\t"),
    "decimal commas": TEXT.replace(",", ";").replace("1.5", "1,5").replace("2.25", "2,25"),
    "spaces and quotes": TEXT.replace(",", ", ").replace("torch.int8", '"torch.int8"'),
    "empty columns": TEXT.replace("\n", ",,\n"),
    "whole floats": TEXT.replace(",128,", ",128.0,"),
    "repeated header": TEXT + HEADER,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_spreadsheet_saves_the_same_table(tmp_path, how):
    saved, clean = write(tmp_path, "saved.csv", SAVED[how]), write(tmp_path, "t.csv", TEXT)
    assert contents(saved) == contents(clean)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", TEXT.encode("utf-16"), "not UTF-8"),
        ("t.csv", TEXT.encode("utf-16-le"), "not UTF-8"),
        ("t.csv", "", "no column M, N, K"),
        ("t.csv", "sep=;\n" + TEXT, "it reads 'sep="),
        ("t.csv", TEXT.replace("cu_num", "CU num"), "should be spelt cu_num"),
        ("t.csv", TEXT.replace("us", "k"), "column 'K' twice"),
        ("t.csv", TEXT.replace(",128,", ',"1,280",'), ":2: N is '1,280'"),
        ("t.csv", TEXT.replace("gfx950", ""), ":3: gfx is empty"),
        ("t.csv", TEXT + "gfx942,80\n", ":4: 2 cells under 9 columns"),
        ("t.csv", TEXT + '"open', "not CSV"),
        pytest.param("t.csv", TEXT + "\n" * 200_000, "limit of 200,000 lines", id="long"),
        ("t.json", '{"any": {},}', "not JSON"),
        pytest.param("t.json", "[" * 10**5, "not JSON", id="deep"),
        ("t.json", '{"m_leq_16": {}}', "should be spelt M_LEQ_16"),
        ("t.json", '{"any": 3}', "object of settings"),
        ("sm90-GEMM-A8W8-N=4.json", '{"any": {}}', "should end in"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(tmp_path, name, content, words):
    with pytest.raises(TableError, match=words):
        read_tables(write(tmp_path, name, content))


def test_what_is_too_large_missing_or_endless_is_refused(tmp_path):
    os.truncate(write(tmp_path, "large.csv", TEXT), MOST_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.csv")
    for name, words in {"large": "limit of 32 MiB", "pipe": "neither", "gone": "No such"}.items():
        with pytest.raises(TableError, match=words):
            read_tables(tmp_path / f"{name}.csv")


@st.composite
def damaged(draw):
    path = draw(st.sampled_from([*sorted(CSV.iterdir()), *sorted(JSON.iterdir())]))
    data = path.read_bytes()
    pieces = [b",", b'"', b"\n", b"-", b"1e99", b"9" * 5000, b"null", b"[]", b"NaN", b"\\ud800"]
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        piece = draw(st.binary(max_size=4) | st.sampled_from(pieces))
        data = data[:start] + piece + data[start + draw(st.integers(0, 6)) :]
    return path.name, draw(st.just(data) | st.binary())


@settings(max_examples=400, deadline=None, database=None)
@given(damaged())
def test_any_bytes_give_tables_or_one_line(tmp_path_factory, file):
    path = write(tmp_path_factory.getbasetemp(), *file)
    outcome = None
    try:
        tables = read_tables(path)
    except TableError as error:
        outcome = str(error)
    if outcome is None:
        assert all(min(shape) >= 1 for shape in tables.shapes())
        assert all(remark.message for remark in remarks(tables.entries, whole=False))
        with contextlib.suppress(TableError):
            tables.find(**ASKED)
    else:
        assert outcome.startswith(str(path))
        assert outcome.isprintable()


def test_the_lookup_needs_no_torch():
    code = "import sys, kernelfuzz.kernels.tuned_lookup; sys.exit('torch' in sys.modules)"
    assert python("-c", code).returncode == 0
