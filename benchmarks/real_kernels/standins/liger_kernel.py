"""Stands in for Liger's top-level package, so that one kernel imports without all the others.

The real one takes seconds: it imports torch._dynamo for its choice of backend, which the trials do
not go through, and the whole of transformers to ask whether the device is an NPU.
"""

from liger_kernel import utils
from standin import module

utils.is_npu_available = lambda: False
module("liger_kernel.ops")
