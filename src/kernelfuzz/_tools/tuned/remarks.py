"""What `tuned check` has to say of an entry."""

from dataclasses import dataclass

from kernelfuzz.kernels._table_entry import Entry


@dataclass(frozen=True)
class Remark:
    entry: Entry
    kind: str
    message: str
    masked: bool = False  # aiter makes up for it, so it is a note and not a problem
