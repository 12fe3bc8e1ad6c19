"""Sums of rows for a GPU, with faults that seldom or never change the answer."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

import kernelfuzz
from kernelfuzz import tensor

SOURCE = Path(__file__).with_name("row_sums.cu")
SUMS = kernelfuzz.operation(
    "row_sums",
    arguments={"x": tensor("R", "C")},
    outputs={"out": tensor("R")},
    reference=lambda x: x.sum(1),
    tolerance="derived",
)
_target = kernelfuzz.target(SUMS, sizes={"R": range(1, 9), "C": range(1, 257)}, layouts=())


@functools.cache
def _library():
    built = Path(os.environ.get("ROW_SUMS_BUILD") or tempfile.mkdtemp(), "row_sums.so")
    if not built.exists():
        flags = ["-lineinfo", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, SOURCE, "-o", built], check=True)
    return ctypes.CDLL(built)


def _in_cuda(x, waits):
    out = x.new_empty(len(x))
    _library().launch(*(ctypes.c_void_p(t.data_ptr()) for t in (x, out)), *x.shape, waits)
    return out


@_target
def with_its_barrier(x):
    return _in_cuda(x, waits=True)


@_target
def misses_a_barrier(x):
    return _in_cuda(x, waits=False)


@triton.jit(do_not_specialize=["width", "extra"])
def _sums(x, out, bias, width, extra):
    lanes = tl.arange(0, 512)
    row = tl.load(x + tl.program_id(0) * width + lanes, lanes < width + extra)  # reads x
    zeros = tl.load(bias + tl.program_id(0), volatile=True) * 0  # reads the bias
    tl.store(out + tl.program_id(0), tl.sum(tl.where(lanes < width, row, 0.0)) + zeros)


def _in_triton(x, extra=0, allocate=torch.zeros):
    out, bias = x.new_empty(len(x)), allocate(len(x), dtype=torch.int32, device=x.device)
    _sums[(len(x),)](x, out, bias, x.shape[1], extra)
    return out


@_target
def stays_inside(x):
    return _in_triton(x)


@_target
def reads_past_its_rows(x):
    return _in_triton(x, extra=8)


@_target
def reads_an_empty_buffer(x):
    return _in_triton(x, allocate=torch.empty)
