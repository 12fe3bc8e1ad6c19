"""The one validator of settings, reports and cases."""

import datetime
import math
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pytest
from pydantic import AliasChoices, AllowInfNan, Field

from kernelfuzz._core.errors import SetupError
from kernelfuzz._core.typed import build


@dataclass(frozen=True)
class Axis:
    size: Annotated[int, Field(ge=1)]
    span: Annotated[int, Field(validation_alias=AliasChoices("span", "reach"))] = 0

    def __post_init__(self):
        if self.size == 13:
            raise ValueError("that size is not supported")


@dataclass(frozen=True)
class Settings:
    name: str = ""
    scale: float = 1
    fill: Annotated[float, AllowInfNan()] = 0
    ties: Literal["any", "first"] = "any"
    range: tuple[int, int] = (0, 1)
    axes: dict[str, int | Axis] = field(default_factory=dict)
    more: tuple[Axis, ...] | None = None
    counts: Counter[str] = field(default_factory=Counter)


def test_tables_become_dataclasses_and_lists_become_tuples():
    given = {
        "scale": 2,
        "fill": -math.inf,
        "range": [3, 4],
        "axes": {"B": 2, "V": {"size": 5, "reach": 7}},
        "more": [{"size": 1}],
        "counts": {"a": 2},
    }
    built = build(Settings, given, "it")
    axes = {"B": 2, "V": Axis(5, 7)}
    assert built == Settings("", 2, -math.inf, "any", (3, 4), axes, (Axis(1),), Counter(a=2))
    assert built.counts.total() == 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "it is [], but should be a table of keys"),
        ({"scale": "3"}, "it.scale is '3', but should be a number"),
        ({"scale": True}, "it.scale is True, but should be a number"),
        ({"scale": math.nan}, "it.scale is nan, but should be a finite number"),
        ({"range": [1, True]}, "it.range[1] is True, but should be a whole number"),
        ({"range": [1, 2.0]}, "it.range[1] is 2.0, but should be a whole number"),
        ({"range": [1]}, "it.range is [1], but should be longer"),
        ({"range": [1, 2, 3]}, "it.range is [1, 2, 3], but should be of length 2 or less"),
        ({"counts": {"a": "1"}}, "it.counts.a is '1', but should be a whole number"),
        ({"ties": "last"}, "it.ties is 'last', but should be 'any' or 'first'"),
        ({"name": datetime.date(2026, 1, 2)}, "(2026, 1, 2), but should be a string"),
        ({"nmae": ""}, "unknown key in it: 'nmae'; did you mean 'name'?"),
        ({"axes": {"V": "5"}}, "it.axes.V is '5', but should be a whole number or a table of keys"),
        ({"axes": {"V": {}}}, "it.axes.V lacks the key 'size'"),
        ({"axes": {"V": {"size": 0}}}, "it.axes.V.size is 0, but should be at least 1"),
        ({"axes": {"V": {"sise": 1}}}, "unknown key in it.axes.V: 'sise'; did you mean 'size'?"),
        ({"axes": {"a\nb": None}}, "it.axes['a\\nb'] is None, but should be a whole number"),
        ({"more": [{"size": 1, "x": 1}]}, "it.more[0]: 'x'; there are: size, span, reach"),
        ({"more": [{"size": 13}]}, "it.more[0] is {'size': 13}: that size is not supported"),
    ],
)
def test_what_does_not_fit_is_told_in_one_line(given, message):
    with pytest.raises(SetupError) as error:
        build(Settings, given, "it")
    assert message in str(error.value)


def test_unknown_keys_can_be_ignored_at_every_depth():
    given = {"new": 1, "more": [{"size": 1, "new": 1}]}
    assert build(Settings, given, "it", ignore_unknown=True) == Settings(more=(Axis(1),))


def test_text_that_is_not_unicode_is_still_read():
    assert build(str, "é \udc80", "it") == "é ?"


@pytest.mark.slow
def test_the_plugin_and_the_command_line_start_without_pydantic_or_torch():
    code = (
        "import sys, kernelfuzz._pytest.plugin, kernelfuzz._cli.main;"
        "print({'pydantic', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
