"""Stands in for a module that needs the server. Sparse MLA asks it only this."""


def is_fp8_fnuz() -> bool:
    return False


# The experts' kernels import these, and their activation calls none.
per_token_group_quant_fp8 = scaled_fp8_quant = sglang_per_token_group_quant_fp8 = None
