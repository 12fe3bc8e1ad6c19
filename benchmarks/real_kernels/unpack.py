"""Unpacks what the trials need of Liger, vLLM and SGLang into a folder that git ignores.

    python benchmarks/real_kernels/unpack.py [FOLDER]
    PYTHONPATH=.peers/real_kernels python benchmarks/real_kernels/check.py

The pieces are pure Python, and run under any recent torch and Triton. Libraries that are installed
whole need none of this.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from peers import PEERS, PLATFORMS  # noqa: E402

SHARED_STANDINS = HERE.parent / "standins"
VERSIONS = {"liger_kernel": "0.8.7", "vllm": "0.35.0", "sglang": "0.5.23"}
PIECES = (
    "liger_kernel/*.py",
    "vllm/model_executor/layers/fused_moe/moe_fused_mul_sum.py",
    "vllm/model_executor/layers/mamba/ops/layernorm_gated.py",
    "vllm/model_executor/layers/quantization/awq_triton.py",
    "vllm/model_executor/layers/quantization/compressed_tensors/triton_scaled_mm.py",
    "vllm/model_executor/layers/quantization/utils/int8_utils.py",
    "vllm/model_executor/layers/rotary_embedding/packed_qk_rope.py",
    "vllm/v1/attention/ops/triton_merge_attn_states.py",
    "vllm/v1/worker/gpu/sample/logprob.py",
    "vllm/v1/worker/gpu/sample/min_p.py",
    "sglang/kernels/ops/activation/gelu_and_mul_triton.py",
    "sglang/kernels/ops/activation/minimax_m3_swiglu.py",
    "sglang/kernels/ops/activation/softcap.py",
    "sglang/kernels/ops/attention/merge_state.py",
    "sglang/kernels/ops/grammar/bitmask_ops.py",
    "sglang/kernels/ops/kvcache/cache_ops.py",
    "sglang/kernels/ops/layernorm/fused_rmsnorm.py",
    "sglang/kernels/ops/layernorm/minimax_m3_rmsnorm.py",
    "sglang/kernels/ops/quantization/act_quant_triton.py",
    "sglang/kernels/ops/quantization/fp8_quantize.py",
    "sglang/kernels/ops/quantization/fp8_utils.py",
)
# Each package's own __init__.py, which imports the whole server, gives way to these.
STANDINS = {
    "liger_kernel": (SHARED_STANDINS / "liger_kernel/__init__.py",),
    "vllm": (SHARED_STANDINS / "vllm/__init__.py", HERE / "standins/vllm.py"),
    "sglang": (HERE / "standins/sglang.py",),
}


def unpack(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--no-deps", "--only-binary=:all:", "--python-version=3.12", *PLATFORMS]
        wanted = [f"{name}=={version}" for name, version in VERSIONS.items()]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", downloads]
        subprocess.run([*pip, *options, *wanted], check=True)
        for path in Path(downloads).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                files = [f for f in wheel.namelist() if any(fnmatch(f, p) for p in PIECES)]
                wheel.extractall(folder, files)
    write_standins(folder)


def write_standins(folder: Path) -> None:
    shutil.copy(SHARED_STANDINS / "standin.py", folder)
    for name, parts in STANDINS.items():
        (folder / name / "__init__.py").write_text("\n".join(part.read_text() for part in parts))
        (folder / name / "VERSION").write_text(VERSIONS[name])


if __name__ == "__main__":
    unpack(Path(sys.argv[1]) if sys.argv[1:] else PEERS / "real_kernels")
