"""Runs an autotuned kernel with the configuration that a case asks for, in place of the fastest."""

import json
import random
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from kernelfuzz._core.trace import Configs, config_text
from kernelfuzz.kernels._interpreter_hooks import around

_UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


class Tuning:
    """Make one per process, and `begin` each case."""

    def __init__(self, heartbeat: np.ndarray) -> None:
        self._heartbeat = heartbeat
        self.begin({})
        around(Autotuner, "run", self._run)

    def begin(self, wanted: Configs | int) -> None:
        """A kernel that is not named tunes as usual, unless an integer counts a turn for all."""
        self._wanted, self._heartbeat["configs"] = wanted, b""
        self.used: dict[str, str] = {}
        self.offered: set[tuple[str, str]] = set()
        # The tuner passes over these, so they are no fault, and the case has to be run again.
        self.unfit: set[tuple[str, str]] = set()

    def _run(self, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, every = tuner.base_fn.__name__, tuner.configs
        if len(every) < 2:
            return original(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        pruned = {config_text(config): config for config in tuner.prune_configs(kwargs)}
        self.offered |= {(name, config_text(config)) for config in every}
        fit = [text for text in pruned if (name, text) not in self.unfit]
        chosen = self._choose(name, fit or list(pruned))
        if chosen:
            tuner.configs = [pruned[chosen]]
            self._use(name, chosen)
        tuner.best_config = None
        try:
            return original(tuner, *args, **kwargs)
        except Exception as error:
            if tuner.best_config and _does_not_compile(error):
                self.unfit.add((name, config_text(tuner.best_config)))
            raise
        finally:
            tuner.configs = every
            if tuner.best_config:
                self._use(name, config_text(tuner.best_config))

    def _use(self, name: str, text: str) -> None:
        self.used[name] = text
        self._heartbeat["configs"] = json.dumps(self.used).encode()

    def _choose(self, name: str, texts: Sequence[str]) -> str | None:
        if not texts:
            return None
        if isinstance(self._wanted, int):
            # Each round starts at another place, so that two kernels meet in all combinations.
            rounds, place = divmod(self._wanted, len(texts))
            place += random.Random(f"{name}/{rounds}").randrange(len(texts))
            return self.used[name] if self.used.get(name) in texts else texts[place % len(texts)]
        if name not in self._wanted and not any(name == kernel for kernel, _ in self.unfit):
            return None
        return self._wanted[name] if self._wanted.get(name) in texts else texts[0]


def _does_not_compile(error: BaseException) -> bool:
    """The errors that make Triton's tuner go on to the next configuration."""
    while isinstance(error, InterpreterError) and error.__cause__:
        error = error.__cause__
    interpreted = traceback.extract_tb(error.__traceback__)[-1].name == "_new_static_assert"
    return interpreted or isinstance(error, _UNFIT)
