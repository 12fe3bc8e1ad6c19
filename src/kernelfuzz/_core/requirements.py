"""The libraries whose versions are checked here, and not by pip.

pip would meet a bound by replacing what is installed, and a torch or Triton from PyPI in place of
a vendor's build breaks the very libraries that are to be tested.
"""

import importlib
import re

from kernelfuzz._core.errors import SetupError, one_line

OLDEST = {"torch": (2, 11), "triton": (3, 6), "numpy": (2, 0)}


def installed_version(name: str) -> str:
    """Asked of the module, since vendors publish it under names of their own."""
    return str(importlib.import_module(name).__version__)


def check_requirements() -> None:
    for name in OLDEST:
        _require(name)


def _require(name: str) -> None:
    wanted = "{} {}.{} or later".format(name, *OLDEST[name])
    try:
        found = installed_version(name)
    except ImportError as error:
        raise SetupError(
            f"{wanted} is needed ({one_line(error)}); install the build for your GPU, "
            f"or for a CPU run `pip install {name}`"
        ) from None
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST[name]:
        raise SetupError(f"{wanted} is needed, but this environment has {found}")
