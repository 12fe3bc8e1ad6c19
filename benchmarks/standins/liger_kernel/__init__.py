"""Stands in for Liger's top-level package, so that one kernel imports without all the others.

The real one takes seconds: it imports torch._dynamo for its choice of backend, which these kernels
do not go through, and the whole of transformers to ask whether the device is an NPU.
"""

from standin import module

from liger_kernel import utils

utils.is_npu_available = lambda: False
module("liger_kernel.ops")
