"""What the commands for one target do. Those that judge something return the exit status."""

from pathlib import Path

from kernelfuzz._engine.execute.devices import available_devices, describe_device
from kernelfuzz._ops import registry
from kernelfuzz._ops.catalogue import NAMES, find_operation, open_operation
from kernelfuzz._report import listing, text
from kernelfuzz._report.documents import read_reports
from kernelfuzz._report.outputs import Outputs


def list_everything() -> None:
    devices = available_devices()
    print(f"devices\n{text.table({device: describe_device(device) for device in devices})}")
    if devices == ["cpu"]:
        print("  cuda cannot run here: torch sees no GPU")
    registry.import_configured()
    for op in map(find_operation, dict.fromkeys((*NAMES, *registry.DEFINED))):
        print(f"\n{listing.in_short(op, devices[0])}")


def list_one(name: str) -> None:
    print(listing.in_full(open_operation(name), available_devices()[0]))


def write_page(paths: tuple[Path, ...], page: Path) -> None:
    Outputs(html=page).write([report for path in paths for report in read_reports(path)])
