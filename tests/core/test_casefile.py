"""Case files: exact, safe to open, and clear about what is wrong with them."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelfuzz import saved_cases
from kernelfuzz._core.case import Case, bits
from kernelfuzz._core.casefile import parsing
from kernelfuzz._core.casefile.writing import content_hash
from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.layout import Layout
from kernelfuzz._core.numbers import decode, encode
from kernelfuzz._engine.corpus.files import load_case, save_case
from kernelfuzz._ops.catalogue import NAMES, find_operation

from helpers import ROOT, mask_args, write_case

MASK = find_operation("top_k_top_p")
TYPED = '{"op": "top_k_top_p", "args": {"logits": [[3, 2, 1, -110]], "k": null, "p": [0.5]}}'


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.float8_e4m3fn,
        torch.float8_e4m3fnuz,
        torch.int64,
    ],
)
def test_any_bits_survive_json(dtype):
    raw = torch.randint(256, (20_000 * dtype.itemsize,), generator=torch.Generator().manual_seed(0))
    tensor = raw.to(torch.uint8).view(dtype)
    text = json.dumps(encode(tensor), allow_nan=False)
    assert torch.equal(bits(decode("x", json.loads(text), dtype, 1)), bits(tensor))


def test_earlier_calls_and_layouts_come_back(tmp_path):
    wide = Case(mask_args([[0.5] * 5000]), {"logits": Layout(padding=3, fill="high")})
    _, case, _ = load_case(save_case(tmp_path, MASK, Case(mask_args([[1]]), {}, (wide,), 7), {}))
    assert (case.repeats, case.after[0].layouts) == (7, wide.layouts)
    assert torch.equal(case.after[0].args["logits"], wide.args["logits"])


@pytest.mark.parametrize("op", NAMES)
def test_the_bundled_cases_are_named_by_their_content(op):
    paths = saved_cases(op, ROOT / "corpora")
    assert paths
    assert [content_hash(*load_case(path)[:2]) for path in paths] == [path.stem for path in paths]


@pytest.mark.parametrize(
    "content",
    [
        TYPED.encode(),
        TYPED.encode("utf-8-sig"),
        TYPED.encode("utf-16"),
        TYPED.replace(", ", ",\r\n\t").encode(),
        TYPED.replace('"k": null, ', "").replace("3,", "3.0,").replace("0.5", "5e-1").encode(),
    ],
)
def test_a_typed_case_opens_however_it_was_saved(content, tmp_path):
    (tmp_path / "case.json").write_bytes(content)
    args = load_case(tmp_path / "case.json")[1].args
    assert (args["logits"].tolist(), args["k"], args["p"].tolist()) == (
        [[3, 2, 1, -110]],
        None,
        [0.5],
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[0.5]}}", "[0.5", "the file ends too soon"),
        ("-110", "-inf", 'in quotes, as "-inf"'),
        ('{"op"', '{"format": 3, "op"', "format 3, newer than 2"),
        ("top_k_top_p", "top_k_topp", "did you mean 'top_k_top_p'"),
        ('"p"', '"top_p"', "unknown key in args"),
        ('"k": null', '"k": null, "k": [1]', "'k' is given twice"),
        ("[0.5]", "0.5", "p should be a list of numbers, as in .1, 2., not 0.5"),
        ("[0.5]", "[0.5, 0.5]", r"p has shape \[2\], but should have \[B=1\]"),
        ("[0.5]", "[1.5]", "should be from 0 to 1"),
        ("[0.5]", '["half"]', "p holds 'half'"),
        ("null", "[0]", "should be from 1 to V=4"),
        ("null", "[1.5]", "does not fit int32"),
        ("null", "[true]", "k holds True"),
        ("-110", "-1e39", "does not fit float32"),
        ("-110", '"inf"', "logits cannot be"),
        ("-110]", "-110], [1]", "differ in length"),
        ("[[3, 2, 1, -110]]", '{"shape": [1, 5], "data": [[1]]}', "says shape"),
        ("[[3, 2, 1, -110]]", '{"shape": [1, 4], "stored": "logits"}', "cannot read logits"),
        ("[[3, 2, 1, -110]]", '{"shape": [100000, 1000000], "stored": "x"}', "the limit is 4 GiB"),
        ("[[3, 2, 1, -110]]", '{"data": [[1]], "layout": {"offset": 99999999999}}', "the limit is"),
        ("[[3, 2, 1, -110]]", '{"data": [[1]], "layout": {"step": 0}}', "logits.layout.step is 0"),
    ],
)
def test_a_bad_case_gets_one_line_that_names_the_cause(old, new, complaint, tmp_path):
    (tmp_path / "case.json").write_text(TYPED.replace(old, new))
    with pytest.raises(SetupError, match=complaint) as caught:
        load_case(tmp_path / "case.json")
    assert str(caught.value).splitlines() == [str(caught.value)]


def test_an_oversized_file_is_refused_unparsed(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_JSON_BYTES", 10)
    with pytest.raises(SetupError, match="over the limit"):
        load_case(write_case(tmp_path / "case.json", logits=[[1]]))


_WORDS = st.sampled_from(
    ["dtype", "shape", "layout", "data", "stored", "step", "fence", "inf", "nan", "0x7f", "int32"]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=8,
)


@functools.cache
def small_files():
    return [path for op in NAMES for path in saved_cases(op) if path.stat().st_size < 3000]


@pytest.mark.slow
@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_damage_gives_a_case_or_a_clear_error(tmp_path_factory, data):
    document = place = json.loads(data.draw(st.sampled_from(small_files())).read_text())
    key = data.draw(st.sampled_from(["args", "args", "args", "op", "after", "repeats", "found"]))
    while isinstance(place.get(key), dict) and data.draw(st.integers(0, 3)):
        place, key = place[key], data.draw(st.sampled_from([*place[key], "layout"]))
    place[key] = data.draw(_JSON)
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    try:
        result = load_case(path)[1]
    except SetupError as error:
        result = str(error)
    assert isinstance(result, Case) or result.startswith(str(path))


def test_writers_that_race_leave_one_whole_file(tmp_path):
    case = Case(mask_args([[0.5] * 5000]))
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda _: save_case(tmp_path, MASK, case, {}), range(32)))
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".json", ".safetensors"]
    assert content_hash(MASK, load_case(path)[1]) == path.stem


def test_saving_again_keeps_a_persons_note(tmp_path):
    case = Case(mask_args([[1]]))
    path = save_case(tmp_path, MASK, case, {})
    path.write_text(path.read_text().replace('"op"', '"note": "mine", "op"'))
    assert load_case(save_case(tmp_path, MASK, case, {}))[2] == {"note": "mine"}
