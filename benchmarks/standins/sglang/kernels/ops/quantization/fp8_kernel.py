"""Stands in for a module that needs the server. Sparse MLA asks it only this."""


def is_fp8_fnuz() -> bool:
    return False
