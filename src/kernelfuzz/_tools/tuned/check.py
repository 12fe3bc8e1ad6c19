"""`tuned check`: keys that repeat, entries that no lookup reaches, and settings that do not fit."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelfuzz._tools.tuned.fit import bucket_misfits, row_misfits
from kernelfuzz._tools.tuned.remarks import Remark
from kernelfuzz.kernels._table_buckets import bounds
from kernelfuzz.kernels._table_entry import Entry, TableError
from kernelfuzz.kernels._table_files import read_entries
from kernelfuzz.kernels._table_json import unshadowed
from kernelfuzz.kernels._table_shapes import served


def check(paths: Sequence[Path], strict: bool) -> int:
    """Prints the remarks, and returns the exit status. Each path is one set of tables."""
    status = 0
    for path in paths:
        try:
            entries, skipped = read_entries(path)
        except TableError as error:
            print(_one_line(f"kernelfuzz: {error}"), file=sys.stderr, flush=True)
            status = 2
            continue
        order = {entry: number for number, entry in enumerate(entries)}
        found = sorted(remarks(entries, whole=path.is_dir()), key=lambda r: order[r.entry])
        for remark in found:
            level = "note" if remark.masked else "problem"
            print(_one_line(f"{remark.entry.place}: {level}: {remark.kind}: {remark.message}"))
        notes = sum(remark.masked for remark in found)
        others = f", skipped {len(skipped)} other files" if skipped else ""
        counts = f"entries {len(entries)}, problems {len(found) - notes}, notes {notes}{others}"
        print(_one_line(f"{path}: {counts}"), flush=True)
        status = max(status, int(len(found) > (0 if strict else notes)))
    return status


def _one_line(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def remarks(entries: Sequence[Entry], whole: bool) -> Iterator[Remark]:
    """If the entries are a `whole` folder's, a file that is not among them is missing."""
    live = set(unshadowed(entries))
    yield from _repeats([entry for entry in entries if entry in live])
    files = defaultdict(list)
    for entry in entries:
        if entry.line:
            yield from row_misfits(entry)
        else:
            files[entry.path].append(entry)
    defaults = {(e.family, e.arch) for e in live if e.k_elements is None}
    for buckets in files.values():
        first = buckets[0]
        if first not in live:
            why = "the family has a DEFAULT.json in the nested layout, so this file is never read"
            yield Remark(first, "unreachable", why)
            continue
        if whole and (first.family, first.arch) not in defaults:
            why = "aiter reads this file only beside its family's default, which is not here"
            yield Remark(first, "no default", why, masked=True)
        yield from _buckets(buckets)


def _repeats(entries: Sequence[Entry]) -> Iterator[Remark]:
    firsts: dict[object, Entry] = {}
    for e in entries:
        key = (e.family, e.arch, e.cu_num, e.dtype, e.bucket, e.n, e.k_elements, e.others)
        if (first := firsts.setdefault(key, e)) is e:
            continue
        ours, theirs = e.config, first.config
        changed = sorted(
            (name for name in ours | theirs if ours.get(name) != theirs.get(name)),
            key=lambda name: name not in ("kernelId", "splitK"),
        )
        where = first.place if e.line or e.path != first.path else "an earlier bucket"
        if not changed:
            yield Remark(e, "duplicate", f"repeats {where}")
        else:
            name = changed[0]
            values = f"{name} is {ours.get(name)!r:.60} here and {theirs.get(name)!r:.60} there"
            yield Remark(e, "conflict", f"has the key of {where}, but {values}")


def _buckets(buckets: Sequence[Entry]) -> Iterator[Remark]:
    family = buckets[0].family
    served_by = served(family, [entry.bucket for entry in buckets])
    if None in served_by:
        unserved = served_by[None][0]
        why = f"no bucket of this file serves M={unserved}, so aiter raises KeyError; add any"
        yield Remark(buckets[-1], "gap", why)
    tried = {f"M_{side}EQ_{bound}" for side in "LG" for bound in bounds(family)}
    for entry in buckets:
        if entry.bucket in served_by:
            yield from bucket_misfits(entry, served_by[str(entry.bucket)])
        elif entry.bucket in tried or entry.bucket == "any":
            why = "other buckets come first for every M"
            yield Remark(entry, "unreachable", why, masked=entry.bucket == "any")
        else:
            sizes = ", ".join(map(str, bounds(family)))
            why = f"aiter tries only any, and M_LEQ_x and M_GEQ_x for x in {sizes}"
            yield Remark(entry, "unreachable", why)
