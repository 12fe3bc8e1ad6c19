"""The files that a command was asked to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelfuzz._core.writing import prepare_folder, write_atomically, write_each

if TYPE_CHECKING:
    from kernelfuzz._core.report import Report


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None

    def __post_init__(self) -> None:
        for path in filter(None, (self.json, self.html)):
            prepare_folder(path.parent)

    def write(self, reports: "Report | Sequence[Report]", headline: str = "", **more: Any) -> None:
        """`more` are further keys for the JSON of several runs."""
        from kernelfuzz._report import documents, html

        several = isinstance(reports, Sequence)
        runs = reports if isinstance(reports, Sequence) else [reports]

        def write_json() -> None:
            if self.json and several:
                documents.write_json(self.json, documents.joint_document(runs, **more))
            elif self.json:
                documents.write_json(self.json, documents.document(*runs))

        def write_html() -> None:
            if self.html:
                page = html.page(runs, headline, more.get("comparison", {}))
                write_atomically(self.html, page.encode())

        write_each(write_json, write_html)
