"""Plants faults in a target's Triton kernels, to measure how many of them the fuzzer finds."""
