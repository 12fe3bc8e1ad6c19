"""The manual's tables against the descriptions of the bundled operations."""

import re

import pytest

from kernelfuzz._ops.catalogue import NAMES, find_operation
from kernelfuzz._report.listing import own_terms

from helpers import ROOT

DOCS = ROOT / "docs"


def row_of(name):
    """Its signature in the table of all operations, and the pages that tell the rest."""
    row = re.search(rf"(?m)^\| `{name}` \| `(\(.*?)` \| (.*)", (DOCS / "operations.md").read_text())
    assert row, f"operations.md has no row for {name}"
    pages = re.findall(r"\]\(([\w-]+\.md)", row[2]) or ["operations.md"]
    return row[1], "".join((DOCS / page).read_text() for page in pages)


def differences(op, signature, text):
    listed = re.findall(r"(?:\(|, )(\w+)", signature.partition(") ->")[0])
    if listed != op.positional:
        yield f"the arguments are {op.signature}"
    code = " ".join(re.findall(r"`([^`\n]+)`", text))
    for name in [*(one.name for one in op.arguments if one.keyword), *own_terms(op)]:
        if not re.search(rf"\b{name}\b", code):
            yield f"{name} is missing"


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_option_and_term_is_in_the_manual(name):
    assert not list(differences(find_operation(name), *row_of(name)))


def test_a_stale_page_is_noticed():
    signature, text = row_of("moe_gate")
    stale = signature.replace("k, ", ""), text.replace("`scoring`", "scoring")
    assert list(differences(find_operation("moe_gate"), *stale)) == [
        "the arguments are (logits, k, renormalize)",
        "scoring is missing",
    ]
