"""Tells of a wrong row of attention by its request, query, head and keys, and draws its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kernelfuzz._core.case import Args
from kernelfuzz._core.errors import Fault
from kernelfuzz._core.picture import MOST_BARS, Mark, Picture, State
from kernelfuzz._core.verdict import Outputs
from kernelfuzz._ops.attention._diagnosis import Guess, Row, guesses
from kernelfuzz.oracles._paged import Call

_LARGE_SCORE = 64  # near where exp leaves fp32


@dataclass(frozen=True)
class Wording:
    as_paged: Callable[[Args], Call]
    by_id: bool = False  # tokens have no request, and keys go by their rows

    def _row(self, args: Args, outputs: Outputs, output: str, at: Mapping[str, Any]) -> Row:
        token = at["T"][0] if "T" in at else at["B"][0] * args["q"].shape[1] + at["n"][0]
        call, head = self.as_paged(args), at["H"][0]
        got = outputs[output].flatten(0, args["q"].ndim - 3)[token, head].double()
        return Row(call, token, head, output, got)

    def _key(self, row: Row, position: int) -> int:
        return int(row.slots[position]) if self.by_id else position

    def _query(self, row: Row) -> str:
        query = (
            f"token {row.token}" if self.by_id else f"query {row.query} of request {row.request}"
        )
        return f"{query}, head {row.head}"

    def _words(self, row: Row, guess: Guess) -> str:
        if not guess.keys:
            return guess.words
        first, last = (self._key(row, guess.keys[end]) for end in (0, -1))
        many = f"the {len(guess.keys)} keys listed from {first} to {last}"
        many = many if self.by_id else f"keys {first} to {last}"
        others = f"one of {guess.alike:,}" if guess.alike > 1 else "another"
        one = f"key {first} (or {others} like it)" if guess.alike else f"key {first}"
        return guess.words.format(many if guess.keys[1:] else one)

    def explain(self, args: Args, outputs: Outputs, output: str, fault: Fault) -> dict[str, Any]:
        row = self._row(args, outputs, output, fault.at)
        found = guesses(row, self.by_id)
        told = [self._words(row, guess) for guess in found]
        keys = [*(guess.keys[0] for guess in found if guess.keys), row.position] * bool(row.length)
        block, slots = row.call.k_cache.shape[1], row.slots[keys].tolist()
        at = {"B": [row.request], "G": [row.kv_head], "N": slots, "W": [n // block for n in keys]}
        at |= {"blocks": [slot // block for slot in slots], "P": [slot % block for slot in slots]}
        large = row.length and row.right.lse.abs() > _LARGE_SCORE
        seen = int(row.counted.sum())
        about = f"{self._query(row)}, has {seen:,} key{'s' * (seen != 1)} to see"
        about += f", and answers like a kernel that {', or that '.join(told)}" if told else ""
        return {
            "message": f"{fault.message}; {about}",
            "detail": f"{self._query(row)}, {told[0]}" if told else fault.detail,
            # A wrong key is no matter of precision, however little it weighs.
            "error": 1.0 if found and found[0].keys else fault.error,
            "row": row.request,
            "at": {**at, **fault.at},
            "traits": frozenset(["large scores"] if large else []),
        }

    def picture(self, args: Args, outputs: Outputs, fault: Fault) -> Picture | None:
        """The weights around the keys that explain the fault, if some do."""
        if "H" not in fault.at:
            return None
        row = self._row(args, outputs, "lse" if fault.cause.endswith("lse") else "out", fault.at)
        if (guess := next(iter(guesses(row, self.by_id)), None)) is None or not guess.keys:
            return None
        counted = row.counted.clone()
        counted[guess.keys.start : guess.keys.stop] = guess.times
        start = max(min(guess.keys.start - MOST_BARS // 2, row.length - MOST_BARS), 0)
        shown = slice(start, min(start + MOST_BARS, max(row.length, guess.keys.stop)))
        given, due = (row.weights(times)[shown].tolist() for times in (counted, row.counted))
        top, bars = max(*given, *due, 1e-300), []
        for position, (weight, right) in enumerate(zip(given, due, strict=True), start):
            state: State = "good" if row.counted[position] else "outside"
            state = state if position not in guess.keys else "bad" if guess.times else "missing"
            label = str(self._key(row, position))
            bars.append(Mark(state, label, f"{weight:.3g}", weight / top, [right / top] * 2))
        return Picture(
            f"The weights that explain the output: {self._query(row)}, {self._words(row, guess)}. "
            "Lines mark the right weights.",
            {"good": "seen", "outside": "masked", "bad": "weighs too much", "missing": "missed"},
            bars,
        )
