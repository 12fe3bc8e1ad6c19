"""Unpacks the pieces of peers' wheels that the benchmarks need into .peers/, which git ignores.

    python benchmarks/peers.py vllm==0.35.0 vllm==0.17.0
    PYTHONPATH=.peers/vllm-0.35.0 kernelfuzz run top_k_top_p --target vllm.triton

The pieces load under any recent torch, and SGLang's also need msgspec and apache-tvm-ffi. Its
experts need a build of sglang-kernel for that torch too: 0.4.5 is one for torch 2.11. A library
that is installed whole needs none of this.
"""

import importlib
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
    "liger_kernel": ("liger_kernel/*.py",),
    "vllm": (
        "vllm/v1/sample/ops/topk_topp_*.py",
        "vllm/_custom_ops.py",
        "vllm/_C_stable_libtorch.abi3.so",
        "vllm/_moe_C_stable_libtorch.abi3.so",
        "vllm/model_executor/layers/quantization/compressed_tensors/triton_scaled_mm.py",
        "vllm/model_executor/layers/quantization/utils/*8_utils.py",
        "vllm/model_executor/layers/activation.py",
        "vllm/model_executor/layers/rotary_embedding/mrope.py",
        "vllm/model_executor/determinism/batch_invariant*.py",
        "vllm/model_executor/layers/fused_moe/activation.py",
        "vllm/model_executor/layers/fused_moe/fused_moe.py",
        "vllm/model_executor/layers/fused_moe/moe_align_block_size.py",
        "vllm/model_executor/layers/*/configs/*NVIDIA_H*.json",
        "vllm/third_party/deep_gemm/*",
        "vllm/v1/attention/ops/*.py",
        "vllm/vllm_flash_attn/*",
        "vllm/_flashmla_C.abi3.so",
        "vllm/third_party/flashmla/*",
        "vllm/v1/worker/gpu/sample/gumbel.py",
        "vllm/model_executor/layers/mamba/ops/causal_conv1d.py",
        "vllm/third_party/flash_linear_attention/ops/*.py",
        "vllm/model_executor/warmup/jit_warmup.py",
        "vllm/model_executor/warmup/jit_warmup_triton_helper.py",
    ),
    "sglang": (
        "sglang/kernels/*",
        "sglang/srt/environ.py",
        "sglang/srt/layers/attention/triton_backend.py",
        "sglang/srt/batch_invariant_ops/*",
        "sglang/srt/layers/moe/moe_runner/triton_utils/*.py",
        "sglang/srt/layers/moe/moe_runner/triton_utils/configs/*NVIDIA_H*.json",
    ),
}
VENDORED = {"deep_gemm": "vllm.third_party.deep_gemm"}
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
    shutil.copy(HERE / "standins" / "standin.py", folder)
    (folder / name / "VERSION").write_text(version)
    return folder


def load(release: str, module: str):
    """A module of an unpacked peer. Another release of the same package is forgotten first."""
    module = VENDORED.get(module, module)
    folder, package = PEERS / release, module.partition(".")[0]
    if not folder.is_dir():
        sys.exit(f"{folder} is missing; docs/benchmarks.md says how to get it")
    loaded = sys.modules.get(package)
    if loaded and not Path(loaded.__file__).is_relative_to(folder):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    return importlib.import_module(module)


if __name__ == "__main__":
    for requirement in sys.argv[1:]:
        print(unpack(requirement))
