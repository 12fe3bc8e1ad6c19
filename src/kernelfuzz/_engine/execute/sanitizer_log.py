"""Turns what compute-sanitizer prints into a fault with a source line."""

import re
from collections.abc import Iterator

from kernelfuzz._core.errors import Fault, Kind
from kernelfuzz._engine.execute.frames import innermost_own

# A report starts one space after the prefix, and its further lines are indented.
_REPORT = re.compile(r"^={9} (\S.*(?:\n={9}  +\S.*)*)", re.MULTILINE)
_FRAME = re.compile(
    r"(?:\bat|Device Frame:) ?(?P<function>\S.*?)[+:]0x[0-9a-f]+"
    r"(?: in (?P<path>.+?):(?P<line>\d+))?"
)
_ACCESS = re.compile(r"(?:Potential i|I)nvalid __(\w+)__ (read|write|atomic)")
_HAZARDS = re.compile(r" \[\d+ hazards?\]|^(?:Error|Warning): ")
_VERBS = {"read": "reads", "write": "writes", "atomic": "updates"}
_OTHER: tuple[Kind, str] = ("crash", "faults on the GPU")
_COMPLAINT = re.compile(r"Device not supported|Internal Sanitizer Error|not supported by the sel")
_TOOLKIT = re.compile(r"/cuda[^/]*/(?:.*/)?include/")
# A correct wrapper may give these a buffer with parts that it never wrote and never uses.
# Torch's namespace counts only at the start, since an extension's arguments have its types too.
_LIBRARIES = re.compile(
    r"^(?:void )?(?:at::|at_cuda_detail::|(?:volta|turing|ampere)_\w*gemm_)"
    r"|::softmax_warp_|<cutlass_\d\d_|cublas|cudnn|nvjet|xmma"
)
_NAMELESS = re.compile(r"^void |(?:<unnamed>|\(anonymous namespace\))::")


def complaint_in(log: str) -> str:
    for lines in _reports(log):
        if _COMPLAINT.search(lines[0]):
            return lines[0]
        # Without a frame, it is not known whose kernel this is, so neither verdict would be safe.
        if _symptom(lines) != _OTHER and not any(map(_FRAME.search, lines)):
            return f"a report is in an unknown form, as from an old toolkit: {' '.join(lines[:2])}"
    return ""


def fault_in(log: str, tool: str) -> Fault | None:
    """That of the first report which is about a kernel. The others are about the process."""
    for lines in _reports(log):
        frames = [frame for line in lines if (frame := _FRAME.search(line))]
        if not frames or (tool != "memcheck" and _LIBRARIES.search(frames[0]["function"])):
            continue
        kind, symptom = _symptom(lines)
        own = (frame for frame in frames if frame["path"] and not _TOOLKIT.search(frame["path"]))
        place = innermost_own((frame["path"], frame["line"]) for frame in own)
        where = f"at {place}" if place else f"in {_name(frames[0]['function'])}"
        parts = (_FRAME.sub(_in_short, line) for line in lines if "Device Frame" not in line)
        # An unrolled loop has one line of source many times.
        told = " ".join(dict.fromkeys(_HAZARDS.sub("", part) for part in parts))
        advice = "" if place else ". Compile with -lineinfo to see the source line"
        return Fault(kind, f"{symptom} {where}", f"{tool}: {told}{advice}")
    return None


def _reports(log: str) -> Iterator[list[str]]:
    for report in _REPORT.finditer(log):
        yield [line.lstrip("= ") for line in report[1].splitlines()]


def _symptom(lines: list[str]) -> tuple[Kind, str]:
    if "Race reported" in lines[0]:
        return "unstable", "races in shared memory"
    if lines[0].startswith("Uninitialized"):
        return "memory", "reads uninitialised memory"
    if access := _ACCESS.match(lines[0]):
        space, verb = access[1], _VERBS[access[2]]
        if any("misaligned" in line for line in lines):
            return "memory", f"{verb} a misaligned address"
        return "memory", f"{verb} {space} memory out of bounds"
    return _OTHER


def _name(function: str) -> str:
    return re.split(r"[(<]", _NAMELESS.sub("", function))[0] or function


def _in_short(frame: re.Match[str]) -> str:
    place = frame["path"] and f" ({frame['path'].rpartition('/')[2]}:{frame['line']})"
    return f"in {_name(frame['function'])}{place or ''}"
