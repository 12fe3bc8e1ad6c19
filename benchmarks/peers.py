"""Unpacks the pieces of peers' wheels that the benchmarks need into .peers/, which git ignores.

    python benchmarks/peers.py vllm==0.35.0 vllm==0.17.0
    PYTHONPATH=.peers/vllm-0.35.0 kernelfuzz run top_k_top_p --target vllm.triton

The pieces load under any recent torch. A library that is installed whole needs none of this.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).parent
PEERS = HERE.parent / ".peers"
PIECES = {
    "vllm": (
        "vllm/v1/sample/ops/topk_topp_*.py",
        "vllm/_C_stable_libtorch.abi3.so",
        "vllm/third_party/deep_gemm/*",
        "vllm/v1/worker/gpu/sample/gumbel.py",
        "vllm/model_executor/warmup/jit_warmup.py",
        "vllm/model_executor/warmup/jit_warmup_triton_helper.py",
    ),
}
PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 31, 34, 35)]


def unpack(requirement: str) -> Path:
    name, _, version = requirement.partition("==")
    if name not in PIECES or not version:
        sys.exit(f"give one of {', '.join(PIECES)} with ==VERSION, not {requirement!r}")
    folder = PEERS / f"{name}-{version}"
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", *PLATFORMS]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", downloads]
        subprocess.run([*pip, *options, requirement], check=True)
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wanted = [f for f in wheel.namelist() if any(fnmatch(f, p) for p in PIECES[name])]
            wheel.extractall(folder, wanted)
    shutil.copytree(HERE / "standins" / name, folder / name, dirs_exist_ok=True)
    if (deep_gemm := folder / "vllm/third_party/deep_gemm").exists():
        shutil.copytree(deep_gemm, folder / "deep_gemm", dirs_exist_ok=True)
        shutil.rmtree(deep_gemm)
    (folder / name / "VERSION").write_text(version)
    return folder


if __name__ == "__main__":
    for requirement in sys.argv[1:]:
        print(unpack(requirement))
